"""Constant folding of the `tf` ops that determine shapes, conditions and weights."""

import numpy as np

from tensorkiln.analysis.tensorflow import infer_constant
from tensorkiln.evaluate.folding import fold_op
from tensorkiln.evaluate.tf import ELEMENTWISE, evaluate_dequantize, evaluate_elementwise
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I32, I64, Array, Scalar, Type
from tensorkiln.transforms.tf.building import constant


def _build_constant(array: Array, element: Type) -> Value:
    return constant(array)


def fold_constants(op: Operation) -> list[Value] | None:
    """Returns constants for the results of `op`, or None if they are not statically known."""
    if op.dialect != "tf" or op.name == "tf.Const" or op.regions or not op.results:
        return None
    if not all(isinstance(value.element, Scalar) for value in op.operands + op.results):
        return None
    if op.name in ELEMENTWISE and (constants := fold_op(op, evaluate_elementwise, _build_constant)):
        return constants
    if (
        op.name == "tf.Cast"
        and op.results[0].element is F32
        and (extents := infer_constant(op.operands[0])) is not None
    ):
        return [constant(extents.astype(np.float32))] if op.operands[0].element in (I32, I64) else None
    arrays = [infer_constant(result) for result in op.results]
    return None if any(array is None for array in arrays) else [constant(array) for array in arrays]


def fold_dequantize(op: Operation) -> list[Value] | None:
    return fold_op(op, evaluate_dequantize, _build_constant)
