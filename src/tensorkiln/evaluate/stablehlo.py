"""Evaluating a StableHLO op within a budget. Broadcasts are not materialized, and data movement returns views."""

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import get_window_axes
from tensorkiln.evaluate import EVALUATORS, Interpreter, StepLimitError
from tensorkiln.ir import Operation, Trait, Value, compact_array
from tensorkiln.ir.types import Array, Tensor, get_storage_type
from tensorkiln.ir.verify import verify_operands

ELEMENT_BUDGET = 1 << 18  # a fold may always compute this many elements
MAX_GROWTH = 4  # or this multiple of the elements that the operands store
MAX_STEPS = 5_000  # ops executed per fold, which bounds loops
VIEWS = {f"stablehlo.{name}" for name in ("broadcast_in_dim", "transpose", "reverse", "slice", "dynamic_slice")}
FOLDABLE = EVALUATORS.keys() - {"func.call", "stablehlo.composite"}


def evaluate_within_budget(op: Operation, arrays: Sequence[Array]) -> Sequence[Array] | None:
    if op.has_effect or not all(map(_is_static_numeric, op.results)) or (op.regions and not _has_foldable_regions(op)):
        return None
    if _count_computed_elements(op, arrays) > max(
        ELEMENT_BUDGET, MAX_GROWTH * sum(compact_array(array).size for array in arrays)
    ):
        return None
    for inner in op.walk():
        verify_operands(inner)
    try:
        return Interpreter(remaining_steps=MAX_STEPS).run_op(op, arrays)
    except StepLimitError:
        return None


def _is_static_numeric(value: Value) -> bool:
    return isinstance(value.type, Tensor) and value.type.is_static and get_storage_type(value.element) is not None


def _has_foldable_regions(op: Operation) -> bool:
    """Whether the regions of `op` contain only small foldable ops, and capture only constants."""
    _, *inner = ops = list(op.walk())
    values = [argument for nested in ops for region in nested.regions for argument in region.block.arguments]
    values += [result for nested in inner for result in nested.results]
    return (
        all(Trait.CONSTANT in nested.definition.traits or nested.name in FOLDABLE for nested in inner)
        and all(_is_static_numeric(value) and value.size * MAX_STEPS <= ELEMENT_BUDGET << 6 for value in values)
        and all(value.constant is not None for value in op.get_captures())
    )


def _count_computed_elements(op: Operation, arrays: Sequence[Array]) -> int:
    if op.name in VIEWS or (op.name == "stablehlo.reshape" and _can_reshape_in_place(arrays[0], op.result.shape)):
        return 0
    if Trait.ELEMENTWISE in op.definition.traits:
        return math.prod(np.broadcast_shapes(*(compact_array(array).shape for array in arrays)))
    sizes = [value.size for value in (*op.operands, *op.results)]
    if "padding" in op.definition.attributes:
        axes = get_window_axes(op)
        growth = [axis.base_dilation + max(0, axis.low + axis.high) / max(1, axis.extent) for axis in axes]
        sizes.append(int(max(1, op.operands[0].size) * math.prod(growth)))
        sizes.append(math.prod(axis.size for axis in axes) * (ELEMENT_BUDGET // MAX_STEPS))
    return max(sizes, default=0)


def _can_reshape_in_place(array: Array, shape: Sequence[int]) -> bool:
    try:
        array.reshape(shape, copy=False)
    except ValueError:
        return False
    return True
