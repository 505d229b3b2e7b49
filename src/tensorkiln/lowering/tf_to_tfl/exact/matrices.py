"""Products of matrices and of vectors."""

from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import build_op, mul, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Scalar
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


@RULES.on("tf.MatMul", "tf.SparseMatMul")
def _lower_matmul(op: Operation) -> Results:
    if not isinstance(op.result.element, Scalar):
        return None
    x, y = (lite.cast(x, op.result.element) for x in op.operands)
    if x.partial_shape is None:
        return build_op("batch_matmul", x, y, adj_x=bool(op["transpose_a"]), adj_y=bool(op["transpose_b"]))
    return lite.matmul(x, y, op["transpose_a"], op["transpose_b"])


@RULES.op("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _lower_batch_matmul(op: Operation, *operands: Value) -> Results:
    def prepare_operand(x: Value, is_adjoint: bool) -> Value:
        return build_op("tf.Conj", x) if is_adjoint and x.scalar.kind == "c" else lite.cast(x, op.result.element)

    adjoints = op["adj_x"], op["adj_y"]
    x, y = map(prepare_operand, operands, adjoints)
    return lite.matmul(x, y, *adjoints)


@RULES.op("Cross")
def _lower_cross(op: Operation, x: Value, y: Value) -> Results:
    def build_term(first: Value, second: Value) -> Value:
        return mul(lite.take(first, [1, 2, 0], -1), lite.take(second, [2, 0, 1], -1))

    return sub(build_term(x, y), build_term(y, x))
