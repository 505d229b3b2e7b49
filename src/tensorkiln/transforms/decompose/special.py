"""The error, gamma and Bessel functions of real tensors. All accept f64; `erf` and `erfc` also accept f32."""

import math
from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Value
from tensorkiln.ir.types import F32
from tensorkiln.transforms.decompose.functions import bitcast_to_unsigned, exp, floor, log, magnitude, sin, sqrt, tan

# The minimax rational function of x * x that approximates erf(x) / x up to 3.85, beyond which f32's erf is 1.
ERF_NUMERATOR = (1.1283791, 0.18608521, 0.051059682, 0.0034415813, 0.00022925102)
ERF_DENOMINATOR = (1.0, 0.49824634, 0.11133644, 0.01413899, 0.0010247624, 2.3464097e-05, -1.1673365e-07)
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)  # B2, B4, ...
ASYMPTOTIC_THRESHOLD = 8  # asymptotic series in Bernoulli numbers are used from this argument on

# Chebyshev series in t, which is in [-1, 1], of:
# (1 + 2 x) exp(x * x) erfc(x), where t = (x - 4) / (x + 4)
ERFC = (
    1.1774832005374487, -7.26079662030190e-03, -0.081265123236185, 0.06009212804122225, -0.02875393558027666,
    0.01059566336347286, -3.13692729455426e-03, 7.4564943725362e-04, -1.3696965030101e-04, 1.718386160030e-05,
    -7.1583646235e-07, -2.4261399442e-07, 5.576570940e-08, -2.10578695e-09, -1.17178894e-09, 1.9098355e-10,
    1.408872e-11, -6.90111e-12, 9.168e-14, 2.1455e-13, -1.472e-14, -6.67e-15, 7.5e-16, 2.2e-16,
)  # fmt: skip
# (x + 1)**1.5 exp(-x) I1(x) / x, where t = (x - 8) / (x + 8)
BESSEL_I1E = (
    0.4728951502290695, -0.08740559641946942, 3.69794885183119e-03, 0.022746620068845164, -0.021852144275425943,
    0.013040768598597572, -5.46418618079699e-03, 1.38241020269183e-03, 5.611636508978e-05, -2.5838753083245e-04,
    1.3629044542036e-04, -3.588684955789e-05, 1.71346813776e-06, 1.71568601691e-06, 6.558144743e-08,
    -4.8814600719e-07, 1.8706084609e-07, -8.59658483e-09, -5.93414820e-09, -5.92367475e-09, 4.55648167e-09,
    -7.2395859e-10, -9.340837e-11, -1.3846085e-10, 1.2368391e-10, -2.065571e-11, -1.45530e-12, -5.59664e-12,
    3.79489e-12, -3.5221e-13, 2.917e-14, -2.7537e-13, 1.0715e-13, 3.48e-15, 9.69e-15, -1.254e-14, 1.54e-15, 2.3e-16,
    9.6e-16, -3.7e-16, -5.5e-17, -4.6e-17, 5.1e-17,
)  # fmt: skip
# x lgamma(x) / ((x - 1) (x - 2)), where x = 2 * 4**t
LGAMMA = (
    0.924801261514469, 0.6198712742466639, 0.0785610076358593, 1.28038114961259e-03, -6.6258627631106e-04,
    -1.994163377952e-05, 8.87895138012e-06, 9.390647523e-08, -1.1825853742e-07, 7.98320034e-09, 2.8617766e-10,
    -3.3899590e-10, 8.540486e-11, 3.43156e-12, -5.12390e-12, 4.7844e-13, 1.9730e-13, -4.501e-14, -4.87e-15, 2.66e-15,
    -1.5e-17, -1.3e-16,
)  # fmt: skip
# erfinv(x) / (x s), where s = sqrt(4 - log(1 - x * x)) and t = 1.6 log(s / 2) - 1
ERF_INV = (
    0.7387988010275707, 0.2523952054377873, -0.05459146093923403, -2.32263209044668e-03, 6.97792559065254e-03,
    -2.62813354714577e-03, -4.07908618545e-06, 4.8833475305382e-04, -2.0734676479401e-04, -1.592522296603e-05,
    5.046758153633e-05, -1.584602896822e-05, -5.07883476129e-06, 5.21033139477e-06, -7.0083745962e-07,
    -8.6600471623e-07, 4.2659809694e-07, 4.145993148e-08, -9.878960315e-08, 2.260264859e-08, 1.216761353e-08,
    -8.16690066e-09, 2.9568289e-10, 1.45108616e-09, -5.4233164e-10, -9.237937e-11, 1.3840553e-10, -3.098573e-11,
    -1.695634e-11, 1.243327e-11, -8.7844e-13, -2.27845e-12, 9.6475e-13, 1.4248e-13, -2.4549e-13, 5.324e-14, 3.182e-14,
    -2.139e-14, 8.1e-16, 4.02e-15, -1.53e-15, -2.9e-16, 4.1e-16, -8.3e-17, -5.5e-17, 3.6e-17,
)  # fmt: skip


def _evaluate_polynomial(x: Value, ascending: Sequence[float]) -> Value:
    total = hlo.full_like(x, ascending[-1])
    for coefficient in reversed(ascending[:-1]):
        total = total * x + coefficient
    return total


def _evaluate_chebyshev(t: Value, series: Sequence[float]) -> Value:
    """Evaluates `series` by Clenshaw's recurrence, truncated to the precision of the type of `t`."""
    terms = series[: 1 + max(n for n, term in enumerate(series) if abs(term) > t.scalar.float_format.eps / 8)]
    twice, current, previous = t + t, hlo.full_like(t, terms[-1]), hlo.full_like(t, 0)
    for coefficient in terms[-2:0:-1]:
        current, previous = twice * current + (coefficient - previous), current
    return t * current + (terms[0] - previous)


def _compute_erf_residual(x: Value) -> Value:
    """erf(x) / x - 1, by its power series, for |x| < 1."""
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(1, 18)]
    return _evaluate_polynomial(x * x, [0.12837916709551257, *taylor])  # 2 / sqrt(pi) - 1


def erf(x: Value) -> Value:
    if x.scalar is F32:
        x = hlo.clamp(x, -4, 4)
        square = x * x
        return hlo.clamp(
            x * _evaluate_polynomial(square, ERF_NUMERATOR) / _evaluate_polynomial(square, ERF_DENOMINATOR), -1, 1
        )
    outer = 1 - _compute_nonnegative_erfc(magnitude(x))
    return hlo.select(magnitude(x) < 1, x + x * _compute_erf_residual(x), hlo.select(x < 0, -outer, outer))


def _compute_nonnegative_erfc(abs_x: Value) -> Value:
    """The exponential amplifies the rounding error of x * x, so that error is computed and compensated."""
    x = hlo.minimum(abs_x, 30)
    dropped_bits = x.scalar.float_format.nmant // 2 + 1
    high, square = hlo.bitcast(bitcast_to_unsigned(x) >> dropped_bits << dropped_bits, x.scalar), x * x
    rounding_error = (high * high - square) + (x - high) * (x + high)
    scaled = _evaluate_chebyshev((x - 4) / (x + 4), ERFC) / (x + x + 1)
    return exp(-square) * (scaled - scaled * rounding_error)


def erfc(x: Value) -> Value:
    tail = _compute_nonnegative_erfc(magnitude(x))
    return hlo.select(x < 0, 2 - tail, hlo.select(x.equals(0), 1, tail))


def erf_inv(x: Value) -> Value:
    """In the domain of erf's power series, one Newton step removes the last few ULP of error."""
    squared = 4 - log((1 - x) * (1 + x))
    y = x * sqrt(squared) * _evaluate_chebyshev(0.8 * log(squared * 0.25) - 1, ERF_INV)
    step = (y - x + y * _compute_erf_residual(y)) * (math.sqrt(math.pi) / 2) * exp(y * y)
    return hlo.select(magnitude(x).equals(1), x * math.inf, hlo.select(magnitude(y) < 1, y - step, y))


def bessel_i1e(x: Value) -> Value:
    abs_x = hlo.minimum(magnitude(x), x.scalar.float_format.max)
    result = x / (abs_x + 1) / sqrt(abs_x + 1) * _evaluate_chebyshev((abs_x - 8) / (abs_x + 8), BESSEL_I1E)
    return hlo.select(magnitude(x).equals(math.inf), 1 / x, result)


def _reduce_angle(x: Value) -> Value:
    """Returns pi * x minus the nearest multiple of pi. The range reduction is exact."""
    return math.pi * (x - hlo.apply_op("round_nearest_even", x))


def lgamma(x: Value) -> Value:
    """Uses Euler's reflection formula for x < 0.5, and Stirling's series for large arguments."""
    y = hlo.select(x < 0.5, 1 - x, x)
    logarithm = log(y)
    chebyshev = (y - 1) * (y - 2) / y * _evaluate_chebyshev(logarithm * (1 / math.log(4)) - 0.5, LGAMMA)
    stirling = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(BERNOULLI, 1)]
    asymptotic = (y - 0.5) * (logarithm - 1) + (
        _evaluate_polynomial(1 / (y * y), stirling) / y + (math.log(2 * math.pi) - 1) / 2
    )
    direct = hlo.select(y < ASYMPTOTIC_THRESHOLD, chebyshev + 0, asymptotic)
    reflected = math.log(math.pi) - log(magnitude(sin(_reduce_angle(x)))) - direct
    return hlo.select(magnitude(x).equals(math.inf), math.inf, hlo.select(x < 0.5, reflected, direct))


def digamma(x: Value) -> Value:
    y = hlo.select(x < 0.5, 1 - x, x)
    shifted = y + ASYMPTOTIC_THRESHOLD
    series = _evaluate_polynomial(
        1 / (shifted * shifted), [0, *(number / (2 * n) for n, number in enumerate(BERNOULLI, 1))]
    )
    direct = log(shifted) - sum(
        (1 / (y + step) for step in reversed(range(ASYMPTOTIC_THRESHOLD))), series + 0.5 / shifted
    )
    result = hlo.select(x < 0.5, direct - math.pi / tan(_reduce_angle(x)), direct)
    return hlo.select((x <= 0) & floor(x).equals(x), math.nan, result)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz zeta, by the Euler-Maclaurin formula. For a negative `q`, terms are summed until it is positive."""
    is_pole = (q <= 0) & floor(q).equals(q)

    def add_term(start: Value, total: Value) -> list[Value]:
        is_small = start < 2 * ASYMPTOTIC_THRESHOLD
        return [
            hlo.select(is_small, start + 1, start),
            total + hlo.select(is_small, hlo.apply_op("power", start, -s), 0),
        ]

    start = hlo.select(is_pole | (q < -1e6), math.nan, q)
    shifted, total = hlo.while_loop(
        [start, hlo.full_like(q, 0)],
        lambda y, _: hlo.reduce(y < 2 * ASYMPTOTIC_THRESHOLD, range(y.rank), "or"),
        add_term,
    )
    factor, series = s / shifted, shifted / (s - 1) + 0.5
    for n, number in enumerate(BERNOULLI, 1):
        series += number / math.factorial(2 * n) * factor
        factor *= (s + (2 * n - 1)) * (s + 2 * n) / (shifted * shifted)
    result = total + hlo.apply_op("power", shifted, -s) * series
    result = hlo.select(is_pole, hlo.select((s % 2).equals(0), hlo.full_like(s, math.inf), math.nan), result)
    return hlo.select(s.equals(1), math.inf, hlo.select(s < 1, math.nan, result))


def polygamma(n: Value, x: Value) -> Value:
    higher = (n % 2 * 2 - 1) * exp(lgamma(n + 1)) * zeta(n + 1, x)
    return hlo.select((n < 0) | floor(n).not_equals(n), math.nan, hlo.select(n.equals(0), digamma(x), higher))
