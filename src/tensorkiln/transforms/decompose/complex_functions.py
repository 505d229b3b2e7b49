"""Functions from complex values to complex values. They may emit complex ops, which are decomposed in turn."""

import math
from collections.abc import Callable

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Value
from tensorkiln.transforms.decompose import functions as real
from tensorkiln.transforms.decompose.functions import hypot, magnitude, multiply_by_sign


def get_parts(z: Value) -> tuple[Value, Value]:
    if defining_op := z.get_defining_op("stablehlo.complex"):
        return defining_op.operands[0], defining_op.operands[1]
    return hlo.apply_op("real", z), hlo.apply_op("imag", z)


def create_complex(x: hlo.Operand, y: hlo.Operand) -> Value:
    return hlo.apply_op("complex", x, y)


def multiply_by_i(z: Value) -> Value:
    x, y = get_parts(z)
    return create_complex(-y, x)


def divide_by_i(z: Value) -> Value:
    x, y = get_parts(z)
    return create_complex(y, -x)


def multiply(z: Value, w: Value) -> Value:
    """Both parts are differences, which are never fused with a product, so that z * w is w * z."""
    (a, b), (c, d) = get_parts(z), get_parts(w)
    return create_complex(a * c - b * d, a * d - -b * c)


def divide(z: Value, w: Value) -> Value:
    """Smith's method, which avoids the overflow of squaring the parts of `w`."""
    (a, b), (c, d) = get_parts(z), get_parts(w)
    is_imaginary_larger = magnitude(c) < magnitude(d)
    a, b, c, d = (
        hlo.select(is_imaginary_larger, rotated, original) for rotated, original in ((b, a), (-a, b), (d, c), (-c, d))
    )
    ratio = d / c
    divisor = c + d * ratio
    return hlo.select(
        w.equals(0), create_complex(a / c, b / c), create_complex((a + b * ratio) / divisor, (b - a * ratio) / divisor)
    )


def sign(z: Value) -> Value:
    x, y = get_parts(z)
    modulus = hypot(x, y)
    return hlo.select(modulus.equals(0), z, create_complex(x / modulus, y / modulus))


def sqrt(z: Value) -> Value:
    x, y = get_parts(z)
    larger = real.sqrt(0.5 * magnitude(x) + 0.5 * hypot(x, y))
    smaller = hlo.select(larger.equals(0), 0, magnitude(y) / (larger + larger))
    root = create_complex(hlo.select(x < 0, smaller, larger), multiply_by_sign(hlo.select(x < 0, larger, smaller), y))
    return hlo.select(magnitude(y).equals(math.inf), create_complex(math.inf, y), root)


def _multiply_keeping_zero(modulus: Value, factor: Value) -> Value:
    """Returns `modulus * factor`, but zero for a zero `factor` even if `modulus` has overflowed."""
    return hlo.select(factor.equals(0), multiply_by_sign(factor, modulus), modulus * factor)


def exp(z: Value) -> Value:
    x, y = get_parts(z)
    modulus = real.exp(x)
    return create_complex(modulus * real.cos(y), _multiply_keeping_zero(modulus, real.sin(y)))


def expm1(z: Value) -> Value:
    x, y = get_parts(z)
    half = real.sin(0.5 * y)
    return create_complex(real.expm1(x) * real.cos(y) - 2 * half * half, get_parts(exp(z))[1])


def log(z: Value) -> Value:
    x, y = get_parts(z)
    larger, smaller = hlo.maximum(magnitude(x), magnitude(y)), hlo.minimum(magnitude(x), magnitude(y))
    near_one = 0.5 * real.log1p((larger - 1) * (larger + 1) + smaller * smaller)
    return create_complex(hlo.select((larger > 0.5) & (larger < 2), near_one, real.log(hypot(x, y))), real.atan2(y, x))


def log1p(z: Value) -> Value:
    x, y = get_parts(z)
    log_modulus, angle = get_parts(log(create_complex(x + 1, y)))
    is_small = hlo.maximum(magnitude(x), magnitude(y)) < 0.5
    return create_complex(hlo.select(is_small, 0.5 * real.log1p(x * (2 + x) + y * y), log_modulus), angle)


def power(z: Value, w: Value) -> Value:
    return hlo.select(w.equals(0), 1, hlo.select(z.equals(0) & (get_parts(w)[0] > 0), 0, exp(w * log(z))))


def sinh(z: Value) -> Value:
    x, y = get_parts(z)
    return create_complex(real.sinh(x) * real.cos(y), _multiply_keeping_zero(real.cosh(x), real.sin(y)))


def cosh(z: Value) -> Value:
    x, y = get_parts(z)
    return create_complex(real.cosh(x) * real.cos(y), _multiply_keeping_zero(real.sinh(x), real.sin(y)))


def tanh(z: Value) -> Value:
    """Kahan's formula."""
    x, y = get_parts(z)
    tan_y, sinh_x = real.tan(y), real.sinh(hlo.clamp(x, -300, 300))
    secant_squared = 1 + tan_y * tan_y
    divisor = 1 + secant_squared * sinh_x * sinh_x
    return create_complex(secant_squared * real.sqrt(1 + sinh_x * sinh_x) * sinh_x / divisor, tan_y / divisor)


def atanh(z: Value) -> Value:
    x, y = get_parts(z)
    abs_x = magnitude(x)
    distance = hypot(1 - abs_x, y)
    real_part = 0.25 * real.log1p(4 * (abs_x / distance) / distance)
    return create_complex(multiply_by_sign(real_part, x), 0.5 * real.atan2(y + y, (1 - x) * (1 + x) - y * y))


def _compute_asin_terms(z: Value) -> tuple[Value, Value]:
    """Returns (d, h) such that asin(z) has the real part atan2(real(z), d) and an imaginary part of magnitude h.

    This is the method of Hull, Fairgrieve and Tang, from the distances of z to 1 and -1, without cancellation.
    """
    x, y = map(magnitude, get_parts(z))
    far, near = hypot(x + 1, y), hypot(x - 1, y)
    mean, square, is_inside = 0.5 * (far + near), y * y, x < 1
    outer, inner = far + (x + 1), near + magnitude(x - 1)
    half = 0.5 * (mean + x)
    denominator = hlo.select(
        x <= 1, real.sqrt(half * (square / outer + inner)), y * real.sqrt(half / outer + half / inner)
    )
    mean_minus_one = 0.5 * square / outer + 0.5 * hlo.select(is_inside, square / inner, inner)
    mean_minus_one = hlo.select(is_inside & (mean > 1.5), mean - 1, mean_minus_one)
    imaginary_magnitude = real.log1p(mean_minus_one + real.sqrt(mean_minus_one * (mean + 1)))
    imaginary_magnitude = hlo.select(is_inside & (y < 1e-100), y / real.sqrt((1 - x) * (1 + x)), imaginary_magnitude)
    is_huge = hlo.maximum(x, y) > 1e100
    return hlo.select(is_huge, y, denominator), hlo.select(
        is_huge, real.log(hypot(0.5 * x, 0.5 * y)) + math.log(4), imaginary_magnitude
    )


def asin(z: Value) -> Value:
    (x, y), (denominator, imaginary_magnitude) = get_parts(z), _compute_asin_terms(z)
    return create_complex(real.atan2(x, denominator), multiply_by_sign(imaginary_magnitude, y))


def acos(z: Value) -> Value:
    (x, y), (denominator, imaginary_magnitude) = get_parts(z), _compute_asin_terms(z)
    return create_complex(real.atan2(denominator, x), multiply_by_sign(-imaginary_magnitude, y))


def acosh(z: Value) -> Value:
    (x, y), (denominator, imaginary_magnitude) = get_parts(z), _compute_asin_terms(z)
    return create_complex(imaginary_magnitude, multiply_by_sign(real.atan2(denominator, x), y))


# By op name. Circular functions are hyperbolic functions of i * z.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "multiply": multiply, "divide": divide, "power": power, "sign": sign, "sqrt": sqrt, "tanh": tanh,
    "exponential": exp, "exponential_minus_one": expm1, "log": log, "log_plus_one": log1p,
    "chlo.sinh": sinh, "chlo.cosh": cosh, "chlo.atanh": atanh, "chlo.asin": asin, "chlo.acos": acos,
    "chlo.acosh": acosh,
    "chlo.conj": lambda z: create_complex(get_parts(z)[0], -get_parts(z)[1]),
    "abs": lambda z: hypot(*get_parts(z)),
    "rsqrt": lambda z: 1 / sqrt(z),
    "exp2": lambda z: exp(z * math.log(2)), "log2": lambda z: log(z) * (1 / math.log(2)),
    "cbrt": lambda z: power(z, hlo.full_like(z, 1 / 3)),
    "logistic": lambda z: 1 / (1 + exp(-z)),
    "atan2": lambda y, x: divide_by_i(log((x + multiply_by_i(y)) / sqrt(x * x + y * y))),
    "cosine": lambda z: cosh(multiply_by_i(z)),
    "sine": lambda z: divide_by_i(sinh(multiply_by_i(z))),
    "tan": lambda z: divide_by_i(tanh(multiply_by_i(z))),
    "chlo.atan": lambda z: divide_by_i(atanh(multiply_by_i(z))),
    "chlo.asinh": lambda z: divide_by_i(asin(multiply_by_i(z))),
}  # fmt: skip
