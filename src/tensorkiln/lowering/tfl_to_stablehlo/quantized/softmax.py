"""Softmax and log-softmax. The exponentials are looked up by each element's distance from its row's maximum."""

import functools
from typing import NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I16, I32, Array, Scalar, get_integer_type
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of, bounded
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage
from tensorkiln.lowering.tfl_to_stablehlo.quantized import elementary, tables
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    Factor,
    clamp,
    count_leading_zeros,
    quantize_multiplier,
    rescale,
    select,
    shift_right_rounding,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import get_quantized_type, get_scale, integer_rule
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
SUM_BITS = 12  # integer bits in the sum of a row's exponentials


class Exponentials(NamedTuple):
    distances: Value
    to_q5: Factor
    radius: int  # the maximum distance with a nonzero exponential
    terms: Value  # in Q0
    sums: Value


def _compute_distances(x: Value) -> Value:
    quantized = get_storage(bound.filled(x.scalar.limits[0]) if (bound := bound_of(x)) else x)
    return hlo.convert(
        hlo.reduce(quantized, [-1], "maximum", keep_axes=True) - quantized, get_integer_type(x.scalar.bits, False)
    )


def _sum_rows(x: Value, terms: Value) -> Value:
    """Returns the row sums of `terms`, whose rows have the same length as those of `x`."""
    return hlo.reduce(
        bound._replace(padded_value=terms).filled(0) if (bound := bound_of(x)) else terms, [-1], keep_axes=True
    )


def _compute_exponentials(x: Value, beta: float) -> Exponentials:
    to_q5 = quantize_multiplier(min(beta * get_scale(x) * 2**26, 2**30 - 1))
    require(
        to_q5.multiplier > 0 and to_q5.shift >= 0,
        f"beta * input scale is too small: beta is {beta:g} and the scale is {get_scale(x):g}",
    )
    radius, distances, indices = 31 << 26 >> int(to_q5.shift), _compute_distances(x), np.arange(256)
    table = np.where(
        indices <= radius, elementary.compute_exp_of_negative(rescale(-np.minimum(indices, radius), to_q5), 5), 0
    )
    terms = hlo.lookup(distances, table.astype(np.int32))
    sums = _sum_rows(x, ((terms >> SUM_BITS - 1) + 1) >> 1)
    return Exponentials(distances, to_q5, radius, terms, sums)


@integer_rule(RULES, "softmax")
def _lower_softmax(op: Operation) -> Value:
    (x,), storage = op.operands, get_quantized_type(op.result).storage
    quantized = _lower_softmax_16(x, op["beta"]) if x.scalar is I16 else _lower_softmax_8(x, op["beta"], storage)
    return cast_from_storage(
        bounded(quantized, bound.axis, bound.used) if (bound := bound_of(x)) else quantized, op.result.element
    )


def _lower_softmax_8(x: Value, beta: float, storage: Scalar) -> Value:
    *_, terms, sums = _compute_exponentials(x, float(np.float32(beta)))
    multiplier, shift = elementary.compute_reciprocal(sums, SUM_BITS)
    shift += storage.bits - 31
    probabilities = rescale(terms, Factor(select(shift < -31, 0, multiplier), hlo.maximum(shift, -31)))
    low, high = storage.limits
    return hlo.convert(clamp(probabilities + low, low, high), storage)


@integer_rule(RULES, "log_softmax")
def _lower_log_softmax(op: Operation) -> Value | None:
    (x,), storage = op.operands, get_quantized_type(op.result).storage
    if x.scalar is I16:
        return None
    distances, to_q5, radius, _, sums = _compute_exponentials(x, 1)
    differences, log_sums = -hlo.convert(distances, I32), elementary.compute_log(sums, SUM_BITS)
    from_q5 = quantize_multiplier(2.0 ** (31 - to_q5.shift) / to_q5.multiplier)
    floor = hlo.maximum(rescale(log_sums + -(2**31), from_q5), -radius - 1)
    low, high = storage.limits
    quantized = clamp(shift_right_rounding(rescale(differences, to_q5) - log_sums, 22) + high, low, high)
    return cast_from_storage(hlo.convert(select(differences > floor, quantized, low), storage), op.result.element)


@functools.cache
def _build_tables_16() -> tuple[Array, Array]:
    """exp(x) on [-10, 0] and 1 / (1 + x) on [0, 1], in Q0.15."""
    unit = np.float64(1 / 65535)
    return (
        tables.build_interpolated_table(np.exp, np.float64(10 / 65535), 32767, 2 * unit),
        tables.build_interpolated_table(lambda x: 1 / (1 + x), unit, -32768, 2 * unit),
    )


def _lower_softmax_16(x: Value, beta: float) -> Value:
    exp, inverse = _build_tables_16()
    rescale_factor = quantize_multiplier(get_scale(x) * np.float32(beta) / (10 / 65535))
    table = exp[np.clip(rescale(-np.arange(65536), rescale_factor) + 65535, 0, 65535)]
    terms = hlo.convert(hlo.lookup(_compute_distances(x), table), I32)
    sums = _sum_rows(x, terms)
    zeros = count_leading_zeros(sums)
    fraction = clamp(((((sums << zeros - 1) >> 13) + 1) >> 1) - (3 << 15), -32768, 32767)
    products = terms * hlo.convert(hlo.lookup(hlo.convert(fraction, I16), inverse), I32)
    return hlo.convert(clamp(((products >> 30 - zeros) + 1) >> 1, 0, 32767), I16)
