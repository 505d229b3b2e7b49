"""Chooses an activation's scale and zero point from its observed values."""

import math

import numpy as np

from tensorkiln.ir.types import I8, Array, Quantized, Scalar, make_quantized_type

BINS = 4096
MAX_SAMPLED_ELEMENTS = 1 << 15  # elements sampled per array; its extremes are always included
RANGE_FRACTIONS = np.linspace(0.2, 1.6, 71)  # candidate range limits, as fractions of an observed extreme
CLIPPING_WEIGHT = 8.0  # clipping errors are biased and affect the largest features, so they outweigh noise
OUTLIER_FACTOR, MAX_OUTLIERS = 0.02, 4.0  # elements per array that exceed the range: per sqrt(size), and the maximum
WIDE_HEADROOM = 1.25  # 16-bit types have enough resolution to cover values beyond the calibration data
MIN_SPAN = 1e-6


class Histogram:
    """The distribution of a stream of arrays, in bins over a symmetric range that doubles as needed."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.extremes: list[tuple[float, float]] = []  # of each sample, as magnitudes
        self.is_finite = True  # False after a NaN or an infinity, such as an attention mask's
        self.limit = 2.0**-24
        self.counts = np.zeros(BINS)

    def add(self, array: Array, is_sample: bool = True) -> None:
        values = array.reshape(-1)
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not math.isfinite(high - low):
            self.is_finite = False
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        if is_sample:
            self.extremes.append((-low, high))
        while self.limit <= max(-low, high):
            self.limit *= 2
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), BINS // 4)
        stride = -(-values.size // MAX_SAMPLED_ELEMENTS) or 1
        while math.gcd(stride, values.size) > 1:  # so that every channel is sampled
            stride += 1
        sampled = np.append(values[::stride], np.array([low, high], values.dtype))
        bins = np.minimum((sampled * (BINS / 2 / self.limit) + BINS / 2).astype(np.intp), BINS - 1)
        self.counts += stride * np.bincount(bins[sampled != 0], minlength=BINS)  # zero is always exact

    @property
    def centres(self) -> Array:
        return ((np.arange(BINS) + 0.5 - BINS / 2) * (2 * self.limit / BINS)).clip(self.low, self.high)

    def find_best_range(self, levels: int) -> tuple[float, float]:
        """Returns the range that minimizes rounding plus clipping error, on observed and extrapolated data."""
        used = self.counts > 0
        centres, counts = self.centres[used], self.counts[used]
        lows, highs = self.low * RANGE_FRACTIONS[:, None], self.high * RANGE_FRACTIONS[:, None]
        below, above = np.maximum(lows - centres, 0) ** 2 @ counts, np.maximum(centres - highs, 0) ** 2 @ counts
        rounding = ((highs.T - lows) / levels) ** 2 / 12 * counts.sum()
        negative_peaks, positive_peaks = np.transpose(self.extremes or [(0, 0)])
        outlier_count = min(OUTLIER_FACTOR * math.sqrt(counts.sum() / len(positive_peaks)), MAX_OUTLIERS)
        below += outlier_count * _estimate_tail_clipping(negative_peaks, -lows[:, 0])
        above += outlier_count * _estimate_tail_clipping(positive_peaks, highs[:, 0])
        errors = rounding + CLIPPING_WEIGHT * (below[:, None] + above)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[low, 0]), float(highs[high, 0])

    def find_best_type(self, storage: Scalar) -> Quantized:
        if storage is I8:
            return create_covering_type(*self.find_best_range(255), storage)
        return create_covering_type(self.low * WIDE_HEADROOM, self.high * WIDE_HEADROOM, storage)

    @property
    def power(self) -> float:
        """The mean square of the values other than zero."""
        return self._compute_mean(self.centres**2)

    def estimate_noise(self, element: Quantized) -> float:
        """Returns the mean square error of quantizing the nonzero values to `element`."""
        return (
            self._compute_mean((self.centres - self.centres.clip(*get_real_range(element))) ** 2)
            + element.scale**2 / 12
        )

    def _compute_mean(self, by_bin: Array) -> float:
        return float(by_bin @ self.counts / max(self.counts.sum(), 1))


def _estimate_tail_clipping(extremes: Array, range_limits: Array) -> Array:
    """Returns the expected square clipping error of unseen arrays at `range_limits`, assuming an exponential tail."""
    ordered = np.sort(extremes)
    count = min(math.isqrt(len(ordered)) + 1, len(ordered) - 1)
    threshold = ordered[-count - 1]
    if (excess := (ordered[-count:] - threshold).sum() / max(count, 1)) <= 0:
        return np.zeros_like(range_limits)
    errors: Array = 2 * count * excess**2 * np.exp(-np.maximum(range_limits - threshold, 0) / excess)
    return errors


def create_covering_type(low: float, high: float, storage: Scalar) -> Quantized:
    """Returns the finest type that covers [low, high] with an exact zero. LiteRT requires symmetric 16-bit types."""
    storage_min, storage_max = storage.limits
    low, high = min(low, 0.0), max(high, 0.0) if low or high else 1.0  # any scale represents an all-zero range
    if storage.bits > 8:
        return make_quantized_type(storage, np.float32(max(-low, high, MIN_SPAN) / storage_max))
    scale = np.float32(max(high - low, MIN_SPAN) / (storage_max - storage_min))
    return make_quantized_type(storage, scale, min(round(storage_min - low / float(scale)), storage_max))


def get_real_range(element: Quantized) -> tuple[float, float]:
    storage_min, storage_max = element.bounds or element.storage.limits
    return (storage_min - element.zero_point) * element.scale, (storage_max - element.zero_point) * element.scale


def quantize_array(array: Array, element: Quantized) -> Array:
    """Rounds `array` to the per-tensor quantized type `element`."""
    with np.errstate(over="ignore"):
        steps = np.rint(array / np.float32(element.scale)) + element.zero_point
    nearest: Array = np.nan_to_num(steps).clip(*element.storage.limits).astype(element.storage.dtype)
    return nearest


def dequantize_array(array: Array, element: Quantized) -> Array:
    return (array.astype(np.float32) - element.zero_point) * np.float32(element.scale)
