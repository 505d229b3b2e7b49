"""Reductions, scans and normalizations along axes."""

import math

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import COMPLEX_TYPES, require
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import F32, I32, I64
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of
from tensorkiln.lowering.tfl_to_stablehlo.common import (
    REDUCTION_COMBINERS,
    apply_activation,
    replace_nan,
    require_constant_int,
    require_constant_ints,
)
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
MIN_NORM = 1e-6


def get_reduced_axes(op: Operation) -> list[int]:
    x, axes = op.operands
    return sorted({hlo.normalize_axis(x.rank, axis) for axis in require_constant_ints(op, axes)}) if x.rank else []


def _promote_to_f32(x: Value) -> Value:
    """Promotes 16-bit floats to f32 for accumulation."""
    return hlo.convert(x, F32) if x.scalar.is_float and x.scalar.bits < 32 else x


@RULES.on("tfl.mean")
def _lower_mean(op: Operation) -> Value:
    axes, bound = get_reduced_axes(op), bound_of(op.operands[0])
    x = bound.filled(0) if bound else op.operands[0]
    total = hlo.reduce(hlo.convert(x, I64) if x.scalar.is_integer else _promote_to_f32(x), axes, "add", op["keep_dims"])
    count = hlo.constant(math.prod(x.shape[axis] for axis in axes if not bound or axis != bound.axis), total.scalar)
    count = count * hlo.convert(bound.used, total.scalar) if bound else count
    return hlo.convert(total / (hlo.maximum(count, 1) if x.scalar.is_integer else count), x.scalar)


@RULES.on("tfl.arg_max", "tfl.arg_min")
def _lower_arg_min_max(op: Operation) -> Value:
    """NaN is skipped, and the index is 0 for a row whose extremum equals the reduction's identity."""
    x, combiner = op.operands[0], REDUCTION_COMBINERS[op.name]
    axis, identity = (
        hlo.normalize_axis(x.rank, require_constant_int(op, op.operands[1])),
        hlo.get_identity(combiner, x.scalar),
    )
    require(x.shape[axis] > 0, f"axis {axis} of the shape {x.shape} is empty")
    extremum = hlo.reduce(replace_nan(x, identity), [axis], combiner, keep_axes=True)
    is_extremum = x.equals(extremum) | extremum.equals(identity) if x.scalar.is_float else x.equals(extremum)
    return hlo.convert(find_first_true(is_extremum, axis), op.result.scalar)


@RULES.on(*REDUCTION_COMBINERS)
def _lower_reduction(op: Operation) -> Value:
    x = op.operands[0]
    return hlo.convert(
        hlo.reduce(_promote_to_f32(x), get_reduced_axes(op), REDUCTION_COMBINERS[op.name], op["keep_dims"]), x.scalar
    )


def find_first_true(mask: Value, axis: int) -> Value:
    """Returns the index of the first true element along `axis`, or the axis's extent if there is none."""
    return hlo.reduce(hlo.select(mask, hlo.iota(mask.shape, axis, I32), mask.shape[axis]), [axis], "minimum")


def build_cumulative_sum(x: Value, axis: int, reverse: bool = False) -> Value:
    if not x.size:
        return x
    sizes = [extent if dimension == axis else 1 for dimension, extent in enumerate(x.shape)]
    padding = tuple((0, size - 1) if reverse else (size - 1, 0) for size in sizes)
    return hlo.reduce_window(x, "add", sizes, padding=padding)


@RULES.on("tfl.cumsum")
def _lower_cumsum(op: Operation) -> Value:
    x = op.operands[0]
    axis = hlo.normalize_axis(x.rank, require_constant_int(op, op.operands[1]))
    if op["exclusive"] and x.size:
        shift = (-1, 1) if op["reverse"] else (1, -1)
        x = hlo.pad(x, [shift if dimension == axis else (0, 0) for dimension in range(x.rank)])
    return build_cumulative_sum(x, axis, op["reverse"])


@RULES.on("tfl.softmax", "tfl.log_softmax")
def _lower_softmax(op: Operation) -> Value:
    x, beta = _promote_to_f32(op.operands[0]), op.attributes.get("beta", 1.0)
    shifted = x - hlo.reduce(x, [-1], "maximum", keep_axes=True)
    exponentials = hlo.apply_op("exponential", shifted if beta == 1 else shifted * beta)
    total = hlo.reduce(exponentials, [-1], keep_axes=True)
    result = exponentials * (1 / total) if op.name == "tfl.softmax" else shifted - hlo.apply_op("log", total)
    return hlo.convert(result, op.operands[0].scalar)


@RULES.on("tfl.l2_normalization")
def _lower_l2_normalization(op: Operation) -> Value:
    (x,) = op.operands
    norm = hlo.apply_op("sqrt", hlo.reduce(x * x, [-1], keep_axes=True))
    return apply_activation(x / hlo.maximum(norm, MIN_NORM), op["fused_activation_function"])


@RULES.on("tfl.rfft2d")
def _lower_rfft2d(op: Operation) -> Value:
    """The last two axes are first cropped or zero-padded to `lengths`."""
    x, lengths = op.operands[0], require_constant_ints(op, op.operands[1])
    require(
        len(lengths) == 2 <= x.rank and min(lengths) > 0,
        f"expected two positive FFT lengths and an input of rank 2 or more, got {lengths} and {x.shape}",
    )
    require(x.element in COMPLEX_TYPES, f"expected real numbers, not {x.element}")
    padding = [new - old for new, old in zip((*x.shape[:-2], *lengths), x.shape, strict=True)]
    x = hlo.pad(x, [(0, amount) for amount in padding]) if any(padding) else x
    return build_value("stablehlo.fft", x, fft_type="RFFT", fft_length=lengths[1:] if lengths[0] == 1 else lengths)
