"""Custom assembly formats of tf_executor, tf_device and tfl. The tf dialect has none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.formats.mlir.assembly_formats import builtin
from tensorkiln.formats.mlir.assembly_formats.builtin import Reader, Writer
from tensorkiln.formats.mlir.op_parser import Argument, OperationState, OpParser
from tensorkiln.formats.mlir.op_printer import OpPrinter
from tensorkiln.ir import Block, Operation, Region, Value
from tensorkiln.ir.types import I32, Opaque, Tensor, Type

CONTROL, TOKEN = Opaque("!tf_executor.control"), Opaque("!tf_executor.token")
MAX_RESULT_COUNT = 1 << 16  # limits the result count of `_SwitchN` and `replicate`


class Wrapper(NamedTuple):
    """An op that returns its region's values and a control token. A single-op region is printed after `keyword`."""

    keyword: str
    terminator: str
    control: Type


_WRAPPERS = {
    "tf_executor.island": Wrapper("wraps", "tf_executor.yield", CONTROL),
    "tfl.control_node": Wrapper("controls", "tfl.yield", Opaque("!tfl.control")),
}

# Maps the single type in the short format to the result types that precede the control token.
_FLOW_RESULTS: dict[str, Callable[[Type], Sequence[Type]]] = {
    "tf_executor.Enter": lambda data: [data],
    "tf_executor.Exit": lambda data: [data],
    "tf_executor.LoopCond": lambda data: [data],
    "tf_executor.Merge": lambda data: [data, Tensor((), I32)],
    "tf_executor.Switch": lambda data: [data, data],
    "tf_executor.NextIteration.Source": lambda data: [data, TOKEN],
}


def read_graph(p: OpParser, op: OperationState) -> None:
    op.regions = [p.parse_terminated_region("tf_executor.fetch")]
    op.types = _get_fetched_types(op.regions[0].block)
    p.parse_attributes(op)


def _get_fetched_types(block: Block) -> list[Type]:
    return [value.type for value in block.terminator.operands if value.type != CONTROL]


def _get_single_block(op: Operation, terminator: str) -> Block | None:
    blocks = op.regions[0].blocks if len(op.regions) == 1 else ()
    is_single_block = (
        len(blocks) == 1 and not blocks[0].arguments and blocks[0].last and blocks[0].last.name == terminator
    )
    return blocks[0] if is_single_block else None


def write_graph(p: OpPrinter, op: Operation) -> str | None:
    block = _get_single_block(op, "tf_executor.fetch")
    if block is None or op.operands or _get_fetched_types(block) != [result.type for result in op.results]:
        return None
    return f"{op.name} {p.format_region(op.regions[0])}{p.format_attributes(op.attributes)}"


def read_wrapper(p: OpParser, op: OperationState) -> None:
    keyword, terminator, control = _WRAPPERS[op.name]
    op.operands = p.parse_enclosed("()", p.parse_operand) if p.is_at("(") else []
    if p.accept_word(keyword):
        p.increase_depth()
        block = Block()
        wrapped = block.insert(p.parse_operation())
        block.insert(Operation(terminator, wrapped.results, location=wrapped.location))
        op.regions = [Region(block)]
        p.depth -= 1
    else:
        op.regions = [p.parse_terminated_region(terminator)]
    op.types = [*(value.type for value in op.regions[0].block.terminator.operands), control]
    p.parse_attributes(op)


def write_wrapper(p: OpPrinter, op: Operation) -> str | None:
    keyword, terminator, control = _WRAPPERS[op.name]
    block = _get_single_block(op, terminator)
    if block is None or [x.type for x in op.results] != [*(x.type for x in block.terminator.operands), control]:
        return None
    header = op.name + (f"({p.format_values(op.operands)})" if op.operands else "")
    match list(block):
        case [wrapped, end] if wrapped.results == end.operands and not (op.attributes or end.attributes or p.locations):
            return f"{header} {keyword} {p.format_generic(wrapped)}"
    return f"{header} {p.format_region(op.regions[0])}{p.format_attributes(op.attributes)}"


def read_flow(p: OpParser, op: OperationState) -> None:
    op.operands = p.parse_operands()
    if op.name == "tf_executor.Enter":
        p.expect("frame")
        op.attributes["frame_name"] = p.parse_string()
        op.attributes["parallel_iterations"] = p.parse_integer() if p.accept_word("parallel_iterations") else 10
        op.attributes["is_constant"] = p.accept_word("constant")
    p.expect(":")
    op.types = p.parse_function_type().results if p.is_at("(") else [*_FLOW_RESULTS[op.name](p.parse_type()), CONTROL]
    p.parse_attributes(op)


def read_switch_n(p: OpParser, op: OperationState) -> None:
    op.operands = p.parse_operands()
    p.expect("of")
    op.attributes["num_outs"] = count = _require_valid_count(p, p.parse_integer())
    op.operands += p.parse_enclosed("()", p.parse_operand) if p.is_at("(") else []
    p.expect(":")
    op.types = [*[p.parse_type()] * count, CONTROL]
    p.parse_attributes(op)


def _require_valid_count(p: OpParser, count: object, results: int = 1) -> int:
    if not (isinstance(count, int) and 0 < count <= MAX_RESULT_COUNT // max(results, 1)):
        raise p.make_error(f"expected a count that gives from 1 to {MAX_RESULT_COUNT} results")
    return count


def read_sink(p: OpParser, op: OperationState) -> None:
    op.operands = [*p.parse_enclosed("[]", p.parse_operand), *p.parse_operands()]
    p.expect(":")
    p.check_types(op.operands[:2], [TOKEN, p.parse_type()])
    p.parse_attributes(op)


def read_control_trigger(p: OpParser, op: OperationState) -> None:
    op.operands, op.types = p.parse_operands(), [CONTROL]
    p.parse_attributes(op)


def read_replicate(p: OpParser, op: OperationState) -> None:
    """`([%a, %b] as %replicated: type, %c as %packed: type) {n = 2} {...}`"""
    operands: dict[bool, list[Value]] = {True: [], False: []}
    arguments: dict[bool, list[Argument]] = {True: [], False: []}

    def read_entry() -> None:
        is_replicated = p.is_at("[")
        values = p.parse_enclosed("[]", p.parse_operand) if is_replicated else [p.parse_operand()]
        p.expect("as")
        arguments[is_replicated].append(argument := p.parse_argument())
        p.check_types(values, [argument[1].type] * len(values))
        operands[is_replicated] += values

    if p.is_at("("):
        p.parse_enclosed("()", read_entry)
    op.attributes.update(p.parse_dictionary())
    op.operands = operands[True] + operands[False]
    op.attributes["operandSegmentSizes"] = builtin.make_segment_sizes(list(operands.values()))
    op.regions = [p.parse_terminated_region("tf_device.return", arguments[True] + arguments[False])]
    returned = op.regions[0].block.terminator.operands
    op.types = [x.type for x in returned for _ in range(_require_valid_count(p, op.attributes.get("n"), len(returned)))]


def read_transfer(p: OpParser, op: OperationState) -> None:
    is_send = op.name == "tf_device.send"
    op.operands = [p.parse_operand()] if is_send else []
    op.attributes.update({"key": p.parse_string(), "dst_host" if is_send else "src_host": p.parse_string()})
    p.parse_attributes(op)
    p.expect(":")
    types = [p.parse_type()]
    op.types = [] if is_send else types


def read_remote_run(p: OpParser, op: OperationState) -> None:
    op.attributes["host"] = p.parse_string()
    builtin.make_call_reader("callee")(p, op)


def read_tfl(p: OpParser, op: OperationState) -> None:
    """Parses `%a, %b : type` (all types equal), or the generic format with an unquoted op name."""
    if p.is_at("("):
        return p.parse_generic(op)
    op.operands = p.parse_operands()
    p.parse_properties(op)
    p.parse_attributes(op)
    p.expect(":")
    op.types = [p.parse_type()]
    return p.check_types(op.operands, op.types * len(op.operands))


_TERMINATORS = ("tf_executor.fetch", "tf_executor.yield", "tf_device.return")
READERS: dict[str, Reader] = {
    **dict.fromkeys(_TERMINATORS, builtin.read_terminator),
    **dict.fromkeys(_WRAPPERS, read_wrapper),
    **dict.fromkeys(_FLOW_RESULTS, read_flow),
    "tf_executor.graph": read_graph,
    "tf_executor._SwitchN": read_switch_n,
    "tf_executor.NextIteration.Sink": read_sink,
    "tf_executor.ControlTrigger": read_control_trigger,
    "tf_device.replicate": read_replicate,
    "tf_device.send": read_transfer,
    "tf_device.receive": read_transfer,
    "tf_device.remote_run": read_remote_run,
    "tfl": read_tfl,
}
WRITERS: dict[str, Writer] = {
    **dict.fromkeys(_TERMINATORS, builtin.write_terminator),
    **dict.fromkeys(_WRAPPERS, write_wrapper),
    "tf_executor.graph": write_graph,
}
