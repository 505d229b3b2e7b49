"""Hermitian eigendecomposition and the SVD, by Jacobi rotations in double precision.

Each step rotates the left half of the columns against the right half, and then permutes them as in a round-robin
tournament. A sweep of n - 1 steps visits every pair once, and ends in the original order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL, C128, F64, I32
from tensorkiln.transforms.decompose.functions import hypot, magnitude, sqrt
from tensorkiln.transforms.decompose.linear_algebra import (
    COLUMNS,
    ROWS,
    compute_orthogonal_factor,
    compute_qr,
    conjugate_transpose,
)

MAX_SWEEP_COUNT = 60  # convergence is quadratic, and usually needs under 10 sweeps
EPSILON = 2.0**-52


class Rotation(NamedTuple):
    """One entry for each pair of columns."""

    cosine: Value
    sine: Value
    is_active: Value


def compute_eigh(a: Value, is_lower: bool) -> Sequence[Value]:
    """The eigenvectors as columns, and the eigenvalues in ascending order. Reads one triangle of `a`."""
    require(a.rank >= 2 and a.shape[ROWS] == a.shape[COLUMNS], f"the matrices must be square, not {a.shape}")
    size, element, real_type = a.shape[COLUMNS], a.scalar, _get_real(a).scalar
    if not a.size:
        return a, hlo.constant(0, real_type, a.shape[:-1])
    rows, columns = hlo.iota(a.shape, ROWS), hlo.iota(a.shape, COLUMNS)
    mirrored = hlo.select(rows.equals(columns), hlo.convert(_get_real(a), element), conjugate_transpose(a))
    a, scale = _normalize_matrices(hlo.select(rows > columns if is_lower else rows < columns, a, mirrored))

    def apply_rotation(a: Value) -> tuple[Value, Rotation]:
        (top_left, _), (top_right, bottom_right) = (_split_halves(half, ROWS) for half in _split_halves(a, COLUMNS))
        alpha, beta, gamma = map(_get_diagonal, (top_left, bottom_right, top_right))
        rotation = _compute_rotation(_get_real(alpha), _get_real(beta), gamma, EPSILON)
        return _rotate_columns(conjugate_transpose(_rotate_columns(a, rotation)), rotation), rotation

    a, vectors = _iterate_sweeps(_pad_to_even(_pad_to_even(a, ROWS), COLUMNS), size, apply_rotation)
    values = hlo.slice_axis(_get_real(_get_diagonal(a)) * scale, COLUMNS, 0, size)
    values, vectors = _sort_columns(values, [vectors], "LT")
    return hlo.convert(vectors, element), hlo.convert(values, real_type)


def compute_svd(a: Value, is_full: bool) -> Sequence[Value]:
    """The singular values in descending order, U, and the conjugate transpose of V."""
    require(a.rank >= 2 and min(a.shape[ROWS:]) > 0, f"the matrices must have rows and columns, not {a.shape}")
    (height, width), element, real_type = a.shape[ROWS:], a.scalar, _get_real(a).scalar
    if height < width:
        values, u, v_adjoint = compute_svd(conjugate_transpose(a), is_full)
        return values, conjugate_transpose(v_adjoint), conjugate_transpose(u)

    def apply_rotation(a: Value) -> tuple[Value, Rotation]:
        left, right = _split_halves(a, COLUMNS)
        alpha, beta = (_get_real(_dot_columns(half, half)) for half in (left, right))
        rotation = _compute_rotation(alpha, beta, _dot_columns(left, right), EPSILON * height)
        return _rotate_columns(a, rotation), rotation

    a, scale = _normalize_matrices(a)
    a, v = _iterate_sweeps(_pad_to_even(a, COLUMNS), width, apply_rotation)
    a = hlo.slice_axis(a, COLUMNS, 0, width)
    values, a, v = _sort_columns(sqrt(_get_real(_dot_columns(a, a))) * scale, [a, v], "GT")
    # The columns are now orthogonal. QR normalizes them, and also completes a basis where some are zero.
    factors, weights = compute_qr(a)
    extra_columns = [(0, 0)] * (a.rank - 1) + [(0, height - width if is_full else 0)]
    (q,) = compute_orthogonal_factor(hlo.pad(factors, extra_columns), weights)
    u = hlo.select(hlo.pad(_get_real(_get_diagonal(factors)), extra_columns) < 0, -q, q)
    return hlo.convert(values, real_type), hlo.convert(u, element), hlo.convert(conjugate_transpose(v), element)


def _iterate_sweeps(a: Value, size: int, rotate: Callable[[Value], tuple[Value, Rotation]]) -> tuple[Value, Value]:
    """Sweeps until no rotation is needed. Returns `a`, and the product of the rotations of its `size` columns."""

    def emit_step(_: Value, a: Value, product: Value, is_active: Value) -> list[Value]:
        a, rotation = rotate(a)
        return [a, _rotate_columns(product, rotation), is_active | hlo.reduce(rotation.is_active, range(a.rank), "or")]

    def emit_sweep(count: Value, a: Value, product: Value, _: Value) -> list[Value]:
        return [count + 1, *hlo.counted_loop(a.shape[COLUMNS] - 1, [a, product, hlo.constant(False, BOOL)], emit_step)]

    shape = (*a.shape[:ROWS], size, a.shape[COLUMNS])
    identity = hlo.convert(hlo.convert(hlo.iota(shape, ROWS).equals(hlo.iota(shape, COLUMNS)), F64), a.scalar)
    initial = [hlo.constant(0, I32), a, identity, hlo.constant(True, BOOL)]
    _, a, product, _ = hlo.while_loop(
        initial, lambda count, *carried: (count < MAX_SWEEP_COUNT) & carried[-1], emit_sweep
    )
    return a, hlo.slice_axis(product, COLUMNS, 0, size)


def _compute_rotation(alpha: Value, beta: Value, gamma: Value, tolerance: float) -> Rotation:
    """The smaller of the rotations that diagonalize [[alpha, gamma], [conj(gamma), beta]]."""
    gamma_magnitude = magnitude(gamma)
    is_active = gamma_magnitude > hlo.maximum(tolerance * sqrt(magnitude(alpha * beta)), EPSILON**2)
    ratio = (beta - alpha) / (gamma_magnitude + gamma_magnitude)
    tangent = hlo.select(is_active, 1 / (magnitude(ratio) + hypot(ratio, hlo.full_like(ratio, 1))), 0)
    cosine = 1 / sqrt(1 + tangent * tangent)
    sine_over_magnitude = hlo.select(is_active, hlo.select(ratio < 0, -tangent, tangent) * cosine / gamma_magnitude, 0)
    return Rotation(
        hlo.convert(cosine, gamma.scalar), hlo.convert(sine_over_magnitude, gamma.scalar) * gamma, is_active
    )


def _rotate_columns(x: Value, rotation: Rotation) -> Value:
    (left, right), (cosine, sine, _) = _split_halves(x, COLUMNS), rotation
    left, right = cosine * left - hlo.apply_op("chlo.conj", sine) * right, sine * left + cosine * right
    if (half := left.shape[COLUMNS]) == 1:
        return hlo.concatenate([left, right], COLUMNS)
    # Column 0 keeps its index, and the others are cyclically shifted by one.
    ranges = (left, 0, 1), (right, 0, 1), (left, 1, half - 1), (right, 1, half), (left, half - 1, half)
    return hlo.concatenate([hlo.slice_axis(x, COLUMNS, start, stop) for x, start, stop in ranges], COLUMNS)


def _sort_columns(keys: Value, matrices: Sequence[Value], direction: str) -> list[Value]:
    """`keys` has one row per matrix, and is returned as a vector. A NaN key propagates to the matrices."""
    is_valid = hlo.reduce(keys.equals(keys), [COLUMNS], "and", keep_axes=True)
    keys = hlo.reshape(keys, (*keys.shape[:ROWS], keys.shape[COLUMNS]))
    keys, order = hlo.sort([keys, hlo.iota(keys.shape, -1)], -1, lambda x, y, *_: hlo.apply_op(direction, x, y))
    return [keys, *(hlo.select(is_valid, hlo.take(x, order, COLUMNS, x.rank - 2), float("nan")) for x in matrices)]


def _normalize_matrices(a: Value) -> tuple[Value, Value]:
    """`a` in double precision with a largest magnitude of 1, so that no square overflows; and the divisor."""
    a = hlo.convert(a, C128 if a.scalar.kind == "c" else F64)
    largest = hlo.reduce(magnitude(a), (ROWS, COLUMNS), "maximum", keep_axes=True)
    scale = hlo.select(largest.equals(0), 1, largest)
    return a / hlo.convert(scale, a.scalar), scale


def _pad_to_even(x: Value, axis: int) -> Value:
    return hlo.pad(x, [(0, x.shape[axis] % 2 * (index == x.rank + axis)) for index in range(x.rank)])


def _split_halves(x: Value, axis: int) -> tuple[Value, Value]:
    half = x.shape[axis] // 2
    return hlo.slice_axis(x, axis, 0, half), hlo.slice_axis(x, axis, half, 2 * half)


def _get_real(x: Value) -> Value:
    return hlo.apply_op("real", x)


def _get_diagonal(x: Value) -> Value:
    """Returns each matrix's diagonal as a row. Requires row count >= column count."""
    width = x.shape[COLUMNS]
    return hlo.slice_axis(hlo.reshape(x, (*x.shape[:ROWS], 1, x.shape[ROWS] * width)), -1, 0, width**2, width + 1)


def _dot_columns(x: Value, y: Value) -> Value:
    return hlo.reduce(hlo.apply_op("chlo.conj", x) * y, [ROWS], keep_axes=True)
