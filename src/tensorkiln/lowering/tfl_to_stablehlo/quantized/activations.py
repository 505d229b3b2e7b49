"""Unary elementwise ops on quantized values."""

import functools
import math

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I16, I32, Array
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.lowering.tfl_to_stablehlo.quantized import tables
from tensorkiln.lowering.tfl_to_stablehlo.quantized.elementary import compute_inverse_sqrt
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    Factor,
    Integers,
    absolute,
    cast,
    multiply_fixed_point,
    quantize_multiplier,
    rescale,
    round_away,
    select,
    shift_by_any_count,
    shift_left_saturating,
    truncate_to_int32,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import (
    Formula,
    apply_formula,
    apply_table,
    get_quantized_type,
    get_scale,
    get_scale_32,
    integer_rule,
    merge_loop_tail,
    narrow_to_storage,
)
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()

CLAMPS = {"relu": (0, math.inf), "relu6": (0, 6), "relu_0_to_1": (0, 1), "relu_n1_to_1": (-1, 1)}

# The functions that LiteRT samples into a lookup table, in float32.
SAMPLED_FUNCTIONS: dict[str, tables.RealFunction] = {
    "logistic": lambda x: 1 / (1 + tables.exp(-x)),
    "tanh": tables.tanh,
    "exp": tables.exp,
    "elu": lambda x: np.where(x < 0, tables.expm1(x), x),
}
TABLES_16 = {"tfl.logistic": tables.build_logistic_table_16, "tfl.tanh": tables.build_tanh_table_16}


def _compute_rescale_factor(op: Operation) -> Factor:
    return quantize_multiplier(get_scale(op.operands[0]) / get_scale(op.result))


def _lower_formula(op: Operation, formula: Formula) -> Value:
    return apply_formula(formula, op.operands, get_quantized_type(op.result))


def _lower_sampled_function(op: Operation, function: tables.RealFunction) -> Value:
    (x,), type = op.operands, get_quantized_type(op.result)
    require(x.scalar is type.storage, f"the result of {x.scalar} cannot be {type.storage}")
    return apply_table(x, tables.build_sampled_table(function, get_quantized_type(x), type), type)


def _check_not_negative(op: Operation) -> None:
    (x,) = op.operands
    if (zero_point := get_quantized_type(x).zero_point) > x.scalar.limits[0]:
        hlo.check(get_storage(x) >= zero_point, f"{op.location}: the root of a negative number")


@integer_rule(RULES, *CLAMPS)
def _lower_relu(op: Operation) -> Value:
    type = get_quantized_type(op.result)
    real_bounds, (storage_min, storage_max) = (
        np.array(CLAMPS[op.name.removeprefix("tfl.")], np.float32),
        type.storage.limits,
    )
    low, high = cast(truncate_to_int32(round_away(real_bounds / get_scale_32(type))) + type.zero_point, I32).tolist()
    bounds = (
        max(low, storage_min),
        storage_max if real_bounds[1] == math.inf else min(high, storage_max),
    )  # an overflow can swap the bounds
    return apply_formula(lambda x: rescale(x, _compute_rescale_factor(op)), op.operands, type, bounds)


@integer_rule(RULES, "abs")
def _lower_abs(op: Operation) -> Value:
    rescale_factor = (
        quantize_multiplier(1) if get_scale(op.operands[0]) == get_scale(op.result) else _compute_rescale_factor(op)
    )  # equal scales of 0 would otherwise divide 0 by 0
    return _lower_formula(op, lambda x: rescale(absolute(x), rescale_factor))


@integer_rule(RULES, "neg")
def _lower_neg(op: Operation) -> Value:
    """LiteRT negates the stored integers, ignoring the quantization parameters."""
    return cast_from_storage(-get_storage(op.operands[0]), op.result.element)


@integer_rule(RULES, "leaky_relu")
def _lower_leaky_relu(op: Operation) -> Value:
    slope = quantize_multiplier(get_scale(op.operands[0]) * float(np.float32(op["alpha"])) / get_scale(op.result))
    return _lower_formula(op, lambda x: select(x >= 0, rescale(x, _compute_rescale_factor(op)), rescale(x, slope)))


@integer_rule(RULES, "prelu")
def _lower_prelu(op: Operation) -> Value:
    require(op.operands[1].scalar.bits == 8, f"alpha must have 8 bits, got {op.operands[1].scalar}")
    slope = quantize_multiplier(get_scale(op.operands[0]) * get_scale(op.operands[1]) / get_scale(op.result))
    return _lower_formula(
        op, lambda x, alpha: select(x >= 0, rescale(x, _compute_rescale_factor(op)), rescale(x * alpha, slope))
    )


@integer_rule(RULES, *SAMPLED_FUNCTIONS)
def _lower_transcendental(op: Operation) -> Value:
    (x,) = op.operands
    if x.scalar.bits == 16 and op.name in TABLES_16:
        return apply_table(x, TABLES_16[op.name](get_scale(x)), get_quantized_type(op.result))
    return _lower_sampled_function(op, SAMPLED_FUNCTIONS[op.name.removeprefix("tfl.")])


@integer_rule(RULES, "gelu")
def _lower_gelu(op: Operation) -> Value:
    if op["approximate"]:
        return _lower_sampled_function(
            op, lambda x: 0.5 * x * (1 + tables.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        )
    return _lower_sampled_function(op, lambda x: 0.5 * x * tables.erfc(x * -math.sqrt(0.5)))


@integer_rule(RULES, "log")
def _lower_log(op: Operation) -> Value:
    type = get_quantized_type(op.result)
    min_result = (type.storage.limits[0] - type.zero_point) * get_scale_32(type)
    return _lower_sampled_function(op, lambda x: np.where(x <= 0, min_result, tables.log(x)))


@integer_rule(RULES, "sqrt")
def _lower_sqrt(op: Operation) -> Value:
    (x,), type = op.operands, get_quantized_type(op.result)
    _check_not_negative(op)
    real = np.maximum(tables.enumerate_values(x.scalar) - get_quantized_type(x).zero_point, 0).astype(
        np.float32
    ) * get_scale_32(x)
    return apply_table(x, narrow_to_storage(truncate_to_int32(np.sqrt(real) / get_scale_32(type)), type), type)


@integer_rule(RULES, "rsqrt")
def _lower_rsqrt(op: Operation) -> Value:
    (x,) = op.operands
    _check_not_negative(op)
    if x.scalar.bits == 16:
        return _lower_sampled_function(
            op, lambda real: np.where(real <= 0, 32767 * get_scale_32(op.result), 1 / np.sqrt(real))
        )
    rescale_factor = quantize_multiplier(1 / (np.sqrt(get_scale(x)) * get_scale(op.result)))

    def compute_result(quantized: Array) -> Integers:
        multiplier, shift = compute_inverse_sqrt(quantized)
        root = rescale(np.ones_like(quantized), Factor(multiplier, shift + 20))
        return np.where(quantized > 0, rescale(root, Factor(rescale_factor.multiplier, rescale_factor.shift - 20)), 255)

    return _lower_to_byte_table(op, compute_result)


@integer_rule(RULES, "hard_swish")
def _lower_hard_swish(op: Operation) -> Value | None:
    """In 16-bit fixed point: x in the result's scale, times x / 3 clamped to [-1, 1] and mapped to [0, 1]."""
    if op.operands[0].scalar.bits != 8:
        return None
    fine_scale = get_scale_32(op.operands[0]) / 128
    to_result, to_third = (
        quantize_multiplier(fine_scale / get_scale_32(op.result)),
        quantize_multiplier(fine_scale / np.float32(3 / 32768)),
    )
    require(to_result.shift <= 0, f"the result's scale {get_scale(op.result):g} is not above {fine_scale:g}")

    def multiply_16(x: Array, rescale_factor: Factor) -> Integers:
        return multiply_fixed_point(x, min((rescale_factor.multiplier + (1 << 15)) >> 16, 32767), 16)

    shift_right_16 = functools.partial(shift_by_any_count, bits=16)

    def compute_result(quantized: Array, is_vectorized: bool = False) -> Integers:
        fine_input, left = quantized << 7, max(to_third.shift, 0)
        shift_multiplier = 0 if is_vectorized else cast(1 << (max(left - 1, 0) & 31), I32)
        third = multiply_16(np.clip(fine_input * shift_multiplier, *I16.limits), to_third)
        third = shift_right_16(shift_left_saturating(third, min(left, 1), 16), max(-to_third.shift, 0))
        product = ((third + 32768) >> 1) * multiply_16(fine_input, to_result)
        return shift_right_16(np.sign(product) * (np.abs(product) >> 15), -to_result.shift)

    if to_third.shift > 32:
        size = op.operands[0].size
        return merge_loop_tail(
            lambda is_vectorized: _lower_to_byte_table(op, lambda quantized: compute_result(quantized, is_vectorized)),
            size,
            4,
        )
    return _lower_to_byte_table(op, compute_result)


def _lower_to_byte_table(op: Operation, formula: Formula) -> Value:
    (x,), type = op.operands, get_quantized_type(op.result)
    return apply_table(
        x, narrow_to_storage(formula(tables.enumerate_values(x.scalar) - get_quantized_type(x).zero_point), type), type
    )
