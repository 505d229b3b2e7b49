"""StridedSlice and related ops."""

from collections.abc import Iterable, Sequence

from tensorkiln.analysis.strided_slice import AxisSlice, decode_slices, read_masks
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_ints, get_partial_ints, get_shape
from tensorkiln.dialects.tfl.lite import Index, add, build_op, equal, less, less_equal, logical_and, select, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I64, Scalar
from tensorkiln.lowering.tf_to_tfl.exact.basics import build_check
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
MAX_BOUND = 2**31 - 1


def _read_bounds(operand: Value) -> list[Index]:
    """Saturates `operand` to LiteRT's 32-bit bounds. All bounds beyond the axis are equivalent."""
    static_bounds = get_partial_ints(operand) if operand.constant is None else get_constant_ints(operand)
    if operand.element is I64 and None in static_bounds:
        operand = lite.clamp(operand, -MAX_BOUND, MAX_BOUND)
    return [
        lite.index(lite.extract_element(operand, index)) if bound is None else max(-MAX_BOUND, min(bound, MAX_BOUND))
        for index, bound in enumerate(static_bounds)
    ]


def _pack_mask(flags: Iterable[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _build_strided_slice(x: Value, spans: Sequence[AxisSlice[Index, Index]]) -> Value:
    ends: list[Index] = []
    for span, extent in zip(spans, get_shape(x), strict=True):
        if span.is_shrunk and isinstance(span.begin, int):
            require(extent is None or -extent <= span.begin < extent, f"index {span.begin} is outside {extent} entries")
            ends.append(min(span.begin + 1, MAX_BOUND))
        else:
            ends.append(span.end or 0)
    if all((span.begin, span.end, span.stride) == (None, None, 1) for span in spans):
        return x
    return build_op(
        "strided_slice",
        x,
        lite.vector(span.begin or 0 for span in spans),
        lite.vector(ends),
        lite.vector(span.stride for span in spans),
        begin_mask=_pack_mask(span.begin is None for span in spans),
        end_mask=_pack_mask(span.end is None and not span.is_shrunk for span in spans),
        shrink_axis_mask=_pack_mask(span.is_shrunk for span in spans),
    )


@RULES.op("StridedSlice")
def lower_strided_slice(op: Operation, x: Value, *bounds: Value) -> Value:
    begins, ends, strides = map(_read_bounds, bounds)
    layout = decode_slices(x.rank, begins, ends, strides, read_masks(op))
    spans = [span for span in layout if span.axis is not None]
    # A run-time index, such as an induction variable, is gathered so that the result shape stays static.
    for axis, span in reversed(list(enumerate(spans))):
        if span.is_shrunk and isinstance(span.begin, Value):
            position = select(less(span.begin, 0), add(span.begin, lite.get_extent(x, axis)), span.begin)
            x = lite.take(x, position, axis)
            del spans[axis]
    x = _build_strided_slice(x, spans)
    for axis, retained in enumerate(span for span in layout if not span.is_shrunk):
        if retained.axis is None:
            x = lite.expand_dims(x, axis)
    return x


def _scatter_into_slice(op: Operation, values: Value, shape: Sequence[Index], bounds: Sequence[Value]) -> Value:
    """Returns zeros of `shape`, with `values` broadcast into the slice that `op` and `bounds` select."""
    size = lite.multiply_indices(shape)
    positions = lower_strided_slice(op, lite.reshape(lite.iota(size), shape), *bounds)
    broadcast_values = build_op("broadcast_to", values, build_op("shape", positions))
    flat = build_op(
        "scatter_nd", lite.reshape(positions, [-1, 1]), lite.reshape(broadcast_values, [-1]), lite.vector([size])
    )
    return lite.reshape(flat, shape)


@RULES.op("StridedSliceGrad")
def _lower_slice_gradient(op: Operation, shape: Value, *operands: Value) -> Results:
    return _scatter_into_slice(op, operands[-1], _read_bounds(shape), operands[:-1])


@RULES.op("TensorStridedSliceUpdate")
def _lower_slice_update(op: Operation, x: Value, *operands: Value) -> Results:
    update_mask, values = (
        _scatter_into_slice(op, part, lite.get_extents(x), operands[:-1]) for part in (lite.index(1), operands[-1])
    )
    return select(equal(update_mask, 0), x, values)


@RULES.on("tf.Slice")
def _lower_slice(op: Operation) -> Results:
    """Range-checks 64-bit `begin` and `size` before narrowing; clamping them would block shape inference."""
    x, *bounds = op.operands
    if not isinstance(x.element, Scalar):
        return None
    for bound in bounds:
        if bound.element is I64 and bound.constant is None:
            build_check(
                logical_and(less_equal(-1, bound), less_equal(bound, MAX_BOUND)),
                f"the slice at {op.location} is out of range",
            )
    return build_op("slice", x, *map(lite.index, bounds))


@RULES.op("XlaDynamicSlice")
def _lower_dynamic_slice(op: Operation, x: Value, starts: Value, sizes: Value) -> Results:
    clamped = lite.clamp(lite.narrow_indices(starts), 0, sub(build_op("shape", x), lite.index(sizes)))
    return build_op("slice", x, clamped, lite.index(sizes))
