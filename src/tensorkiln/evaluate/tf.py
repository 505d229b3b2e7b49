"""The `tf` ops that compute conditions and weights, in NumPy. All others are folded after lowering to StableHLO."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import get_common_element
from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation
from tensorkiln.ir.arrays import broadcast_shapes
from tensorkiln.ir.types import F32, Array

MAX_ELEMENTS = 1 << 16

# Keyed by the NumPy dtype kinds that the functions support.
_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "f": {
        "Add": np.add,
        "AddV2": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "RealDiv": np.divide,
        "Neg": np.negative,
        "Sqrt": np.sqrt,
        "Rsqrt": lambda x: 1 / np.sqrt(x),
    },
    "b": {"LogicalAnd": np.logical_and, "LogicalOr": np.logical_or, "LogicalNot": np.logical_not, "SelectV2": np.where},
    "bif": {
        "Equal": np.equal,
        "NotEqual": np.not_equal,
        "Less": np.less,
        "LessEqual": np.less_equal,
        "Greater": np.greater,
        "GreaterEqual": np.greater_equal,
    },
}
ELEMENTWISE = {f"tf.{name}": (kinds, rows[name]) for kinds, rows in _FUNCTIONS.items() for name in rows}


def evaluate_elementwise(op: Operation, arrays: Sequence[Array]) -> list[Array] | None:
    kinds, function = ELEMENTWISE[op.name]
    if len(arrays) != len(op.definition.operands) or arrays[0].dtype.kind not in kinds:
        return None
    try:
        shape, dtype = broadcast_shapes(*(array.shape for array in arrays)), op.result.scalar.dtype
        get_common_element(op.operands[-2:])
    except RequirementError:  # legalization reports invalid operands, if they are ever used
        return None
    with np.errstate(all="ignore"):
        return None if math.prod(shape) > MAX_ELEMENTS else [np.asarray(function(*arrays), dtype)]


def evaluate_dequantize(op: Operation, arrays: Sequence[Array]) -> list[Array] | None:
    """Dequantizes integer weights, given the float range that they represent."""
    if len(arrays) != 3 or arrays[0].dtype.kind not in "iu" or arrays[1].size != 1 or arrays[2].size != 1:
        return None
    if op.attributes.get("dtype", F32) is not F32:
        return None
    stored, limits = arrays[0].astype(np.float32), np.iinfo(arrays[0].dtype)
    low, high = np.float32(arrays[1].item()), np.float32(arrays[2].item())
    step, mode = (high - low) / np.float32(limits.max - limits.min), op.attributes.get("mode", "MIN_COMBINED")
    if mode == "SCALED":
        min_quantized = limits.min + bool(op.attributes.get("narrow_range"))
        return [stored * (max(low / min_quantized, high / limits.max) if limits.min else high / limits.max)]
    if mode == "MIN_FIRST" and step:  # the range is shifted so that zero is exactly representable
        low = np.trunc(low / step + np.copysign(np.float32(0.5), low / step)) * step
    return [low + (stored - limits.min) * step]
