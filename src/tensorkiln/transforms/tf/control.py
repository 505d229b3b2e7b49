"""Simplifying loops and branches."""

from tensorkiln.ir import Block, Operation, Value, inline_block, insert_before
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.tf import loops
from tensorkiln.transforms.tf.building import build_tf
from tensorkiln.transforms.tf.regions import BRANCHES, IF, LOOP, drop_results, get_blocks, get_yields


def simplify_control_flow(block: Block) -> bool:
    """Simplifies the loops and branches in `block`. Returns whether anything changed."""
    changed = False
    for op in block:
        if op.name in (LOOP, *BRANCHES):
            for inner in get_blocks(op):
                changed |= simplify_control_flow(inner)
            changed |= _simplify_loop(op) if op.name == LOOP else _simplify_branches(op)
    return changed


def get_taken_branch(op: Operation) -> Block | None:
    """Returns the block that `op` executes if its selector is constant, otherwise None."""
    selector, branches = op.operands[0].constant, get_blocks(op)
    if selector is None or selector.ndim or selector.dtype.kind not in "bi":
        return None
    index = int(not selector) if op.name == IF else int(selector)
    return branches[index if 0 <= index < len(branches) else -1]


def _simplify_branches(op: Operation) -> bool:
    if taken := get_taken_branch(op):
        with insert_before(op):
            op.replace(inline_block(taken, ()))
        return True
    terminators = get_yields(op)
    for index, result in enumerate(op.results):
        if len(terminators) > 1 and len({terminator.operands[index] for terminator in terminators}) == 1:
            result.replace_uses(terminators[0].operands[index])
    unused = {index for index, result in enumerate(op.results) if not result.users}
    drop_results(op, unused)
    return bool(unused)


def _simplify_loop(loop: Operation) -> bool:
    condition, body = get_blocks(loop)
    for index in range(len(loop.operands)):
        initial = loop.operands[index]
        if body.terminator.operands[index] in (initial, body.arguments[index]):
            for value in (condition.arguments[index], body.arguments[index], loop.results[index]):
                value.replace_uses(initial)
    _hoist_condition_invariants(loop)
    replaced = _replace_exit_values(loop)
    if unused := set(range(len(loop.operands))) - _find_live_variables(loop):
        drop_results(loop, unused)
        erase_dead_code(loop)
    return replaced or bool(unused)


def _hoist_condition_invariants(loop: Operation) -> None:
    """Hoists the loop-invariant ops of the condition, which is safe because it runs at least once."""
    assert loop.block is not None
    varying = set(loop.body.arguments)
    for op in loop.body:
        if op.has_effect or op.regions or not varying.isdisjoint(op.operands):
            varying.update(op.results)
        else:
            loop.block.insert(op, loop)


def _find_live_variables(loop: Operation) -> set[int]:
    """Returns the indices of the loop variables that reach a used result, the condition or a side effect."""
    condition, body = get_blocks(loop)
    next_values = dict(zip(body.arguments, body.terminator.operands, strict=True))
    variables = zip(body.arguments, condition.arguments, loop.results, strict=True)
    pending = [
        argument for argument, condition_argument, result in variables if condition_argument.users or result.users
    ]
    pending += [
        x for op in body if op is not body.last and op.has_effect for inner in op.walk() for x in inner.operands
    ]
    live: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            if value in next_values:
                pending.append(next_values[value])
            elif value.op and value.op.block is body:
                pending += [operand for inner in value.op.walk() for operand in inner.operands]
    return {index for index, argument in enumerate(body.arguments) if argument in live}


def _replace_exit_values(loop: Operation) -> bool:
    """Computes the final values of induction variables before `loop`, so that dependent shapes can be inferred."""
    limits, is_exact = loops.find_limits(loop)
    if not is_exact:
        return False
    body, steps, changed = get_blocks(loop)[1], loops.find_steps(loop), False
    for index, result in enumerate(loop.results):
        counter_index = _find_tracked_counter(body, index, steps)
        if result.users and (index in steps or counter_index is not None):
            with insert_before(loop):
                trip_count, initial = loops.build_trip_count(loop, limits), loop.operands[index]
                if counter_index is None:
                    final = build_tf("AddV2", initial, build_tf("Mul", trip_count, steps[index]))
                else:
                    last = build_tf(
                        "AddV2",
                        loop.operands[counter_index],
                        build_tf("Mul", build_tf("Sub", trip_count, 1), steps[counter_index]),
                    )
                    maximum = build_tf("Maximum", initial, build_tf("AddV2", last, 1))
                    final = build_tf("SelectV2", build_tf("Greater", trip_count, 0), maximum, initial)
            result.replace_uses(final)
            changed = True
    return changed


def _find_tracked_counter(body: Block, index: int, steps: dict[int, int]) -> int | None:
    """Returns the index of counter i if variable `index` is updated to max(itself, i + 1), as a list's size is."""
    maximum = body.terminator.operands[index].get_defining_op("tf.Maximum")
    if not maximum or maximum.operands[0] is not body.arguments[index]:
        return None
    return next(
        (
            counter_index
            for counter_index in steps
            if steps[counter_index] > 0 and loops.match_step(body.arguments[counter_index], maximum.operands[1]) == 1
        ),
        None,
    )
