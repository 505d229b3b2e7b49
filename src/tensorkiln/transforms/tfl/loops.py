"""Elimination of loop-invariant and dead loop-carried values."""

from collections.abc import Sequence

from tensorkiln.ir import Block, Operation, Value, create_op
from tensorkiln.rewrite import RuleSet, erase_dead_code

RULES = RuleSet()


@RULES.on("tfl.while")
def _prune_carried_values(op: Operation) -> Sequence[Value] | None:
    """Replaces invariant carried values with their initial values, so that constants fold, and erases dead ones."""
    blocks = condition, body = [region.block for region in op.regions]
    for initial, *arguments, next_value, result in zip(
        op.operands, condition.arguments, body.arguments, body.terminator.operands, op.results, strict=True
    ):
        if next_value in (arguments[1], initial):
            for value in (*arguments, result):
                value.replace_uses(initial)
    live_indices = sorted(_find_live_indices(op, condition, body))
    if len(live_indices) == len(op.operands):
        return None
    body.terminator.set_operands([body.terminator.operands[i] for i in live_indices])
    erase_dead_code(op)
    for block in blocks:
        block.arguments = [block.arguments[i] for i in live_indices]
    regions, op.regions = op.regions, ()
    loop = create_op(
        op.name, [op.operands[i] for i in live_indices], [op.results[i].type for i in live_indices], {}, regions
    )
    results = dict(zip(live_indices, loop.results, strict=True))
    return [results.get(i, initial) for i, initial in enumerate(op.operands)]


def _find_live_indices(op: Operation, condition: Block, body: Block) -> set[int]:
    argument_indices = {argument: i for block in (condition, body) for i, argument in enumerate(block.arguments)}
    loop_ops = {*condition.walk(), *body.walk()}
    root_ops = [*condition, *(inner for inner in list(body)[:-1] if inner.has_effect)]
    worklist = [x for inner in root_ops for nested_op in inner.walk() for x in nested_op.operands]
    worklist += [body.arguments[i] for i, result in enumerate(op.results) if result.users]
    live, visited = set(), set()
    while worklist:
        if (value := worklist.pop()) in visited:
            continue
        visited.add(value)
        if value in argument_indices:
            live.add(argument_indices[value])
            worklist.append(body.terminator.operands[argument_indices[value]])
        elif value.op is not None and value.op in loop_ops:
            worklist += [x for nested_op in value.op.walk() for x in nested_op.operands]
    return live
