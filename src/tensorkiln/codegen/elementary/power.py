"""Powers, cube roots and remainders."""

import math
from fractions import Fraction

from tensorkiln.codegen.elementary import exponential, floats
from tensorkiln.codegen.elementary.exponential import emit_exp, emit_log
from tensorkiln.codegen.elementary.floats import (
    Pair,
    add_exactly,
    bitcast_to_unsigned,
    emit_abs,
    is_any_lane_set,
    multiply_exactly,
)
from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import F32, F64

UNROLLED_EXPONENTS = (1, 2, 3, 4)  # exponents for which repeated multiplication is as accurate


def emit_power(target: Target, x: Value, y: Value, constant_exponent: float | None) -> Value:
    if constant_exponent in UNROLLED_EXPONENTS:
        return math.prod([x] * (int(constant_exponent) - 1), start=x)
    if x.scalar.is_integer:
        return _emit_integer_power(x, y)
    base = emit_abs(x)
    if x.scalar is F32:
        result = k.convert(emit_exp(k.convert(y, F64) * emit_log(k.convert(base, F64))), F32)
    else:
        result = _emit_precise_power(target, base, y)
    is_integer = k.apply_op("floor", y).equals(y)
    is_odd = is_integer & k.apply_op("floor", y * 0.5).not_equals(y * 0.5)
    result = k.select(base.equals(1) & y.equals(y), 1, result)
    result = k.select(is_odd, floats.multiply_by_sign(result, x), result)
    result = k.select((x < 0) & (x > -math.inf) & ~is_integer, math.nan, result)
    return k.select(y.equals(0) | x.equals(1), 1, result)


def _emit_precise_power(target: Target, base: Value, y: Value) -> Value:
    high, low = _emit_precise_log(target, base)
    product, error = multiply_exactly(target, y, exponential.select_log_special_cases(base, high))
    is_in_range = (emit_abs(product) < 1e3) & (emit_abs(y) < 1e30)
    return emit_exp(product, k.select(is_in_range, k.fma(y, low, error), 0))


def _compute_atanh_term(power: int) -> float:
    return 1 / (2 * power + 5)


def _emit_precise_log(target: Target, x: Value) -> Pair:
    """Returns log(x) to about 64 bits: n ln 2 + 2 atanh(s), with s and its cube carried as pairs."""
    n, f = exponential.split_exponent(x)
    divisor, divisor_low = add_exactly(k.constant(2, f.type), f)
    s = f / divisor
    product, product_low = multiply_exactly(target, s, divisor)
    s_low = (f - product - product_low - s * divisor_low) / divisor
    square, square_low = multiply_exactly(target, s, s)
    cube, cube_low = multiply_exactly(target, square, s)
    third, third_low = floats.split_constant(Fraction(1, 3), (53, 53))
    second, second_low = multiply_exactly(target, cube, k.constant(third, f.type))
    tail = floats.evaluate_polynomial(
        square, floats.fit_polynomial(F64, _compute_atanh_term, 0, exponential.MAX_SQUARED_RATIO, 0.1)
    )
    low_order_terms = second_low + cube * third_low + (cube_low + square_low * s) * third + s_low / (1 - square)
    atanh, atanh_low = add_exactly(s, second)
    ln2, ln2_low = exponential.split_ln2(F64)
    total, total_low = add_exactly(n * ln2, atanh + atanh)
    return add_exactly(
        total, 2 * k.fma(cube * square, tail, atanh_low + low_order_terms) + k.fma(n, ln2_low, total_low)
    )


def _emit_integer_power(x: Value, y: Value) -> Value:
    """Exponentiation by squaring. With a negative exponent, only the bases 1 and -1 do not truncate to 0."""
    carry = [k.constant(1, x.type), x, bitcast_to_unsigned(k.select(y < 0, y & 1, y))]
    with k.emit_do_while(carry) as continue_if:
        product, factor, exponent = carry
        carry[:] = k.select((exponent & 1).not_equals(0), product * factor, product), factor * factor, exponent >> 1
        continue_if(is_any_lane_set(carry[2].not_equals(0)))
    return k.select((y < 0) & x.not_equals(1) & x.not_equals(-1), 0, carry[0])


def emit_cbrt(x: Value) -> Value:
    """One Newton iteration corrects the rounding error of the logarithm."""
    abs_x = emit_abs(x)
    estimate = emit_exp(emit_log(abs_x) * (1 / 3))
    root = k.fma(abs_x / (estimate * estimate) - estimate, 1 / 3, estimate)
    return k.select((abs_x > 0) & (abs_x < math.inf), floats.multiply_by_sign(root, x), x)


def emit_remainder(x: Value, y: Value) -> Value:
    """Long division in base 2, in which every subtraction is exact."""
    is_defined = (emit_abs(x) < math.inf) & (emit_abs(y) > 0)
    dividend, divisor = k.select(is_defined, emit_abs(x), 0), k.select(is_defined, emit_abs(y), 1)
    multiple = [divisor]
    with k.emit_do_while(multiple) as continue_if:
        doubled = multiple[0] + multiple[0]
        multiple[0] = k.select(doubled <= dividend, doubled, multiple[0])
        continue_if(is_any_lane_set(doubled <= dividend))
    carry = [dividend, multiple[0]]
    with k.emit_do_while(carry) as continue_if:
        remainder, step = carry
        carry[:] = k.select(remainder >= step, remainder - step, remainder), k.maximum(divisor, step * 0.5)
        continue_if(is_any_lane_set(carry[0] >= divisor))
    return k.select(is_defined, floats.multiply_by_sign(carry[0], x), math.nan)
