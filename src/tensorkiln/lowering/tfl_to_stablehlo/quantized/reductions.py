"""Pools, reductions and normalization of quantized values."""

import math

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_other_axes
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32, I64, U8, Array
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.lowering.tfl_to_stablehlo.pooling import build_pool, count_window_elements
from tensorkiln.lowering.tfl_to_stablehlo.quantized.elementary import compute_inverse_sqrt
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import Factor, quantize_multiplier, rescale, rescale_wide
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import (
    build_quantized_result,
    get_activation_bounds,
    get_quantized_type,
    get_scale,
    integer_rule,
    subtract_zero_point,
)
from tensorkiln.lowering.tfl_to_stablehlo.reductions import get_reduced_axes
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def _apply_activation(op: Operation, quantized: Value) -> Value:
    """Clamps to the fused activation's bounds. Pooling uses the stored integers and ignores the result's scale."""
    bounds, type = get_activation_bounds(op), get_quantized_type(op.result)
    return cast_from_storage(
        hlo.convert(quantized if bounds == quantized.scalar.limits else hlo.clamp(quantized, *bounds), type.storage),
        type,
    )


@integer_rule(RULES, "max_pool_2d")
def _lower_max_pool(op: Operation) -> Value:
    return _apply_activation(op, build_pool(op, get_storage(op.operands[0]), "maximum"))


@integer_rule(RULES, "average_pool_2d")
def _lower_average_pool(op: Operation) -> Value:
    (x,) = op.operands
    return _apply_activation(
        op,
        _divide_rounding(
            build_pool(op, hlo.convert(get_storage(x), I32), "add"), count_window_elements(op), x.scalar.bits
        ),
    )


def _divide_rounding(total: Value, counts: Array, bits: int) -> Value:
    """Returns `total / counts` with ties rounded away from zero, for sums of `bits`-wide integers.

    A multiplier just above 1 / count rounds ties away from zero, and its error changes no other quotient.
    """
    if counts.max(initial=0) >= 1 << 29 - bits:
        return (total + hlo.select(total > 0, hlo.constant(counts // 2, I32), -(counts // 2))) / counts
    shift = np.frexp(counts)[1].astype(np.int64) - 1
    return hlo.requantize(total, (1 << 30 + shift) // counts + 1, 1 - shift, "single")


@integer_rule(RULES, "sum", "mean")
def _lower_sum(op: Operation) -> Value:
    x, axes, bound = op.operands[0], get_reduced_axes(op), bound_of(op.operands[0])
    x = bound.filled(get_quantized_type(x).zero_point) if bound else x
    count, type = math.prod(x.shape[axis] for axis in axes), get_quantized_type(x)
    total = hlo.reduce(hlo.convert(get_storage(x), I32), axes, keep_axes=op["keep_dims"])
    if not count:
        return cast_from_storage(hlo.convert(total, op.result.scalar), op.result.element)
    rescale_factor = quantize_multiplier(type.scale / get_scale(op.result))
    if bound:
        rescale_factor = _divide_factor(
            rescale_factor, np.maximum(np.arange(bound.capacity + 1) * (count // bound.capacity), 1)
        )
        rescale_factor = Factor(*(hlo.take(hlo.constant(field, I32), bound.used, 0) for field in rescale_factor))
    elif op.name == "tfl.mean":
        rescale_factor = _divide_factor(rescale_factor, np.array(count))
    return build_quantized_result(op, rescale(total - np.int64(type.zero_point * count), rescale_factor))


def _divide_factor(rescale_factor: Factor, counts: Array) -> Factor:
    extra_bits = np.minimum(np.frexp(counts)[1] - 1, min(32, 31 + rescale_factor.shift))
    return Factor((rescale_factor.multiplier << extra_bits) // counts, rescale_factor.shift - extra_bits)


@integer_rule(RULES, "reduce_prod")
def _lower_product(op: Operation) -> Value:
    """Each multiplication is rescaled by the count-th root of the output scale, so the order matters."""
    x, axes = op.operands[0], get_reduced_axes(op)
    retained_axes = get_other_axes(x.rank, axes)
    count, shape = math.prod(x.shape[axis] for axis in axes), [x.shape[axis] for axis in retained_axes]
    if not count:
        raise op.make_unsupported_error("an empty quantized product")
    rescale_factor = quantize_multiplier(get_scale(x) / get_scale(op.result) ** (1 / count))
    terms = hlo.reshape(hlo.transpose(subtract_zero_point(x), (*axes, *retained_axes)), (count, *shape))

    def multiply_term(index: Value, product: Value) -> Value:
        return rescale_wide(hlo.convert(product, I64) * hlo.convert(hlo.take(terms, index + 1, 0), I64), rescale_factor)

    (product,) = hlo.counted_loop(count - 1, [hlo.take(terms, hlo.constant(0, I32), 0)], multiply_term)
    if op["keep_dims"]:
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return build_quantized_result(op, hlo.reshape(rescale_wide(product, rescale_factor), shape))


@integer_rule(RULES, "l2_normalization")
def _lower_l2_normalization(op: Operation) -> Value | None:
    """The result has a scale of 1 / 128."""
    if op.operands[0].scalar.bits != 8:
        return None
    x = subtract_zero_point(op.operands[0])
    multiplier, shift = compute_inverse_sqrt(hlo.reduce(x * x, [-1], keep_axes=True))
    if op.result.scalar is U8:
        return build_quantized_result(op, rescale(x << 7, Factor(multiplier, shift)))
    return build_quantized_result(op, rescale(x, Factor(multiplier, shift + 7)))
