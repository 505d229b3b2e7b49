"""Finding the axes of a model's inputs that a loop steps along, and what follows from their lengths alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkiln.analysis.stablehlo import analyze_elements
from tensorkiln.dialects.stablehlo import CONTROL_FLOW
from tensorkiln.errors import Error
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL, I32, I64
from tensorkiln.loader.lengths import DEFAULT_CAPACITY, OPERATORS, SMALL_CAPACITY, Lengths, Plan
from tensorkiln.lowering.tfl_to_stablehlo.bounded.inputs import LONGEST_SHAPE
from tensorkiln.transforms.tiling.dimension_mapping import get_axis_labels

LOOP_WORDS = ("while", "nextiteration", "lstm", "rnn")
INDEXING = ("stablehlo.gather", "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")


def may_loop(module: Operation) -> bool:
    """StableHLO's loops do not count, since its shapes are not derived anew."""
    names = {op.name.lower() for op in module.walk() if op.dialect.startswith("tf")}
    return any(word in name for name in names for word in LOOP_WORDS)


def choose(choices: Sequence[Lengths], lower: Callable[[Lengths], Operation]) -> Plan:
    """The first that can be lowered, and that a loop then steps along."""
    for lengths in choices:
        try:
            prefixes = [op for op in lower(lengths).walk() if op.name == "tk.prefix"]
        except Error:
            continue
        if any(map(_is_stepped_along, prefixes)):
            return Plan(lengths, SMALL_CAPACITY if any(map(_is_read_entirely, prefixes)) else DEFAULT_CAPACITY)
    lower(())  # where the shapes themselves are wrong, this raises, and the verdict is not kept
    return Plan()


def _is_stepped_along(prefix: Operation) -> bool:
    def steps(user: Operation) -> bool:
        is_in_loop = any(holder.name == "stablehlo.while" for holder in user.get_ancestors())
        is_indexed = is_in_loop and user.name in INDEXING and user.operands[0] is prefix.result
        return is_indexed and (axes := get_axis_labels(user)) is not None and axes[0][prefix["axis"]] is None

    return any(map(steps, prefix.result.users))


def _is_read_entirely(prefix: Operation) -> bool:
    """Whether an op takes all its rows at once, to join them to others or, masked, to reduce them.

    Indices and flags are too few to count.
    """

    def takes_all(user: Operation) -> bool:
        if user.name == "stablehlo.select" and (mask := user.operands[0].get_defining_op("stablehlo.compare")):
            return mask.operands[0].constant is not None or bool(mask.operands[0].get_defining_op("stablehlo.iota"))
        return user.name == "stablehlo.dynamic_update_slice" and user.operands[1] is prefix.result

    return prefix.result.scalar not in (BOOL, I32, I64) and any(map(takes_all, prefix.result.users))


def _length_arguments(function: Operation) -> Sequence[Value]:
    arguments = function.body.arguments
    return arguments[len(arguments) - len(function.attributes.get("tk.lengths", ())) :]


def _decided_by_lengths(function: Operation) -> Iterator[Operation]:
    """The ops that depend on nothing else."""
    known = set(_length_arguments(function))
    for op in function.body if known else ():
        is_plain = op.name == "tk.check" or not (op.has_effect or op.name in CONTROL_FLOW)
        if is_plain and known.issuperset(op.operands) and all(x.size <= LONGEST_SHAPE for x in op.results):
            known.update(op.results)
            yield op


def check_lengths_first(function: Operation) -> None:
    """So that a length which the model cannot take leaves its state as it was."""
    for op in reversed(list(_decided_by_lengths(function))):
        if op is not function.body.first:
            function.body.insert(op, function.body.first)


def extent_formulas(function: Operation) -> dict[str, Any]:
    """Steps by which `loader.lengths` tells the outputs' extents before a run, where the lengths decide them."""
    results, lengths = function.body.terminator.operands, _length_arguments(function)
    extents = {position: results[position] for _, _, position in function.attributes.get("tk.extents", ())}
    needed, shape_expressions = set(extents.values()), []
    for op in reversed(list(_decided_by_lengths(function))):
        if needed.intersection(op.results) and (shape_expression := _get_shape_expression(op)):
            shape_expressions.append((op.result, *shape_expression))
            needed.update(shape_expression[2])
    indices, steps = {x: index for index, x in enumerate(lengths)}, list[list[Any]]()
    for value, name, offset, operands in reversed(shape_expressions):
        if indices.keys() >= set(operands):
            indices[value] = len(lengths) + len(steps)
            steps.append([name, offset, [indices[operand] for operand in operands]])
    return {"steps": steps, "places": [[position, indices[x]] for position, x in extents.items() if x in indices]}


def _get_shape_expression(op: Operation) -> tuple[str, int, Sequence[Value]] | None:
    """An operator, a number to add to what it gives, and its operands."""
    if len(op.results) != 1 or op.result.size != 1 or op.result.scalar.kind not in "ib":
        return None
    if op.result.constant is not None:
        return "constant", int(op.result.constant.item()), ()
    if (name := op.attributes.get("comparison_direction", op.name.removeprefix("stablehlo."))) in OPERATORS:
        return name, 0, op.operands
    element = analyze_elements(op.result)[0] if op.result.scalar.is_integer else None
    if element is None or element.source is None or element.source is op.result:
        return None
    return "copy", element.offset, [element.source]
