"""Diagonals and bands of matrices, as gathers with compile-time constant indices."""

from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_int, get_constant_ints, get_shape, require_static
from tensorkiln.dialects.tfl.lite import add, build_op, less, less_equal, logical_and, mul, select, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import I64, Array, Tensor
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")


def _flatten_trailing(x: Value, trailing_rank: int) -> Value:
    extents = lite.get_extents(x)
    return lite.reshape(x, [*extents[:-trailing_rank], lite.multiply_indices(extents[-trailing_rank:])])


def _gather_trailing(x: Value, trailing_rank: int, flat_indices: Array, mask: Array, default: Any) -> Value:
    """Gathers flat `flat_indices` from the last `trailing_rank` axes of `x`; uses `default` where `mask` is false."""
    gathered = lite.take(_flatten_trailing(x, trailing_rank), np.where(mask, flat_indices, 0), -1)
    return gathered if mask.all() else select(lite.constant(mask), gathered, default)


class Band(NamedTuple):
    """The diagonals `low` to `high` of a matrix, stored as rows from the highest down."""

    low: int
    high: int
    rows: int
    columns: int
    align: str

    @property
    def width(self) -> int:
        return min(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.width,) if self.low == self.high else (self.high - self.low + 1, self.width)

    def compute_flat_indices(self) -> tuple[Array, Array]:
        """Returns each matrix element's flat position in storage, and whether it is in the band."""
        require(
            -self.rows < self.low <= self.high < self.columns
            or self.low == self.high == 0 <= min(self.rows, self.columns),
            f"k = ({self.low}, {self.high}) is out of range for a {self.rows}x{self.columns} matrix",
        )
        check_tensor(Tensor((self.rows, self.columns), I64))
        row, column = np.indices((self.rows, self.columns))
        diagonal = column - row
        length = np.minimum(self.rows + np.minimum(diagonal, 0), self.columns - np.maximum(diagonal, 0))
        require(self.align in ALIGNMENTS, f"align must be one of {ALIGNMENTS}, got {self.align!r:.40}")
        is_superdiagonal_left, is_subdiagonal_left = (alignment == "LEFT" for alignment in self.align.split("_"))
        is_left_aligned = ((diagonal >= 0) & is_superdiagonal_left) | ((diagonal <= 0) & is_subdiagonal_left)
        position = (
            (self.high - diagonal) * self.width + np.minimum(row, column) + ~is_left_aligned * (self.width - length)
        )
        return position, (self.low <= diagonal) & (diagonal <= self.high)


def _get_diagonal_range(k: Value | None) -> tuple[int, int]:
    bounds = get_constant_ints(k) if k else (0,)
    require(len(bounds) in (1, 2), f"k must hold 1 or 2 integers, got {len(bounds)}")
    return bounds[0], bounds[-1]


def _get_band(op: Operation, x: Value, k: Value | None) -> Band:
    rows, columns = require_static(get_shape(x)[-2:])
    return Band(*_get_diagonal_range(k), rows, columns, op["align"] if k else "LEFT_LEFT")


def _scatter_diagonals(band: Band, diagonals: Value, default: Value) -> Value:
    trailing_rank = len(band.stored_shape)
    require(
        require_static(get_shape(diagonals)[-trailing_rank:]) == band.stored_shape,
        f"the diagonals' shape must end in {band.stored_shape}, got {diagonals.type}",
    )
    return _gather_trailing(diagonals, trailing_rank, *band.compute_flat_indices(), default)


@RULES.op("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3")
def _lower_matrix_diag_part(
    op: Operation, x: Value, k: Value | None = None, padding_value: Value | None = None
) -> Results:
    band = _get_band(op, x, k)
    flat_indices, is_in_band = band.compute_flat_indices()
    sources = np.full(band.stored_shape, -1)
    sources.flat[flat_indices[is_in_band]] = np.flatnonzero(is_in_band)
    return _gather_trailing(x, 2, sources, sources >= 0, padding_value)


@RULES.op("MatrixSetDiagV2 MatrixSetDiagV3")
def _lower_matrix_set_diag(op: Operation, x: Value, diagonals: Value, k: Value) -> Results:
    return _scatter_diagonals(_get_band(op, x, k), diagonals, x)


@RULES.op("MatrixDiagV2 MatrixDiagV3")
def _lower_matrix_diag(
    op: Operation, diagonals: Value, k: Value, height: Value, width: Value, padding_value: Value
) -> Results:
    (low, high), rows, columns = _get_diagonal_range(k), get_constant_int(height), get_constant_int(width)
    (length,) = require_static(get_shape(diagonals)[-1:])
    min_rows, min_columns = length - min(high, 0), length + max(low, 0)
    if rows == columns == -1:
        rows = columns = max(min_rows, min_columns)
    band = Band(low, high, min_rows if rows == -1 else rows, min_columns if columns == -1 else columns, op["align"])
    return _scatter_diagonals(band, diagonals, padding_value)


@RULES.op("Diag")
def _lower_diag(op: Operation, x: Value) -> Results:
    return lite.reshape(build_op("matrix_diag", _flatten_trailing(x, x.rank)), lite.get_extents(x) * 2)


@RULES.op("DiagPart")
def _lower_diag_part(op: Operation, x: Value) -> Results:
    require(get_shape(x)[: x.rank // 2] == get_shape(x)[x.rank // 2 :], f"{x.type} is not square")
    half = lite.get_extents(x)[: x.rank // 2]
    size = lite.index(lite.multiply_indices(half))
    return lite.reshape(lite.take(_flatten_trailing(x, x.rank), mul(lite.iota(size), add(size, 1)), 0), half)


@RULES.op("MatrixBandPart")
def _lower_band_part(op: Operation, x: Value, lower: Value, upper: Value) -> Results:
    subdiagonal_offset = sub(lite.expand_dims(lite.iota(lite.get_extent(x, -2)), 1), lite.iota(lite.get_extent(x, -1)))
    offset_limits = (
        (subdiagonal_offset, lite.narrow_indices(lower)),
        (build_op("neg", subdiagonal_offset), lite.narrow_indices(upper)),
    )
    return select(
        logical_and(
            *(build_op("logical_or", less(limit, 0), less_equal(offset, limit)) for offset, limit in offset_limits)
        ),
        x,
        0,
    )
