"""Elementwise functions and Fourier transforms."""

import math
from pathlib import Path

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, build_value
from tensorkiln.ir.types import BOOL, F32, F64, get_integer_type
from tensorkiln.lowering.tf_to_tfl.exact.signals import TRANSFORMS, get_fft_parameters
from tensorkiln.lowering.tf_to_tfl.legalizer import CONDITIONS, Legalizer, Results

BESSEL_NODES, BESSEL_SERIES_THRESHOLD = 32, 50
NDTRI_TAIL = 0.01

RULES = Legalizer()
RULES.load(
    Path(__file__).with_name("functions.rules"),
    {"apply": hlo.apply_op, "clamp": hlo.clamp, "convert": hlo.convert, **CONDITIONS},
)


@RULES.op("Cast")
def _lower_cast(op: Operation, x: Value) -> Results:
    source, target = x.scalar, op.result.scalar
    if target is BOOL:
        return x.not_equals(0)
    if source.kind == "c" and target.kind != "c":
        x = hlo.apply_op("real", x)
    if op["Truncate"] and source.is_float and target.is_float and target.bits < source.bits:
        dropped_bits = source.float_format.nmant - target.float_format.nmant
        truncated = hlo.bitcast(hlo.bitcast(x, get_integer_type(source.bits)) & -(1 << dropped_bits), source)
        x = hlo.select(x.equals(x), truncated, x)
    return hlo.convert(x, target)


@RULES.op("Digamma")
def _lower_digamma(op: Operation, x: Value) -> Results:
    """TensorFlow returns -inf at 0, where XLA returns NaN."""
    return hlo.select(x.equals(0), -math.inf, hlo.apply_op("chlo.digamma", x))


@RULES.op("Ndtri")
def _lower_ndtri(op: Operation, x: Value) -> Results:
    """`2p - 1` loses precision for small p, so the tail refines its asymptote by Newton's method on log(cdf)."""
    p = hlo.convert(x, F64 if x.element is F64 else F32)
    log_p = hlo.apply_op("log", p)
    tail = -hlo.apply_op("sqrt", -2 * log_p - hlo.apply_op("log", -4 * math.pi * log_p))
    for _ in range(p.scalar.bits // 16):
        log_cdf = hlo.apply_op("log", hlo.apply_op("chlo.erfc", tail * -math.sqrt(0.5)) * 0.5)
        tail -= (log_cdf - log_p) * hlo.apply_op("exponential", log_cdf + tail * tail * 0.5) * math.sqrt(2 * math.pi)
    center = hlo.apply_op("chlo.erf_inv", p * 2 - 1) * math.sqrt(2)
    return hlo.convert(hlo.select((p > 0) & (p < NDTRI_TAIL), tail, center), x.scalar)


@RULES.op("BesselI0e")
def _lower_bessel_i0e(op: Operation, x: Value) -> Results:
    """Computes the mean of exp(|x| (cos t - 1)) over t in [0, pi], or the asymptotic series for large `x`."""
    magnitude = hlo.apply_op("abs", hlo.convert(x, F64 if x.element is F64 else F32))
    angles = (np.arange(BESSEL_NODES) + 0.5) * np.pi / BESSEL_NODES
    samples = hlo.apply_op("exponential", hlo.expand_dims(magnitude, -1) * (np.cos(angles) - 1))
    series = hlo.full_like(magnitude, 1)
    for order in range(12, 0, -1):
        series = 1 + series * ((2 * order - 1) ** 2 / (8 * order)) / magnitude
    asymptotic = series * hlo.apply_op("rsqrt", magnitude) / math.sqrt(2 * math.pi)
    return hlo.convert(
        hlo.select(magnitude < BESSEL_SERIES_THRESHOLD, hlo.reduce(samples, [-1]) / BESSEL_NODES, asymptotic), x.scalar
    )


@RULES.op(TRANSFORMS)
def _lower_fft(op: Operation, x: Value, fft_length: Value | None = None) -> Results:
    """Truncates or zero-pads `x` to the shape that the FFT lengths require."""
    kind, lengths = get_fft_parameters(op, x, fft_length)
    input_shape = (*x.shape[: -len(lengths)], *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = hlo.slice(x, [0] * x.rank, map(min, x.shape, input_shape))
    x = hlo.pad(x, [(0, length - extent) for extent, length in zip(x.shape, input_shape, strict=True)])
    return build_value("stablehlo.fft", x, fft_type=kind, fft_length=lengths)
