"""Audio signal processing: real FFTs, spectrograms and MFCCs."""

import math
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_int, get_constant_ints, get_shape, require_static
from tensorkiln.dialects.tfl.lite import add, build_op, maximum, mul, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import F32, F64, Array, Tensor
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
TRANSFORMS = " ".join(kind + axes for kind in ("FFT", "IFFT", "RFFT", "IRFFT") for axes in ("", "2D", "3D"))
MIN_ENERGY = 1e-12


def get_fft_parameters(op: Operation, x: Value, fft_length: Value | None) -> tuple[str, tuple[int, ...]]:
    """Returns the FFT type of `op`, and its length along each of the last axes."""
    kind, count = (op.name[3:-2], int(op.name[-2])) if op.name.endswith("D") else (op.name[3:], 1)
    lengths = get_constant_ints(fft_length) if fft_length else require_static(get_shape(x)[-count:])
    require(len(lengths) == count <= x.rank, f"expected {count} lengths and axes, got {lengths} and rank {x.rank}")
    return kind, lengths


def is_builtin(kind: str, x: Value, lengths: tuple[int, ...]) -> bool:
    """Whether LiteRT's only FFT op, RFFT2D, can compute this transform."""
    return kind == "RFFT" and x.element is F32 and len(lengths) < 3 and all(n > 1 == n.bit_count() for n in lengths)


def _build_rfft(x: Value, length: int) -> Value:
    """Returns the real FFT of each row of `x`, truncated or padded to `length`."""
    return lite.squeeze(build_op("rfft2d", lite.expand_dims(x, -2), lite.vector([1, length])), -2)


@RULES.op("RFFT RFFT2D")
def _lower_rfft(op: Operation, x: Value, fft_length: Value) -> Results:
    kind, lengths = get_fft_parameters(op, x, fft_length)
    if not is_builtin(kind, x, lengths):
        return None
    return _build_rfft(x, *lengths) if len(lengths) == 1 else build_op("rfft2d", x, fft_length)


@RULES.op("AudioSpectrogram")
def _lower_spectrogram(op: Operation, samples: Value) -> Results:
    size, stride = op["window_size"], op["stride"]
    require(size > 1 and stride > 0, f"expected window_size > 1 and stride > 0, got {size} and {stride}")
    check_tensor(Tensor((size,), F64))
    count = maximum(add(build_op("floor_div", sub(lite.index(lite.get_extent(samples, 0)), size), stride), 1), 0)
    positions = add(lite.expand_dims(mul(lite.iota(count), stride), 1), np.arange(size))
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)
    frames = mul(lite.take(lite.transpose(samples, (1, 0)), positions, 1), hann)
    magnitude = build_op("complex_abs", _build_rfft(frames, 1 << (size - 1).bit_length()))
    return build_op("square", magnitude) if op["magnitude_squared"] else magnitude


def _convert_to_mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def _compute_filterbank(bins: int, rate: int, low: float, high: float, channels: int) -> Array:
    """Returns the (bins, channels) weights of triangular filters that are evenly spaced on the mel scale."""
    require(
        bins > 1 and rate > 0 and 0 <= low < high < math.inf,
        f"invalid filterbank: {bins} bins, sample_rate {rate}, limits {low} and {high} Hz",
    )
    check_tensor(Tensor((bins, channels), F64))
    spacing, steps = rate / 2 / (bins - 1), np.arange(bins)[:, None]
    mel_position = (
        (_convert_to_mel(steps * spacing) - _convert_to_mel(low))
        / (_convert_to_mel(high) - _convert_to_mel(low))
        * (channels + 1)
    )
    is_used = (steps >= int(1.5 + low / spacing)) & (steps <= int(high / spacing))
    weights: Array = np.maximum(1 - np.abs(mel_position - np.arange(1, channels + 1)), 0) * is_used
    return weights


@RULES.op("Mfcc")
def _lower_mfcc(op: Operation, power: Value, rate: Value) -> Results:
    (bins,), channels, count = (
        require_static(get_shape(power)[-1:]),
        op["filterbank_channel_count"],
        op["dct_coefficient_count"],
    )
    require(0 < count <= channels, f"dct_coefficient_count must be from 1 to {channels}, got {count}")
    check_tensor(Tensor((channels, count), F64))
    filterbank = _compute_filterbank(
        bins, get_constant_int(rate), op["lower_frequency_limit"], op["upper_frequency_limit"], channels
    )
    # Bins outside the frequency limits are not read, so a NaN there does not propagate.
    used_bins = np.flatnonzero(filterbank.any(1)).tolist() or [0]
    start, stop = used_bins[0], used_bins[-1] + 1
    magnitudes = build_op("sqrt", lite.slice_axis(power, 2, start, stop - start))
    energies = build_op("log", maximum(lite.matmul(magnitudes, lite.constant(filterbank[start:stop], F32)), MIN_ENERGY))
    cosines = np.cos(np.pi / channels * np.outer(np.arange(channels) + 0.5, np.arange(count)))
    return lite.matmul(energies, lite.constant(cosines * math.sqrt(2 / channels), F32))
