"""Windows and blocks that lie along a bounded axis. Its padding is made a part of the input, after the rows in use."""

from collections.abc import Sequence

from tensorkiln.analysis.domain import AbstractInteger, make_constant
from tensorkiln.analysis.stablehlo import analyze_elements
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import WindowAxis
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import MAX_COUNT, Bound, Bounds, alone, bounded, twin
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    cast_from_storage,
    get_storage,
    is_quantized,
    materialize_integer,
    materialize_vector,
    require_constant_ints,
)
from tensorkiln.lowering.tfl_to_stablehlo.contractions import get_minimum_extent, get_window_axes
from tensorkiln.lowering.tfl_to_stablehlo.movement import get_zero_point


def slide(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """Convolutions and pools."""
    if (bound := alone(bounds)) is None or bound.padded_value.rank != 4 or bound.axis not in (1, 2):
        return None
    (x, axis, used), is_pool = bound, "pool" in op.name
    sizes = (op["filter_height"], op["filter_width"]) if is_pool else op.operands[1].shape[1:3]
    axes = [WindowAxis(1, 1), *get_window_axes(op, x.shape[1:3], sizes), WindowAxis(1, 1)]
    span, stride = axes[axis].span, axes[axis].stride
    filler = hlo.get_identity("maximum", x.scalar) if is_pool else get_zero_point(x)
    if op["padding"] == "VALID":
        if (minimum := get_minimum_extent(op, axes[axis])) > 0:
            hlo.check(used >= minimum, f"{op.location}: the input has too few steps for a window of {span}")
        positions = hlo.maximum(used + (stride - span), 0) / stride
        if x.scalar.is_float and any(map(is_quantized, op.operands)):  # such kernels take their scale from all rows
            x = bound.filled(0)
    elif op.name == "tfl.average_pool_2d":
        return None
    else:
        positions = (used + (stride - 1)) / stride
        low = hlo.maximum((positions - 1) * stride + span - used, 0) / 2
        extent = max((axes[axis].output_size - 1) * stride + span, bound.capacity)
        edges = [(0, 0) if index == axis else (each.low, each.high) for index, each in enumerate(axes)]
        x = cast_from_storage(hlo.pad(get_storage(bound.padded(low, extent, filler)), edges, filler), x.element)
    return [bounded(twin(op, [x, *op.operands[1:]], padding="VALID")[0], axis, positions)]


def _block(op: Operation, bound: Bound) -> tuple[int, AbstractInteger, AbstractInteger, Value] | None:
    """The block's extent along the bounded axis, the amounts at its two ends, and all amounts without those."""
    block, amounts, first = (
        require_constant_ints(op, op.operands[1]),
        analyze_elements(op.operands[2]),
        2 * (bound.axis - 1),
    )
    if not 0 < bound.axis <= len(block) or len(amounts) != 2 * len(block):
        return None
    low, high = amounts[first : first + 2]
    amounts[first : first + 2] = make_constant(0), make_constant(0)
    if any(amount.source for amount in amounts):
        return None
    others = hlo.reshape(materialize_vector(amounts), (-1, 2))
    hlo.check(
        (materialize_integer(low) >= 0) & (materialize_integer(high) >= 0),
        f"{op.location}: the amounts must not be negative",
    )
    return block[bound.axis - 1], low, high, others


def space_to_batch(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    """With `batch_to_space`, this is how TensorFlow dilates a convolution."""
    if (bound := alone(bounds)) is None or (found := _block(op, bound)) is None:
        return None
    block, low, high, others = found
    if (max_size := bound.capacity + low.high + high.high) > MAX_COUNT:
        return None
    before, after = (hlo.convert(materialize_integer(amount), I32) for amount in (low, high))
    total = before + bound.used + after
    hlo.check((total % block).equals(0), f"{op.location}: the block does not divide the padded extent")
    x = bound.padded(before, max_size + -max_size % block, get_zero_point(op.result))
    return [bounded(twin(op, [x, op.operands[1], others])[0], bound.axis, total / block)]


def batch_to_space(op: Operation, bounds: Bounds) -> Sequence[Value] | None:
    if (bound := alone(bounds)) is None or (found := _block(op, bound)) is None or found[1].constant != 0:
        return None
    block, _, high, others = found
    used = bound.used * block - hlo.convert(materialize_integer(high), I32)
    hlo.check(used >= 0, f"{op.location}: the crop is larger than the tensor")
    return [bounded(twin(op, [bound.padded_value, op.operands[1], others])[0], bound.axis, used)]
