"""Builders for typed `tf` ops that accept Python numbers as constant operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.analysis.tensorflow import infer_constant
from tensorkiln.dialects.tf.state_ops import STRING
from tensorkiln.ir import Value, build_value, create_op
from tensorkiln.ir.types import Tensor, get_tensor_type
from tensorkiln.lowering.tf_to_tfl.inference import build_typed_op


def constant(value: Any, dtype: Any = None) -> Value:
    array = np.asarray(value, dtype)
    return build_value("tf.Const", type=get_tensor_type(array), value=array)


def build_tf(name: str, /, *operands: Any, **attributes: Any) -> Value:
    """Builds `tf.<name>`. Operands that are not Values become i32 constants. Static shape arithmetic is folded."""
    values = [operand if isinstance(operand, Value) else constant(operand, np.int32) for operand in operands]
    result = build_typed_op(f"tf.{name}", *values, **attributes)
    return result if (array := infer_constant(result)) is None else constant(array)


def build_extent(x: Value, axis: int) -> Value:
    return build_tf("StridedSlice", build_tf("Shape", x), [axis], [axis + 1], [1], shrink_axis_mask=1)


def build_vector(entries: Sequence[Value | int]) -> Value:
    return build_tf("Pack", *entries) if entries else constant([], np.int32)


def build_assert(condition: Value, message: str) -> None:
    """Builds a run-time assertion that fails the call with `message` if the scalar `condition` is false."""
    text = build_value("tf.Const", type=Tensor((), STRING), value=np.array(message.encode(), object))
    create_op("tf.Assert", [condition, text], ())
