"""Utilities shared by the recurrent cells."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.errors import RequirementError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I32
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import get_padded_value
from tensorkiln.lowering.tfl_to_stablehlo.common import get_optional_operand, is_quantized
from tensorkiln.lowering.tfl_to_stablehlo.quantized.hybrid import get_int8_weights, quantize_rows
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import get_channel_scales, get_quantized_type


class Cell(NamedTuple):
    input_projection: Value  # for all time steps at once
    states: Sequence[Value]  # the state operands; the first is also the output
    step: Callable[..., Sequence[Value]]  # maps one step's input projection and the states to the next states


class Operands(dict[str, Value]):
    """The present operands of `op` by name, with their padded shapes. `prefix` selects one direction."""

    def __init__(self, op: Operation, prefix: str = "") -> None:
        named = zip(op.definition.operands, map(get_padded_value, op.operands), strict=True)
        super().__init__(
            {name.removeprefix(prefix): x for name, x in named if get_optional_operand(x) is not None and x.size}
        )
        self["x"] = get_padded_value(op.operands[0])

    def __missing__(self, name: str) -> Value:
        raise RequirementError(f"the operand {name} is missing")


def get_time_axis(op: Operation) -> int:
    return 0 if "sequence" not in op.name or op["time_major"] else 1


def create_linear_map(*matrices: Value) -> Callable[[Value], Value]:
    """Returns a function that concatenates the products with (output, input) `matrices`. A vector is a diagonal."""
    if all(matrix.rank == 1 for matrix in matrices):
        diagonals = hlo.concatenate([get_float_weights(matrix) for matrix in matrices], 0)
        return lambda x: hlo.concatenate([x] * len(matrices), -1) * diagonals
    require(
        all(matrix.rank == 2 for matrix in matrices),
        f"weights must be matrices, got {[matrix.shape for matrix in matrices]}",
    )
    if not any(map(is_quantized, matrices)):
        concatenated = hlo.concatenate([get_float_weights(matrix) for matrix in matrices], 0)
        return lambda x: hlo.dot(x, concatenated, ([-1], [1]))
    concatenated = hlo.concatenate([get_int8_weights(matrix) for matrix in matrices], 0)
    scales = np.concatenate([np.broadcast_to(get_channel_scales(matrix, 0), matrix.shape[:1]) for matrix in matrices])

    def apply_hybrid(x: Value) -> Value:
        rows = quantize_rows(x, [-1])
        return (
            hlo.convert(hlo.dot(rows.quantized, concatenated, ([-1], [1]), result_element=I32), F32)
            * rows.scales
            * scales
        )

    return apply_hybrid


def get_float_weights(weights: Value) -> Value:
    if is_quantized(weights):
        return hlo.convert(get_int8_weights(weights), F32) * get_quantized_type(weights).scale
    require(weights.scalar.is_float, f"weights of {weights.element} need quantization parameters")
    return hlo.convert(weights, F32)


def split_last_axis(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [hlo.slice_axis(x, -1, part * width, (part + 1) * width) for part in range(count)]


def get_gate_names(operands: Operands) -> tuple[str, ...]:
    """Returns the gate names. An LSTM with coupled gates (CIFG) has no input gate, and uses 1 - forget_gate."""
    return ("input", "forget", "cell", "output")["input_to_input" not in operands :]
