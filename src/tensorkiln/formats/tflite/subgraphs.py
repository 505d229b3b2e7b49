"""Converts functions and regions to subgraph form: no captured values, and a distinct tensor per output."""

from tensorkiln.dialects import func, tfl
from tensorkiln.ir import Block, Operation, Value, build_value, insert_into
from tensorkiln.ir.types import I32, NONE, Tensor


def isolate_regions(module: Operation) -> None:
    """After this, a `tfl.if` passes the operands that follow its condition as its regions' arguments."""
    for function in func.get_functions(module).values():
        for op in reversed([op for op in function.body.walk() if op.regions and op.name in ("tfl.while", "tfl.if")]):
            _pass_captured(op)
            for region in op.regions:
                _make_outputs_distinct(region.block, passes_through=op.name == "tfl.while" and region is op.regions[1])
        _make_outputs_distinct(function.body, passes_through=False)


def _pass_captured(op: Operation) -> None:
    """Turns captured values into operands and block arguments, except constants, whose buffers are global."""
    blocks = [region.block for region in op.regions]
    captured = [value for value in op.get_captures() if value.constant is None and value.type != NONE]
    op.set_operands([*op.operands, *captured])
    for block in blocks:
        arguments = {value: Value(value.type) for value in captured}
        block.arguments += arguments.values()
        for user in block:
            user.set_operands([arguments.get(operand, operand) for operand in user.operands])
    if op.name == "tfl.while":
        body = blocks[1]
        body.terminator.set_operands([*body.terminator.operands, *body.arguments[len(op.results) :]])
        op.results += tuple(Value(value.type, op) for value in captured)


def _make_outputs_distinct(block: Block, passes_through: bool) -> None:
    outputs: list[Value] = []
    for index, value in enumerate(block.terminator.operands):
        is_passed_through = passes_through and value is block.arguments[index]
        is_computed = value.op is not None and value.constant is None
        with insert_into(block, block.terminator, value.op.location if value.op else None):
            outputs.append(value if is_passed_through or (is_computed and value not in outputs) else _copy_value(value))
    block.terminator.set_operands(outputs)


def _copy_value(value: Value) -> Value:
    shape = value.partial_shape
    if shape is None or None in shape:
        extents = build_value("tfl.shape", value, type=Tensor((None if shape is None else len(shape),), I32))
    else:
        extents = tfl.constant(shape, I32)
    return build_value("tfl.reshape", value, extents, type=value.type)
