"""Inverses, determinants and factorizations of square matrices, by a loop that eliminates one column at a time."""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_shape, unify_extents
from tensorkiln.dialects.tfl.lite import add, build_op, div, equal, less, mul, select, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.lowering.tf_to_tfl.exact.basics import build_check
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _build_indices(op: Operation, x: Value) -> tuple[Value, Value]:
    """Returns the row and column indices, each shaped to broadcast against the matrices `x`."""
    if not x.scalar.is_float:
        raise op.make_unsupported_error(f"a matrix of {x.element}")
    require(x.rank >= 2, f"expected an operand of rank 2 or more, got {x.type}")
    unify_extents(*get_shape(x)[-2:])
    columns = lite.iota(lite.get_extent(x, -1))
    return lite.expand_dims(columns, 1), columns


def _slice_at_index(x: Value, index: Value, axis: int) -> Value:
    return lite.take(x, lite.vector([index]), axis)


def _eliminate_columns(rows: Value, x: Value) -> Sequence[Value]:
    """Gauss-Jordan elimination of x's first columns. Returns the result, the pivots and the permutation's sign."""

    def build_body(k: Value, x: Value, pivots: Value, sign: Value) -> Sequence[Value]:
        magnitudes = select(less(rows, k), -1, build_op("abs", _slice_at_index(x, k, -1)))
        largest = lite.expand_dims(build_op("arg_max", magnitudes, lite.index(x.rank - 2), element=I32), -1)
        is_largest, is_current = equal(rows, largest), equal(rows, k)
        pivot_row = lite.reduce("sum", select(is_largest, x, 0), [-2], keep_axes=True)
        x, pivot = select(is_largest, _slice_at_index(x, k, -2), x), _slice_at_index(pivot_row, k, -1)
        normalized_row = div(pivot_row, select(equal(pivot, 0), 1, pivot))
        x = select(is_current, normalized_row, sub(x, mul(_slice_at_index(x, k, -1), normalized_row)))
        return x, select(is_current, pivot, pivots), select(equal(largest, k), sign, build_op("neg", sign))

    *batch, count, _ = lite.get_extents(x)
    return lite.counted_loop(count, [x, *(lite.fill([*batch, n, 1], 1, x.scalar) for n in (count, 1))], build_body)


@RULES.op("MatrixDeterminant")
def _lower_determinant(op: Operation, x: Value) -> Results:
    """Sums the pivots' logarithms, as TensorFlow does, since a partial product may overflow or underflow."""
    _, pivots, sign = _eliminate_columns(_build_indices(op, x)[0], x)
    magnitude = build_op("exp", lite.reduce("sum", build_op("log", build_op("abs", pivots)), [-2, -1]))
    return mul(
        lite.reduce("reduce_prod", lite.concatenate([build_op("sign", pivots), sign], x.rank - 2), [-2, -1]), magnitude
    )


@RULES.op("MatrixSolve MatrixInverse")
def _lower_solve(op: Operation, x: Value, rhs: Value | None = None) -> Results:
    rows, columns = _build_indices(op, x)
    rhs = rhs or add(lite.full_like(x, 0), lite.cast(equal(rows, columns), x.element))
    x = lite.move_axis(x, -1, -2) if op["adjoint"] else x
    solved, pivots, _ = _eliminate_columns(rows, lite.concatenate([x, rhs], x.rank - 1))
    build_check(build_op("not_equal", pivots, 0), f"the matrix at {op.location} is not invertible")
    return lite.slice_axis(solved, x.rank - 1, lite.get_extent(x, -1), lite.get_extent(rhs, -1))


@RULES.op("MatrixTriangularSolve")
def _lower_triangular_solve(op: Operation, x: Value, rhs: Value) -> Results:
    rows, _ = _build_indices(op, x)
    x, is_lower = lite.move_axis(x, -1, -2) if op["adjoint"] else x, bool(op["lower"]) != bool(op["adjoint"])
    count = lite.get_extent(x, -1)

    def build_body(iteration: Value, rhs: Value) -> Sequence[Value]:
        k = iteration if is_lower else sub(sub(lite.index(count), 1), iteration)
        column = _slice_at_index(x, k, -1)
        solution = div(_slice_at_index(rhs, k, -2), _slice_at_index(column, k, -2))
        is_unsolved = less(k, rows) if is_lower else less(rows, k)
        return [select(equal(rows, k), solution, select(is_unsolved, sub(rhs, mul(column, solution)), rhs))]

    return lite.counted_loop(count, [add(rhs, lite.fill([*lite.get_extents(x)[:-1], 1], 0, x.scalar))], build_body)


@RULES.op("Cholesky")
def _lower_cholesky(op: Operation, x: Value) -> Results:
    """Overwrites `x` with the factor, column by column. A matrix that is not positive definite produces NaN."""
    rows, columns = _build_indices(op, x)

    def build_body(k: Value, x: Value) -> Sequence[Value]:
        column = _slice_at_index(x, k, -1)
        column = div(column, build_op("sqrt", _slice_at_index(column, k, -2)))
        schur_complement = sub(x, mul(column, lite.move_axis(column, -1, -2)))
        return [select(equal(columns, k), column, select(less(k, columns), schur_complement, x))]

    return select(less(rows, columns), 0, *lite.counted_loop(lite.get_extent(x, -1), [x], build_body))
