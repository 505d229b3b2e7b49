"""MediaPipe's custom ops. Their options are C structs of 32-bit integers, which start with the padding and strides."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

from tensorkiln.dialects import tfl
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import F32, I32, Tensor
from tensorkiln.ir.verify import get_checked_operands
from tensorkiln.lowering.tfl_to_stablehlo.common import CUSTOM
from tensorkiln.lowering.tfl_to_stablehlo.pooling import build_pool, get_pool_axes
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
PADDINGS = {1: "SAME", 2: "VALID"}
MAX_TAPS = 1024


def _parse_options(op: Operation, *extra_names: str) -> dict[str, Any]:
    names = ("padding", "stride_w", "stride_h", *extra_names)
    require(
        len(op["custom_option"]) >= 4 * len(names),
        f"expected {4 * len(names)} bytes of options, got {len(op['custom_option'])}",
    )
    options: dict[str, Any] = dict(zip(names, struct.unpack_from(f"<{len(names)}i", op["custom_option"]), strict=True))
    require(min(options.values()) > 0, f"the options must be positive, got {options}")
    return options | {"padding": PADDINGS.get(options["padding"])}


@RULES.on(CUSTOM + "Convolution2DTransposeBias")
def _lower_transposed_convolution(op: Operation) -> Value:
    (x, filter, bias), options = get_checked_operands(op, "x[_,_,_,_] filter[_,_,_,_] bias"), _parse_options(op)
    shape = [*x.shape[:3], filter.shape[0]]
    declared = op.result.partial_shape or ()
    for axis, stride in ((1, options["stride_h"]), (2, options["stride_w"])):
        min_extent = (x.shape[axis] - 1) * stride + (1 if options["padding"] == "SAME" else filter.shape[axis])
        default_extent = x.shape[axis] * stride if options["padding"] == "SAME" else min_extent
        declared_extent = (
            declared[axis] if len(declared) == 4 else None
        )  # several output extents map to this input extent
        shape[axis] = (
            declared_extent
            if declared_extent is not None and min_extent <= declared_extent < min_extent + stride
            else default_extent
        )
    require(max(shape) <= I32.limits[1], f"the result shape {shape} exceeds the range of int32")
    operands = tfl.constant(shape, I32), filter, x, bias
    return build_value("tfl.transpose_conv", *operands, type=Tensor(None, op.result.element), **options)


@RULES.on(CUSTOM + "MaxPoolingWithArgmax2D")
def _lower_max_pool_with_argmax(op: Operation) -> Sequence[Value]:
    """An index is the row-major position in the window, as a float with 0.1 added."""
    op.attributes.update(_parse_options(op, "filter_width", "filter_height"))
    (x,), (rows, columns) = get_checked_operands(op, "x[_,_,_,_]"), get_pool_axes(op)
    require(
        rows.size * columns.size <= MAX_TAPS,
        f"the {rows.size}x{columns.size} window is too large: the limit is {MAX_TAPS} elements",
    )
    maxima = build_pool(op, x, "maximum")
    padded = hlo.pad(x, [(0, 0), (rows.low, rows.high), (columns.low, columns.high), (0, 0)], x.scalar.limits[0])
    indices = hlo.constant(0, F32, maxima.shape)
    for tap in reversed(list(itertools.product(range(rows.size), range(columns.size)))):
        candidates = padded
        for axis, start, window in zip((1, 2), tap, (rows, columns), strict=True):
            limit = start + (window.output_size - 1) * window.stride + 1
            candidates = hlo.slice_axis(candidates, axis, start, limit, window.stride)
        indices = hlo.select(candidates.equals(maxima), tap[0] * columns.size + tap[1] + 0.1, indices)
    return maxima, indices


@RULES.on(CUSTOM + "MaxUnpooling2D")
def _lower_max_unpool(op: Operation) -> Value:
    (x, indices), options = (
        get_checked_operands(op, "x[n,h,w,c] indices[n,h,w,c]"),
        _parse_options(op, "width", "height"),
    )
    (batch, rows, columns, channels), height, width = x.shape, options["height"], options["width"]
    if (height, width) != (options["stride_h"], options["stride_w"]):
        raise op.make_unsupported_error("a window that differs from the strides")
    expanded_shape = (batch, rows, height, columns, width, channels)
    values, target_indices = (hlo.broadcast_to(v, expanded_shape, (0, 1, 3, 5)) for v in (x, hlo.convert(indices, I32)))
    is_target = target_indices.equals(hlo.iota(expanded_shape, 2) * width + hlo.iota(expanded_shape, 4))
    return hlo.reshape(hlo.select(is_target, values, 0), (batch, rows * height, columns * width, channels))
