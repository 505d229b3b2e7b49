"""Elementwise arithmetic and comparisons of two quantized values."""

import functools
import itertools
import math
import operator

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I16, I32, Array
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.lowering.tfl_to_stablehlo.quantized.elementary import compute_reciprocal
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    Factor,
    Integers,
    absolute,
    count_leading_zeros,
    get_exact_log2,
    quantize_multiplier,
    rescale,
    rescale_down,
    select,
    shift_by_any_count,
    shift_right_rounding,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.tables import enumerate_values
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import (
    Formula,
    apply_formula,
    get_activation_bounds,
    get_quantized_type,
    get_scale,
    integer_rule,
    match_single_byte_source,
    merge_loop_tail,
    subtract_zero_point,
)
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
SLOPE_ADJUSTMENTS = np.array(sorted(itertools.product(range(-3, 4), repeat=2), key=lambda pair: math.hypot(*pair)))
COMPARISONS = {
    "equal": "EQ",
    "not_equal": "NE",
    "less": "LT",
    "less_equal": "LE",
    "greater": "GT",
    "greater_equal": "GE",
}


def _lower_formula(op: Operation, formula: Formula) -> Value:
    return apply_formula(formula, op.operands, get_quantized_type(op.result), get_activation_bounds(op))


def _compute_common_scale(op: Operation) -> tuple[float, Factor, Factor]:
    """Returns twice the larger operand scale, and the factor that rescales each operand to it."""
    first, second = (get_scale(operand) for operand in op.operands)
    common = 2 * max(first, second)
    return common, quantize_multiplier(first / common), quantize_multiplier(second / common)


def _count_inner_elements(op: Operation) -> int:
    """Returns the trip count of LiteRT's innermost loop: the trailing axes that have the same broadcast pattern."""
    pairs = itertools.zip_longest(*(reversed(operand.shape) for operand in op.operands), fillvalue=1)
    runs = itertools.groupby((pair for pair in pairs if pair != (1, 1)), lambda pair: np.sign(pair[0] - pair[1]))
    return next((math.prod(map(max, run)) for _, run in runs), 1)


@integer_rule(RULES, "add", "sub", operands=2)
def _lower_add(op: Operation) -> Value:
    combine, is_wide = operator.add if op.name == "tfl.add" else operator.sub, op.operands[0].scalar is I16
    exponents = [log for value in (*op.operands, op.result) if (log := get_exact_log2(get_scale(value))) is not None]
    if is_wide and op["pot_scale_int16"] and len(exponents) == 3:
        return _lower_power_of_two_add(op, combine, [exponents[2] - exponent for exponent in exponents[:2]])

    headroom = 15 if is_wide else 20
    common, first, second = _compute_common_scale(op)
    to_result = quantize_multiplier(common / (2**headroom * get_scale(op.result)))

    def compute_sum(x: Integers, y: Integers, is_vectorized: bool = False) -> Integers:
        total = combine(rescale(x << headroom, first), rescale(y << headroom, second))
        # The 8-bit loop also builds the remainder's mask in a vector, which makes it all ones.
        rescale_factor = to_result._replace(shift=1) if is_vectorized and not is_wide else to_result
        return rescale_down(total, rescale_factor, is_vectorized)

    if to_result.shift > 0 and op.operands[0].shape == op.operands[1].shape:  # LiteRT broadcasts in scalar code
        size = op.operands[0].size
        return merge_loop_tail(
            lambda flag: _lower_formula(op, functools.partial(compute_sum, is_vectorized=flag)), size, 4
        )
    if not is_wide and to_result.multiplier and to_result.shift <= 0 and match_single_byte_source(op.operands) is None:
        slopes = [get_scale(operand) / get_scale(op.result) for operand in op.operands]
        if (linear := _build_linear_form(op, compute_sum, slopes[0], combine(0, slopes[1]))) is not None:
            return linear
    return _lower_formula(op, compute_sum)


def _lower_power_of_two_add(op: Operation, combine: Formula, shifts: list[int]) -> Value:
    require(min(shifts) == 0, f"one operand must have the result's scale and none a larger; the shifts are {shifts}")

    def build_sum(is_vectorized: bool) -> Value:
        def align_operand(x: Integers, shift: int) -> Integers:
            return shift_by_any_count(x, shift, is_vectorized, bits=16) if shift else x

        return _lower_formula(op, lambda *quantized: combine(*map(align_operand, quantized, shifts)))

    return build_sum(False) if max(shifts) < 32 else merge_loop_tail(build_sum, _count_inner_elements(op), 8)


def _build_linear_form(op: Operation, formula: Formula, x_slope: float, y_slope: float) -> Value | None:
    """Builds `(a * x + b * y + c) >> s` in i32, if some a and b near the slopes match `formula` on all 8-bit pairs."""
    type, (low, high) = get_quantized_type(op.result), get_activation_bounds(op)
    zero_points = [get_quantized_type(operand).zero_point for operand in op.operands]
    xs, ys = (enumerate_values(op.operands[0].scalar) - zero_point for zero_point in zero_points)
    max_magnitude = abs(x_slope) * np.abs(xs).max() + abs(y_slope) * np.abs(ys).max() + abs(type.zero_point) + 2
    expected = np.clip(formula(xs[:, None], ys) + type.zero_point, low, high)
    if (shift := 31 - int(max_magnitude).bit_length()) < 16 or expected.min() == expected.max():
        return None
    slopes = np.rint(np.array([x_slope, y_slope]) * 2**shift).astype(np.int64)

    # Each pair bounds c from below and from above, except on the side where its result is clamped.
    lower_bounds = (expected << shift) - (slopes[0] * xs)[:, None] - slopes[1] * ys
    floors, floor_pairs = _find_tightest_bounds(lower_bounds, expected > low, xs, ys)
    ceilings, ceiling_pairs = _find_tightest_bounds(1 - lower_bounds - (1 << shift), expected < high, xs, ys)
    for adjustment in SLOPE_ADJUSTMENTS:
        if (c := (floors - floor_pairs @ adjustment).max()) <= -(ceilings + ceiling_pairs @ adjustment).max():
            a, b = slopes + adjustment
            x, y = (hlo.convert(get_storage(operand), I32) for operand in op.operands)
            total = x * a + (y * b + (c - (slopes + adjustment) @ zero_points))
            return cast_from_storage(hlo.convert(hlo.clamp(total >> shift, low, high), type.storage), type)
    return None


def _find_tightest_bounds(bounds: Array, mask: Array, xs: Array, ys: Array) -> tuple[Array, Array]:
    """Returns the `bounds` in `mask` that a slope adjustment could make the maximum, and their (x, y) pairs."""
    max_change = 2 * SLOPE_ADJUSTMENTS.max() * (np.abs(xs).max() + np.abs(ys).max())
    rows, columns = np.nonzero(mask & (bounds >= bounds[mask].max() - max_change))
    return bounds[rows, columns], np.stack([xs[rows], ys[columns]], axis=1)


@integer_rule(RULES, "mul", operands=2)
def _lower_mul(op: Operation) -> Value:
    if op.operands[0].scalar is I16 and op.result.scalar.bits == 8:  # Q0.15 * Q0.15 to Q0.7, ignoring the scales
        return _lower_formula(op, lambda x, y: shift_right_rounding((x * y + (1 << 14)) >> 15, 8))
    rescale_factor = quantize_multiplier(get_scale(op.operands[0]) * get_scale(op.operands[1]) / get_scale(op.result))
    return _lower_formula(op, lambda x, y: rescale(x * y, rescale_factor))


@integer_rule(RULES, "squared_difference", operands=2)
def _lower_squared_difference(op: Operation) -> Value | None:
    if op.operands[0].scalar is I16:
        return None
    common, first, second = _compute_common_scale(op)
    to_result = quantize_multiplier(common * common / (2**14 * get_scale(op.result)))

    def compute_squared_difference(x: Integers, y: Integers) -> Integers:
        difference = rescale(x << 7, first) - rescale(y << 7, second)
        return rescale(difference * difference, to_result)

    return _lower_formula(op, compute_squared_difference)


@integer_rule(RULES, "div", operands=2)
def _lower_div(op: Operation) -> Value:
    dividend, divisor = op.operands
    rescale_factor = quantize_multiplier(get_scale(dividend) / (get_scale(divisor) * get_scale(op.result)))
    hlo.check(
        get_storage(divisor).not_equals(get_quantized_type(divisor).zero_point), f"{op.location}: division by zero"
    )

    def compute_quotient(x: Integers, y: Integers) -> Integers:
        x, inverse = select(y < 0, -x, x), compute_reciprocal(absolute(y), 31)
        headroom = count_leading_zeros(x ^ (x >> 31)) - 1
        quotient = rescale(x, Factor(inverse.multiplier, headroom))
        shift = rescale_factor.shift + inverse.shift - headroom
        return select(shift < -31, 0, rescale_down(quotient, Factor(rescale_factor.multiplier, shift)))

    return _lower_formula(op, compute_quotient)


@integer_rule(RULES, *COMPARISONS, operands=2)
def _lower_comparison(op: Operation) -> Value:
    """8-bit operands become real numbers with 8 fraction bits. int16 ones get a common scale, with 14 more bits."""
    if op.operands[0].scalar is I16:
        headroom, factors = 14, list(_compute_common_scale(op)[1:])
    else:
        headroom, factors = 8, [quantize_multiplier(get_scale(operand)) for operand in op.operands]
    operands = [
        (subtract_zero_point(operand) << headroom, rescale_factor)
        for operand, rescale_factor in zip(op.operands, factors, strict=True)
    ]
    direction = COMPARISONS[op.name.removeprefix("tfl.")]
    has_unit_scale = any(get_scale(operand) == 1 for operand in op.operands)  # LiteRT aborts on a scale of 1
    if all(rescale_factor.shift <= 0 for rescale_factor in factors) or has_unit_scale:
        return hlo.apply_op(direction, *itertools.starmap(rescale, operands))

    def build_comparison(is_vectorized: bool) -> Value:
        return hlo.apply_op(
            direction, *(rescale_down(x, rescale_factor, is_vectorized) for x, rescale_factor in operands)
        )

    return merge_loop_tail(build_comparison, _count_inner_elements(op), 8)
