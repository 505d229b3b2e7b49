"""Editing loops and branches that have regions."""

from collections.abc import Collection, Iterable, Sequence

from tensorkiln.dialects import func
from tensorkiln.ir import Block, Operation, Value
from tensorkiln.ir.types import Type

LOOP, IF, CASE, YIELD = "tf.WhileRegion", "tf.IfRegion", "tf.CaseRegion", "tf.Yield"
BRANCHES = (IF, CASE)


def get_function_bodies(module: Operation) -> list[Block]:
    regions = (function.regions[0] for function in func.get_functions(module).values())
    return [region.block for region in regions if len(region.blocks) == 1 and region.block.last]


def get_blocks(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def get_yields(op: Operation) -> list[Operation]:
    """The terminators whose operands become the results of a loop or a branch."""
    return [block.terminator for block in get_blocks(op)[op.name == LOOP :]]


def get_tied_values(op: Operation, index: int) -> list[Value]:
    """Returns result `index` of the loop or branch `op`, and all the values that may flow into it."""
    values = [op.results[index], *(terminator.operands[index] for terminator in get_yields(op))]
    if op.name == LOOP:
        values += [op.operands[index], *(block.arguments[index] for block in get_blocks(op))]
    return values


def add_result(op: Operation, type: Type) -> Value:
    op.results = (*op.results, Value(type, op))
    return op.results[-1]


def add_loop_variable(loop: Operation, initial: Value) -> tuple[Value, Value, Value]:
    """Adds a loop variable; returns its condition argument, body argument and result. The caller adds the yield."""
    loop.set_operands([*loop.operands, initial])
    condition, body = get_blocks(loop)
    for block in (condition, body):
        block.arguments.append(Value(initial.type))
    return condition.arguments[-1], body.arguments[-1], add_result(loop, initial.type)


def add_yield_operands(terminator: Operation, values: Iterable[Value]) -> None:
    terminator.set_operands([*terminator.operands, *values])


def drop_results(op: Operation, indices: Collection[int]) -> None:
    """Removes the results of `op` at `indices` and, if it is a loop, the corresponding loop variables."""

    def filter_retained[T](items: Sequence[T]) -> list[T]:
        return [item for index, item in enumerate(items) if index not in indices]

    op.results = tuple(filter_retained(op.results))
    for terminator in get_yields(op):
        terminator.set_operands(filter_retained(terminator.operands))
    if op.name == LOOP:
        op.set_operands(filter_retained(op.operands))
        for block in get_blocks(op):
            block.arguments = filter_retained(block.arguments)


def verify_regions(op: Operation) -> None:
    """Raises ModelError unless the regions of the loop or branch `op` match its operands and results."""
    count = len(op.operands) if op.name == LOOP else 0
    inner = [region.blocks[0] for region in op.regions if len(region.blocks) == 1]
    if not inner or len(inner) != len(op.regions) or any(not b.last or len(b.arguments) != count for b in inner):
        raise op.make_error(f"each region must be one block with {count} arguments")
    if any(len(terminator.operands) != len(op.results) for terminator in get_yields(op)):
        raise op.make_error(f"each region must yield {len(op.results)} values")
    if op.name == LOOP and (len(op.results) != count or len(inner[0].terminator.operands) != 1):
        raise op.make_error("it must have a result for each operand, and a condition that yields one value")
