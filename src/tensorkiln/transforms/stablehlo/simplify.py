"""Algebraic simplification of StableHLO with static shapes. Floating-point results are preserved exactly."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import dilate_extent, get_extents
from tensorkiln.evaluate import folding_rules
from tensorkiln.ir import Operation, Trait, Value, build_value, compact_array, create_op, get_splat_value
from tensorkiln.ir.types import Scalar, Shape, Tensor
from tensorkiln.rewrite import RuleSet
from tensorkiln.rewrite.cse import eliminate_common_subexpressions

__all__ = ["RULES", "get_extents", "simplify"]
RULES = RuleSet()
MAX_CROP_RATIO = 1.4
MAX_COMBINED_ELEMENTS = 4096  # elements of a constant that two smaller ones may be combined into


def simplify(module: Operation) -> None:
    RULES.apply(module)
    eliminate_common_subexpressions(module)


def is_constant(*values: Value) -> bool:
    return all(value.constant is not None for value in values)


def _get_stored_shape(value: Value) -> Shape:
    assert value.constant is not None
    return compact_array(value.constant).shape


def can_combine_constants(*constants: Value) -> bool:
    shapes = [_get_stored_shape(value) for value in constants]
    return math.prod(np.broadcast_shapes(*shapes)) <= max(MAX_COMBINED_ELEMENTS, *map(math.prod, shapes))


def is_same_constant(x: Value, y: Value) -> bool:
    return x.constant is not None and y.constant is not None and x.constant.tobytes() == y.constant.tobytes()


def can_represent(wide: Scalar, narrow: Scalar) -> bool:
    """Whether every value of `narrow` is representable in `wide`."""
    return wide.bits >= 32 and narrow.bits >= 8 and narrow.dtype.kind != "V" and np.can_cast(narrow.dtype, wide.dtype)


def preserves_element_order(x: Value, permutation: Shape) -> bool:
    non_unit_axes = [axis for axis in permutation if x.shape[axis] > 1]
    return non_unit_axes == sorted(non_unit_axes)


def get_combiner_name(op: Operation) -> str | None:
    """Returns the name of the combiner, if `op` reduces one operand with a single associative op."""
    combiner = op.body.terminator.operands[0].op
    if len(op.operands) != 2 or op.operands[0].element is not op.result.element or combiner is None:
        return None
    is_single_op = Trait.COMMUTATIVE in combiner.definition.traits and {*combiner.operands} == {*op.body.arguments}
    return combiner.name.removeprefix("stablehlo.") if is_single_op else None


def starts_at_identity(op: Operation) -> bool:
    name = get_combiner_name(op)
    return name is not None and get_splat_value(op.operands[1].constant) == hlo.get_identity(name, op.result.scalar)


def build_iota_constant(like: Value, axis: int) -> Value:
    numbers = np.arange(like.shape[axis]).reshape(-1, *[1] * (like.rank - axis - 1))
    return hlo.constant(numbers, like.scalar, like.shape)


def check_all(condition: Value, message: str) -> Sequence[Value]:
    hlo.check(hlo.reduce(condition, range(condition.rank), "and"), message)
    return ()


def build_static_slice(x: Value, starts: Sequence[Value], sizes: Shape) -> Value:
    lows = [
        min(max(get_splat_value(start.constant), 0), n - size)
        for start, n, size in zip(starts, x.shape, sizes, strict=True)
    ]
    return hlo.slice(x, lows, np.add(lows, sizes))


def merge_pads(outer: Operation, inner: Operation) -> Value | None:
    lows, highs = ([op[f"edge_padding_{side}"] for op in (outer, inner)] for side in ("low", "high"))
    if any(outer["interior_padding"]) or np.min([lows, highs], initial=0) < 0:
        return None
    edges = zip(np.add(*lows), np.add(*highs), strict=True)
    return hlo.pad(inner.operands[0], edges, inner.operands[1], inner["interior_padding"])


def slice_concatenated_operand(op: Operation, source: Operation) -> Value | None:
    axis, starts, limits = source["dimension"], list(op["start_indices"]), list(op["limit_indices"])
    for part in source.operands:
        if starts[axis] >= 0 and limits[axis] <= part.shape[axis]:
            return hlo.slice(part, starts, limits, op["strides"])
        starts[axis] -= part.shape[axis]
        limits[axis] -= part.shape[axis]
    return None


@RULES.on("*")
def _fold_empty_results(op: Operation) -> Sequence[Value] | None:
    types = [result.type for result in op.results]
    if not (types and all(isinstance(type, Tensor) and type.is_static and 0 in (type.shape or ()) for type in types)):
        return None
    return None if op.has_effect or is_constant(*op.results) else [hlo.full_like(result, 0) for result in op.results]


RULES = RuleSet(RULES, folding_rules.RULES, is_input_verified=True).load(
    Path(__file__).with_name("simplify.rules"), globals()
)


@RULES.on("*")
def _compute_before_broadcasting(op: Operation) -> Value | None:
    if Trait.ELEMENTWISE not in op.definition.traits:
        return None
    varying = [x.get_defining_op("stablehlo.broadcast_in_dim") for x in op.operands if x.constant is None]
    if not varying or (first := varying[0]) is None:
        return None
    shape, axes = first.operands[0].shape, first["broadcast_dimensions"]
    if any(not other or (other.operands[0].shape, other["broadcast_dimensions"]) != (shape, axes) for other in varying):
        return None
    if any(x.constant is not None and get_splat_value(x.constant) is None for x in op.operands):
        return None
    source_operands = [
        x.op.operands[0] if x.op and x.constant is None else hlo.constant(get_splat_value(x.constant), x.scalar, shape)
        for x in op.operands
    ]
    computed = build_value(op.name, *source_operands, type=Tensor(shape, op.result.element), **op.attributes)
    return hlo.broadcast_to(computed, op.result.shape, axes)


@RULES.on("*")
def _compute_before_cropping(op: Operation) -> Value | None:
    """Moves an elementwise op before a slice that shrinks by at most `MAX_CROP_RATIO`, to fuse with the producer."""
    crop = op.operands[0].get_defining_op("stablehlo.slice") if Trait.ELEMENTWISE in op.definition.traits else None
    if crop is None or len(crop.result.users) > 1 or not is_constant(*op.operands[1:]):
        return None
    source = crop.operands[0]
    if len(source.users) > 1 or source.op is None or source.size > op.result.size * MAX_CROP_RATIO:
        return None
    cropped = np.not_equal(source.shape, op.result.shape)
    if any(np.any(cropped & np.greater(_get_stored_shape(x), 1)) for x in op.operands[1:]):
        return None
    constants = [
        hlo.constant(compact_array(x.constant), None, source.shape) for x in op.operands[1:] if x.constant is not None
    ]
    computed = build_value(op.name, source, *constants, type=Tensor(source.shape, op.result.element), **op.attributes)
    return build_value(crop.name, computed, **crop.attributes)


@RULES.on("stablehlo.pad")
def _remove_negative_padding(op: Operation) -> Value | None:
    (x, padding_value), lows, highs, interior = (
        op.operands,
        op["edge_padding_low"],
        op["edge_padding_high"],
        op["interior_padding"],
    )
    if not x.size:
        return hlo.broadcast_to(padding_value, op.result.shape)
    if min((0, *lows, *highs)) == 0:
        return x if x.shape == op.result.shape else None
    padded = hlo.pad(x, np.maximum([lows, highs], 0).T, padding_value, interior)
    if any(
        min(low, high) + dilate_extent(n, gap + 1) <= 0
        for low, high, n, gap in zip(lows, highs, x.shape, interior, strict=True)
    ):
        return hlo.broadcast_to(padding_value, op.result.shape)
    starts = np.maximum(np.negative(lows), 0)
    return hlo.slice(padded, starts, starts + op.result.shape)


@RULES.on("stablehlo.gather")
def _convert_gather_to_slice(op: Operation) -> Value | None:
    (x, indices), mapped, sizes = op.operands, op["start_index_map"], op["slice_sizes"]
    if indices.size != len(mapped) or math.prod(sizes) != op.result.size:
        return None
    flat = hlo.reshape(indices, [-1])
    starts = {axis: hlo.reshape(hlo.slice_axis(flat, 0, index, index + 1), ()) for index, axis in enumerate(mapped)}
    return hlo.reshape(hlo.dynamic_slice(x, [starts.get(axis, 0) for axis in range(x.rank)], sizes), op.result.shape)


@RULES.on("stablehlo.while")
def _remove_invariant_carries(op: Operation) -> Sequence[Value] | None:
    """Removes loop-invariant carried values, so that weights become constants again."""
    condition, body = (region.block for region in op.regions)
    carries = zip(op.operands, body.arguments, body.terminator.operands, strict=True)
    varying_indices = [
        index for index, (first, current, next_value) in enumerate(carries) if next_value not in (current, first)
    ]
    if len(varying_indices) == len(op.operands):
        return None
    for block in (condition, body):
        for index in set(range(len(op.operands))).difference(varying_indices):
            block.arguments[index].replace_uses(op.operands[index])
        block.arguments = [block.arguments[index] for index in varying_indices]
    body.terminator.set_operands(body.terminator.operands[index] for index in varying_indices)
    regions, op.regions = op.regions, ()
    results = iter(create_op(op.name, [op.operands[index] for index in varying_indices], None, None, regions).results)
    return [next(results) if index in varying_indices else first for index, first in enumerate(op.operands)]
