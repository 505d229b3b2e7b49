"""Elementary functions in LiteRT's ops."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import add, build_op, div, equal, less, less_equal, mul, select, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F64
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
ASYMPTOTIC_THRESHOLD = 2.0**27  # for x >= this, x**2 + 1 rounds to x**2


def _build_power_of_two(count: Value) -> Value:
    """Returns `2**count`, with `count` clamped to the type's bit width."""
    bits = count.scalar.bits
    table = lite.constant(np.uint64(1) << np.arange(bits, dtype=np.uint64), count.scalar)
    return lite.take(table, lite.index(lite.clamp(count, 0, bits - 1)), 0)


RULES.load_typed(Path(__file__).with_name("functions.rules"), power_of_two=_build_power_of_two)


def _register_float_rule(name: str) -> Callable[[Callable[[Value], Value]], None]:
    return lambda formula: RULES.add_rule(
        name, lambda op: formula(op.operands[0]) if op.result.scalar.is_float else None
    )


@_register_float_rule("tf.Log1p")
def _lower_log1p(x: Value) -> Value:
    """The factor `x / ((x + 1) - 1)` compensates for the rounding error of `x + 1`."""
    x_plus_one = add(x, 1)
    corrected = mul(build_op("log", x_plus_one), div(x, sub(x_plus_one, 1)))
    return select(build_op("logical_or", equal(x_plus_one, 1), equal(x, math.inf)), x, corrected)


@_register_float_rule("tf.Asinh")
def _lower_asinh(x: Value) -> Value:
    magnitude, square = build_op("abs", x), build_op("square", x)
    log1p_result = build_op("tf.Log1p", add(magnitude, div(square, add(build_op("sqrt", add(square, 1)), 1))))
    return mul(
        build_op("sign", x),
        select(less(magnitude, ASYMPTOTIC_THRESHOLD), log1p_result, add(build_op("log", magnitude), math.log(2))),
    )


@_register_float_rule("tf.Acosh")
def _lower_acosh(x: Value) -> Value:
    x_minus_one = sub(x, 1)
    log1p_result = build_op(
        "tf.Log1p", add(x_minus_one, mul(build_op("sqrt", x_minus_one), build_op("sqrt", add(x, 1))))
    )
    return select(less(x, ASYMPTOTIC_THRESHOLD), log1p_result, add(build_op("log", x), math.log(2)))


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's method. `coefficients` are in order of increasing degree."""
    *lower_coefficients, second, highest = coefficients
    return functools.reduce(
        lambda sum, term: add(mul(sum, x), term), reversed(lower_coefficients), add(mul(x, highest), second)
    )


@functools.cache
def _fit_tail_coefficients() -> list[float]:
    """Fits log(erfc(x) / t) + x**2 in t = 2 / (2 + x), up to where erfc underflows in f32."""
    t = np.linspace(2 / 13, 1, 200)
    targets = [math.log(math.erfc(x) * (2 + x) / 2) + x * x for x in 2 / t - 2]
    return [float(coefficient) for coefficient in np.polynomial.polynomial.polyfit(2 * t - 1, targets, 9)]


def _build_erfc_tail(magnitude: Value) -> Value:
    """Returns erfc of the non-negative `magnitude`, to f32 accuracy."""
    t = div(2, add(magnitude, 2))
    return mul(
        t,
        build_op(
            "exp", sub(_evaluate_polynomial(sub(mul(t, 2), 1), _fit_tail_coefficients()), build_op("square", magnitude))
        ),
    )


@RULES.on("tf.Erf", "tf.Erfc")
def _lower_erf(op: Operation) -> Results:
    (x,) = op.operands
    if x.element is F64:
        return None
    tail = _build_erfc_tail(build_op("abs", x))
    if op.name == "tf.Erfc":
        return select(less(x, 0), sub(2, tail), tail)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    near_zero = mul(x, _evaluate_polynomial(build_op("square", x), series))
    return select(less_equal(0.5, build_op("abs", x)), mul(build_op("sign", x), sub(1, tail)), near_zero)
