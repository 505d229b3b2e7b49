"""Factorizations and triangular systems, as loops that eliminate one column at a time."""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()
ROWS, COLUMNS = -2, -1


def _transpose_matrices(x: Value) -> Value:
    return hlo.transpose(x, (*range(x.rank - 2), COLUMNS, ROWS))


def _conjugate_elements(x: Value) -> Value:
    return hlo.apply_op("chlo.conj", x)


def conjugate_transpose(x: Value) -> Value:
    return _conjugate_elements(_transpose_matrices(x))


def _slice_vector(x: Value, axis: int, position: Value) -> Value:
    """Returns the row or column (by `axis`) at `position` of each matrix in `x`."""
    starts: list[Value | int] = [0] * x.rank
    sizes = list(x.shape)
    starts[axis], sizes[axis] = position, 1
    return hlo.dynamic_slice(x, starts, sizes)


def _apply_elimination(x: Value, axis: int, position: Value, solved: Value, update: Value) -> Value:
    """Returns `x` with the row or column at `position` set to `solved`, and `update` subtracted from later ones."""
    indices = hlo.iota(x.shape, axis)
    return hlo.select(indices > position, x - update, hlo.select(indices.equals(position), solved, x))


@RULES.on("stablehlo.cholesky")
def _decompose_cholesky(op: Operation) -> Value:
    def emit_iteration(position: Value, a: Value) -> Value:
        column = _slice_vector(a, COLUMNS, position)
        pivot = hlo.convert(hlo.apply_op("sqrt", hlo.apply_op("real", _slice_vector(column, ROWS, position))), a.scalar)
        factor = hlo.select(hlo.iota(column.shape, ROWS) >= position, column / pivot, 0)
        return _apply_elimination(a, COLUMNS, position, factor, factor * conjugate_transpose(factor))

    (a,) = op.operands
    require(a.rank >= 2 and a.shape[ROWS] == a.shape[COLUMNS], f"the matrices must be square, got shape {a.shape}")
    if not a.size:
        return a
    (factor,) = hlo.counted_loop(a.shape[COLUMNS], [a if op["lower"] else _transpose_matrices(a)], emit_iteration)
    return factor if op["lower"] else _transpose_matrices(factor)


@RULES.on("stablehlo.triangular_solve")
def _decompose_triangular_solve(op: Operation) -> Value:
    """Transposes and reverses the operands to reduce every case to a lower-triangular left-side solve."""
    (a, b), is_left = op.operands, bool(op["left_side"])
    is_transposed = (op["transpose_a"] != "NO_TRANSPOSE") == is_left
    a = _conjugate_elements(a) if op["transpose_a"] == "ADJOINT" else a
    a, b = _transpose_matrices(a) if is_transposed else a, b if is_left else _transpose_matrices(b)
    require(
        a.shape[:COLUMNS] == b.shape[:COLUMNS] and a.shape[ROWS] == a.shape[COLUMNS],
        f"cannot solve a system of shape {a.shape} for a right-hand side of shape {b.shape}",
    )
    if not b.size:
        return op.operands[1]
    is_upper = bool(op["lower"]) == is_transposed
    if is_upper:
        a, b = hlo.reverse(a, (ROWS, COLUMNS)), hlo.reverse(b, [ROWS])

    def emit_iteration(position: Value, residual: Value) -> Value:
        column, row = _slice_vector(a, COLUMNS, position), _slice_vector(residual, ROWS, position)
        solved = row if op["unit_diagonal"] else row / _slice_vector(column, ROWS, position)
        return _apply_elimination(residual, ROWS, position, solved, column * solved)

    (x,) = hlo.counted_loop(a.shape[ROWS], [b], emit_iteration)
    x = hlo.reverse(x, [ROWS]) if is_upper else x
    return x if is_left else _transpose_matrices(x)


def compute_lu(a: Value) -> Sequence[Value]:
    """LU with partial pivoting, in LAPACK's format: packed factors, pivot rows, and the first zero pivot's index."""
    *batch, height, width = a.shape

    def emit_iteration(position: Value, a: Value, swaps: Value, singular: Value) -> list[Value]:
        column = _slice_vector(a, COLUMNS, position)
        rows = hlo.iota(column.shape, ROWS)
        magnitudes = hlo.apply_op("abs", hlo.apply_op("real", column)) + hlo.apply_op(
            "abs", hlo.apply_op("imag", column)
        )
        is_largest = magnitudes.equals(_reduce_rows(hlo.select(rows >= position, magnitudes, 0), "maximum")) & (
            rows >= position
        )
        pivot_index = _reduce_rows(hlo.select(is_largest, rows, height), "minimum")
        pivot_index = hlo.select(pivot_index < height, pivot_index, position)  # a NaN is never the pivot
        row = _reduce_rows(hlo.select(rows.equals(pivot_index), a, 0))
        a = hlo.select(
            rows.equals(position), row, hlo.select(rows.equals(pivot_index), _slice_vector(a, ROWS, position), a)
        )
        pivot = _slice_vector(row, COLUMNS, position)
        factor = _slice_vector(a, COLUMNS, position) / hlo.select(pivot.equals(0), 1, pivot)
        return [
            hlo.select(rows > position, _apply_elimination(a, COLUMNS, position, factor, factor * row), a),
            _set_entry(swaps, position, pivot_index + 1),
            hlo.select(singular.equals(0) & pivot.equals(0), position + 1, singular),
        ]

    count = min(height, width)
    zeros = [hlo.constant(0, I32, (*batch, 1, length)) for length in (count, 1)]
    factors, swaps, singular = _emit_loop(count, [a, *zeros], emit_iteration)
    return factors, hlo.reshape(swaps, (*batch, count)), hlo.reshape(singular, batch)


def compute_qr(a: Value) -> Sequence[Value]:
    """Householder QR in LAPACK's format: R with the reflectors below it, and their weights (tau)."""
    *batch, height, width = a.shape

    def emit_iteration(position: Value, a: Value, weights: Value) -> list[Value]:
        column = _slice_vector(a, COLUMNS, position)
        rows, head = hlo.iota(column.shape, ROWS), _slice_vector(column, ROWS, position)
        magnitudes = hlo.select(rows >= position, hlo.apply_op("abs", column), 0)
        scale = _reduce_rows(magnitudes, "maximum")  # keeps the squares in range
        norm = scale * hlo.apply_op("sqrt", _reduce_rows(magnitudes / scale * (magnitudes / scale)))
        diagonal = hlo.convert(hlo.select(hlo.apply_op("real", head) < 0, norm, -norm), a.scalar)
        is_reduced = _reduce_rows(hlo.select(rows > position, magnitudes, 0)).equals(0) & hlo.apply_op(
            "imag", head
        ).equals(0)
        weight = hlo.select(is_reduced, 0, (diagonal - head) / diagonal)
        packed = hlo.select(rows > position, column / (head - diagonal), diagonal)
        packed = hlo.select(is_reduced | (rows < position), column, packed)
        update = _compute_reflection_update(a, packed, position, _conjugate_elements(weight))
        return [_apply_elimination(a, COLUMNS, position, packed, update), _set_entry(weights, position, weight)]

    count = min(height, width)
    factors, weights = _emit_loop(count, [a, hlo.constant(0, a.scalar, (*batch, 1, count))], emit_iteration)
    return factors, hlo.reshape(weights, (*batch, count))


def compute_orthogonal_factor(a: Value, weights: Value) -> Sequence[Value]:
    """Returns the leading columns of the product of the reflections that `compute_qr` packs."""
    count = weights.shape[-1]

    def emit_iteration(iteration: Value, q: Value) -> Value:
        position = count - 1 - iteration
        weight = _slice_vector(hlo.expand_dims(weights, ROWS), COLUMNS, position)
        return q - _compute_reflection_update(q, _slice_vector(a, COLUMNS, position), position, weight)

    identity = hlo.iota(a.shape, ROWS).equals(hlo.iota(a.shape, COLUMNS))
    return _emit_loop(count, [hlo.select(identity, hlo.full_like(a, 1), 0)], emit_iteration)


def _compute_reflection_update(x: Value, packed: Value, position: Value, weight: Value) -> Value:
    """Returns the term that a reflection subtracts from `x`. The reflector is 1 at `position` and `packed` below."""
    rows = hlo.iota(packed.shape, ROWS)
    reflector = hlo.select(rows.equals(position), 1, hlo.select(rows > position, packed, 0))
    return weight * reflector * _reduce_rows(_conjugate_elements(reflector) * x)


def _reduce_rows(x: Value, combiner: str = "add") -> Value:
    return hlo.reduce(x, [ROWS], combiner, keep_axes=True)


def _set_entry(row: Value, position: Value, entry: Value) -> Value:
    return hlo.select(hlo.iota(row.shape, COLUMNS).equals(position), entry, row)


def _emit_loop(count: int, carried: Sequence[Value], body: hlo.Body) -> Sequence[Value]:
    return hlo.counted_loop(count, carried, body) if count else carried
