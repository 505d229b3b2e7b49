"""Rounds a layer's weights to minimize its output error.

Weights are (groups, outputs, inputs): each group's outputs read that group's inputs. Inputs are correlated, so the
error of rounding one weight can be compensated by those not yet rounded (GPTQ, in its LDL form). The remaining mean
error is folded into the bias.
"""

import numpy as np

from tensorkiln.ir.types import Array

LEVELS = 127  # weights are symmetric
MAX_BLOCK_SIZE = 256  # maximum inputs per covariance block, which bounds time and memory
DAMPING = 0.01
GRID_PROBES = 8


class Moments:
    """The mean and blockwise covariance of a layer's inputs, and the mean of their quantization error."""

    def __init__(self, groups: int, inputs: int) -> None:
        self.blocks = -(-inputs // MAX_BLOCK_SIZE)
        self.width = -(-inputs // self.blocks)
        self.count = 0
        # Near the mean, to limit cancellation in float32 sums.
        self.origin: Array = np.zeros((groups, 1, inputs), np.float32)
        self.sums = np.zeros((groups, inputs))
        self.error_sums = np.zeros((groups, inputs))
        self.products = np.zeros((groups * self.blocks, self.width, self.width), np.float32)

    def add(self, rows: Array, quantized_rows: Array) -> None:
        """Rows are (groups, samples, inputs)."""
        if not self.count:
            self.origin = rows.mean(1, keepdims=True)
        self.count += rows.shape[1]
        self.error_sums += (quantized_rows - rows).sum(1)
        rows = rows - self.origin
        self.sums += rows.sum(1)
        blocked = self.split_blocks(rows)
        self.products += blocked.mT @ blocked

    def split_blocks(self, array: Array) -> Array:
        """(groups, n, inputs) as (groups * blocks, n, width)."""
        groups, count, inputs = array.shape
        if missing := self.blocks * self.width - inputs:
            array = np.pad(array, ((0, 0), (0, 0), (0, missing)))
        return array.reshape(groups, count, self.blocks, -1).swapaxes(1, 2).reshape(-1, count, self.width)

    def merge_blocks(self, array: Array) -> Array:
        groups, inputs = self.sums.shape
        count = array.shape[1]
        return array.reshape(groups, self.blocks, count, -1).swapaxes(1, 2).reshape(groups, count, -1)[..., :inputs]

    @property
    def mean(self) -> Array:
        mean: Array = self.origin[:, 0] + self.sums / self.count
        return mean

    @property
    def covariance(self) -> Array:
        offset = self.split_blocks(self.sums[:, None] / self.count)
        covariance: Array = self.products / self.count - offset.mT * offset
        return covariance

    def compute_bias_correction(self, exact: Array, rounded: Array) -> Array:
        """Returns the bias offset that restores each output's mean."""
        mean_error = self.error_sums / self.count
        correction: Array = np.matvec(exact - rounded, self.mean) - np.matvec(rounded, mean_error)
        return correction

    def compute_output_variance(self, weights: Array) -> float:
        """Returns the total variance of the outputs for `weights`."""
        blocked = self.split_blocks(weights)
        return max(float(np.vdot(blocked @ self.covariance.astype(np.float32), blocked)), 0.0)


def compute_channel_scales(weights: Array) -> Array:
    """Returns one scale per row. An already quantized row, as after quantization-aware training, retains its scale."""
    peaks = np.abs(weights).max(-1, keepdims=True)
    peaks[peaks == 0] = 1
    levels = np.arange(LEVELS, LEVELS // 2, -1, dtype=np.float32)  # a coarser grid is a subset of one of these
    probes = weights[..., None, :: -(-weights.shape[-1] // GRID_PROBES)] / peaks[..., None] * levels[:, None]
    best_levels = levels[_compute_grid_distance(probes).argmin(-1)]
    is_on_grid = _compute_grid_distance(probes).min(-1) < 1e-3
    if is_on_grid.any():
        is_on_grid &= _compute_grid_distance(weights / peaks * best_levels[..., None]) < 1e-3
    scales: Array = peaks[..., 0] / np.where(is_on_grid, best_levels, LEVELS)
    return scales


def _compute_grid_distance(steps: Array) -> Array:
    distances: Array = np.abs(steps - np.rint(steps)).max(-1)
    return distances


def round_nearest(steps: Array) -> Array:
    rounded: Array = np.rint(steps).clip(-LEVELS, LEVELS)
    return rounded


def round_with_feedback(steps: Array, moments: Moments) -> Array:
    """Rounds `steps` (weights divided by their scales) to integers, with error feedback."""
    feedback = _compute_feedback(moments)
    exact = np.ascontiguousarray(moments.split_blocks(steps).mT, np.float32)
    errors = np.zeros_like(exact)
    for column in range(moments.width):
        compensation = (feedback[:, column, None, :column] @ errors[:, :column])[:, 0]
        errors[:, column] = exact[:, column] - round_nearest(exact[:, column] + compensation)
    return round_nearest(moments.merge_blocks((exact - errors).mT))


def _compute_feedback(moments: Moments) -> Array:
    """Returns a matrix whose row k has the fractions of earlier columns' errors that column k compensates."""
    covariance = moments.covariance
    diagonal = np.einsum("bii->bi", covariance)
    variances = np.maximum(diagonal, 0)
    # Shrinkage: correlations estimated from few samples are noisy.
    shrinkage = moments.width / (2 * moments.count)
    diagonal[...] = variances * (1 + shrinkage) + DAMPING * variances.mean(1, keepdims=True) + 1e-20
    upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    return np.ascontiguousarray((upper / np.einsum("bii->bi", upper)[:, None]).mT, np.float32)
