"""Ops that move elements along a bounded axis. Most come down to picking rows by numbers that the run computes."""

import itertools
import math
from collections.abc import Sequence

from tensorkiln.analysis.domain import AbstractInteger, make_constant
from tensorkiln.analysis.stablehlo import analyze_elements, analyze_scalar
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Trait, Value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tfl_to_stablehlo import slicing
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import Bound, Bounds, alone, bounded, get_padded_value, twin
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    apply_activation,
    cast_from_storage,
    get_storage,
    materialize_integer,
    materialize_vector,
    require_constant_ints,
)


def _number(entry: AbstractInteger) -> Value:
    """Ends such as 2**63 - 1 stand for the last row, and must not wrap."""
    return hlo.convert(hlo.clamp(materialize_integer(entry), -(1 << 30), 1 << 30), I32)


def _from_end(entry: AbstractInteger, used: Value) -> Value:
    index, min_size, max_size = _number(entry), entry.low, entry.high
    if min_size >= 0 or max_size < 0:
        return index if min_size >= 0 else used + index
    return hlo.select(index < 0, index + used, index)


def _with_entry(operand: Value, position: int, entry: AbstractInteger) -> Value:
    return materialize_vector(
        [entry if index == position else old for index, old in enumerate(analyze_elements(operand))]
    )


def _rows(bound: Bound, first: Value, step: int = 1) -> Value:
    """As many rows as the axis can hold, from `first` on."""
    if step == 1 and first.constant is not None and not first.constant:
        return bound.padded_value
    return bound.picked(hlo.iota([-(-bound.capacity // abs(step))], 0) * step + first)


def _multiple(entry: AbstractInteger) -> tuple[int, AbstractInteger]:
    """A positive constant and a number, of which the entry is the product."""
    if entry.source and not entry.offset and (product := entry.source.get_defining_op("stablehlo.multiply")):
        for first, second in itertools.permutations(analyze_elements(x)[entry.position] for x in product.operands):
            if (first.constant or 0) > 0:
                count, number = _multiple(second)
                return first.offset * count, number
    return 1, entry


def is_taken_by_rows(value: Value) -> bool:
    """Whether its users only go along its last axis, and then reshape it, so that its other axes are all one to them.

    That is how a dense layer takes a batch of sequences, which thus need not close the gaps between them.
    """

    def takes_rows(user: Operation) -> bool:
        rest = [x for x in user.operands if x is not value]
        if user.name == "tfl.reshape" or (user.name == "tfl.fully_connected" and not user["keep_num_dims"]):
            return rest == list(user.operands[1:])
        is_by_rows = Trait.ELEMENTWISE in user.definition.traits or user.name in ("tfl.softmax", "tfl.log_softmax")
        are_vectors = all(x.partial_shape is not None and x.rank <= 1 for x in rest)
        return (
            user.dialect == "tfl"
            and is_by_rows
            and are_vectors
            and len(user.result.users) == 1
            and is_taken_by_rows(user.result)
        )

    return all(map(takes_rows, value.users))


def reshape(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := alone(bounds)) is None or not bound.padded_value.size:
        return None
    extents, size = analyze_elements(op.operands[1]), bound.padded_value.size
    shape = [1 if extent.source or extent.offset == -1 else extent.offset for extent in extents]
    computed, implied = ([at for at, extent in enumerate(extents) if extent.constant == n] for n in (None, -1))
    if len(computed) > 1 or len(implied) > 1 or not (computed or implied) or min(shape) < 1:
        return None
    axis = (computed or implied)[0]
    if computed and implied:  # as in (-1, length, width), where the batch is implied
        (count, source), (asked_count, asked_source) = _multiple(analyze_scalar(bound.used)), _multiple(extents[axis])
        shape[implied[0]], rest = divmod(size // bound.capacity * count, asked_count * math.prod(shape))
        if rest or source != asked_source:
            return None
    common = math.gcd(size // bound.capacity, math.prod(shape))
    times, per = size // bound.capacity // common, math.prod(shape) // common
    used, fits = bound.used, []
    if per > 1:
        fits.append((used % per).equals(0))
        used = used / per
    used = used * times if times > 1 else used
    if computed:
        asked = _number(extents[axis])
        fits.append(asked.equals(used) if implied else asked.equals(used) | asked.equals(-1))
    for condition in fits:
        hlo.check(condition, f"{op.location}: the number of elements changes")
    shape[axis] = bound.capacity // per * times
    has_same_rows = (
        bound.axis < bound.padded_value.rank - 1 and axis < len(shape) - 1 and shape[-1] == bound.padded_value.shape[-1]
    )
    if has_same_rows and is_taken_by_rows(op.result):
        return [cast_from_storage(get_storage(op.operands[0]), op.result.element)]
    return [bounded(cast_from_storage(_regrouped(bound, shape, axis, used), op.result.element), axis, used)]


def _regrouped(bound: Bound, shape: Sequence[int], axis: int, used: Value) -> Value:
    """Each entry of the axes before a bounded one ends in a gap. Where those axes change, the gaps must move."""
    x, (outer, inner) = get_storage(bound.padded_value), bound.around
    new_outer, new_inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if outer == new_outer:
        return hlo.reshape(hlo.slice_axis(x, bound.axis, 0, shape[axis] * new_inner // inner), shape)
    piece = math.gcd(inner, new_inner)
    grid = (new_outer, shape[axis] * new_inner // piece)
    indices = hlo.iota(grid, 1) + hlo.iota(grid, 0) * (used * (new_inner // piece))
    if outer > 1:
        pieces = hlo.maximum(bound.used, 1) * (inner // piece)
        indices += indices / pieces * (bound.capacity * inner // piece - pieces)
    return hlo.reshape(hlo.take(hlo.reshape(x, (-1, piece)), indices, 0), shape)


def reverse(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := alone(bounds)) is None:
        return None
    axes = {hlo.normalize_axis(bound.padded_value.rank, axis) for axis in require_constant_ints(op, op.operands[1])}
    padded_value = _rows(bound, bound.used - 1, -1) if bound.axis in axes else bound.padded_value
    return [
        bounded(twin(op, [padded_value, hlo.constant(sorted(axes - {bound.axis}), I32)])[0], bound.axis, bound.used)
    ]


def reverse_sequence(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := alone(bounds)) is None or bound.axis != hlo.normalize_axis(bound.padded_value.rank, op["seq_dim"]):
        return None
    lengths = op.operands[1]
    hlo.check(lengths <= hlo.convert(bound.used, lengths.scalar), f"{op.location}: an index is out of range")
    return [bounded(twin(op, [bound.padded_value, lengths])[0], bound.axis, bound.used)]


def concatenate(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """Each part overwrites what the one before it does not use."""
    parts = list(map(get_padded_value, op.operands))
    axis = hlo.normalize_axis(parts[0].rank, op["axis"])
    if {bound.axis for bound in bounds if bound} != {axis} or {x.element for x in parts} != {op.result.element}:
        return None
    parts = list(map(get_storage, parts))
    padded_value, used = hlo.full_like(hlo.concatenate(parts, axis), 0), hlo.constant(0, I32)
    for part, bound in zip(parts, bounds, strict=True):
        padded_value = hlo.dynamic_update_slice(
            padded_value, part, [used if each == axis else 0 for each in range(part.rank)]
        )
        used = used + (bound.used if bound else part.shape[axis])
    return [
        bounded(
            cast_from_storage(apply_activation(padded_value, op["fused_activation_function"]), op.result.element),
            axis,
            used,
        )
    ]


def update_slice(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """A bounded update, which is how a list takes all rows of a tensor, must start at the first row."""
    (bound, patch, listed), (_, update, starts) = bounds, op.operands
    if bound is None or listed:
        return None
    (padded_value, axis, used), start = bound, analyze_elements(starts)[bound.axis]
    if patch and (patch.axis != axis or patch.padded_value.shape != padded_value.shape or start.constant != 0):
        return None
    last = used - (patch.used if patch else update.shape[axis])
    hlo.check(last >= 0, f"{op.location}: the update is larger than the tensor")
    if patch:
        return [bounded(patch.filled(get_storage(padded_value)), axis, used)]
    start = analyze_scalar(hlo.minimum(_number(start), last))
    return [bounded(twin(op, [padded_value, update, _with_entry(starts, axis, start)])[0], axis, used)]


def slice(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := alone(bounds)) is None:
        return None
    (_, begins, sizes), (padded_value, axis, used) = op.operands, bound
    begin, size = analyze_elements(begins)[axis], analyze_elements(sizes)[axis]
    if (begin.constant, size.constant) != (0, -1):
        first = _number(begin) if begin.source else hlo.constant(begin.offset, I32)
        count = hlo.select(_number(size).equals(-1), used - first, _number(size))
        hlo.check((first >= 0) & (count >= 0) & (count <= used - first), f"{op.location}: the slice is out of range")
        if size.constant not in (None, -1):
            return twin(op, [padded_value, begins, sizes])
        padded_value, used = _rows(bound, first), count
    rest = _with_entry(begins, axis, make_constant(0)), _with_entry(sizes, axis, make_constant(-1))
    return [bounded(twin(op, [padded_value, *rest])[0], axis, used)]


def strided_slice(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := alone(bounds)) is None or op["offset"]:
        return None
    (_, begins, ends, strides), (padded_value, axis, used) = op.operands, bound
    slices = slicing.decode_op_slices(op, padded_value.rank)
    shown = [part.axis for part in slices if not part.is_shrunk]
    _, entry, start, end, stride, shrinks = next(part for part in slices if part.axis == axis)
    if entry is None:
        return [bounded(twin(op, [padded_value, begins, ends, strides])[0], shown.index(axis), used)]
    begin = start or make_constant(0)
    if shrinks:
        row = _from_end(begin, used)
        hlo.check((row >= 0) & (row < used), f"{op.location}: bad index")
        return twin(op, [padded_value, _with_entry(begins, entry, analyze_scalar(row)), ends, strides])
    rest = [begins, ends, _with_entry(strides, entry, make_constant(1))]
    masks = {name: op[name] | 1 << entry for name in ("begin_mask", "end_mask")}
    if stride == 1 and (count := _fixed_count(bound, begin, end)):
        first = _from_end(begin, used)
        last = _from_end(end, used) if end else used
        hlo.check(
            (first >= 0) & (last <= used) & last.equals(first + count), f"{op.location}: the slice changes its extent"
        )
        return twin(op, [bound.picked(hlo.iota([count], 0) + first), *rest], **masks)
    padded_value, used = _range(bound, start, end, stride)
    return [bounded(twin(op, [padded_value, *rest], **masks)[0], shown.index(axis), used)]


def _fixed_count(bound: Bound, begin: AbstractInteger, end: AbstractInteger | None) -> int | None:
    """How many rows `x[begin:end]` has, if they are as many at every length, or are a window that moves."""
    if begin.source:
        count = end and (end - begin).constant
        return count if count and 0 < count <= bound.capacity else None
    if (end and end.source) or (begin.offset < 0) != (end is None or end.offset < 0):
        return None
    min_size = min(analyze_scalar(bound.used).low, bound.capacity)
    last = end.offset if end else 0
    return last - begin.offset if begin.offset < last and max(-begin.offset, last) <= min_size else None


def _range(
    bound: Bound, begin: AbstractInteger | None, end: AbstractInteger | None, stride: int
) -> tuple[Value, Value]:
    """The rows of Python's slice, and their number."""
    require(stride, "strides must not be 0")
    begin = None if stride > 0 and begin == make_constant(0) else begin
    if (begin, end, stride) == (None, None, 1):
        return bound.padded_value, bound.used
    edges = (hlo.constant(0, I32), bound.used) if stride > 0 else (hlo.constant(-1, I32), bound.used - 1)
    first, last = (
        edge if entry is None else hlo.clamp(_from_end(entry, bound.used), *edges)
        for entry, edge in zip((begin, end), edges if stride > 0 else edges[::-1], strict=True)
    )
    step = min(abs(stride), bound.capacity + 1)
    count = (hlo.maximum(last - first if stride > 0 else first - last, 0) + (step - 1)) / step
    return _rows(bound, first, step if stride > 0 else -step), count
