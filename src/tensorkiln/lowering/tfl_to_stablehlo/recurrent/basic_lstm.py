"""The legacy LSTM: one time step, with one weight matrix for the concatenated input and previous output."""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I16, I32, U8
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage, is_quantized, update_state
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    get_exact_log2,
    quantize_multiplier,
    rescale_upward,
    shift_right_rounding,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import get_quantized_type
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.cell import split_last_axis
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.integer_lstm import lookup_logistic, lookup_tanh, saturate_to_int16
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


@RULES.on("tfl.basic_lstm")
def _lower_basic_lstm(op: Operation) -> Sequence[Value]:
    """The last two results are LiteRT's scratch tensors: the concatenated inputs and the gate pre-activations."""
    x, output_state, weights, bias, cell_state = op.operands
    require(len(op.results) == 4, f"expected 4 results, got {len(op.results)}")
    concatenated = hlo.concatenate([get_storage(x), get_storage(output_state)], -1)
    output, cell, preactivations = (_build_integer_step if is_quantized(x) else _build_float_step)(
        concatenated, weights, bias, cell_state
    )
    update_state(output_state, output)
    update_state(cell_state, cell)
    return [
        cast_from_storage(new, old.element)
        for new, old in zip((output, cell, concatenated, preactivations), op.results, strict=True)
    ]


def _build_float_step(concatenated: Value, weights: Value, bias: Value, cell: Value) -> Sequence[Value]:
    preactivations = hlo.dot(concatenated, weights, ([-1], [1])) + bias
    input_gate, cell_gate, forget_gate, output_gate = map(
        hlo.apply_op, ("logistic", "tanh", "logistic", "logistic"), split_last_axis(preactivations, 4)
    )
    cell = input_gate * cell_gate + forget_gate * cell
    return output_gate * hlo.apply_op("tanh", cell), cell, preactivations


def _build_integer_step(concatenated: Value, weights: Value, bias: Value, cell: Value) -> Sequence[Value]:
    """Inputs and outputs are uint8 over [-1, 1), and the cell state has 4 integer bits."""
    is_supported = (concatenated.scalar, cell.scalar) == (U8, I16) and get_exact_log2(
        get_quantized_type(cell).scale
    ) == -11
    require(
        is_supported,
        f"expected uint8 with an int16 cell whose scale is 2**-11, got {concatenated.element} and {cell.element}",
    )

    def multiply_q0(x: Value, y: Value) -> Value:
        return (x * y + (1 << 14)) >> 15

    accumulators = hlo.dot(
        concatenated,
        get_storage(weights),
        ([-1], [1]),
        result_element=I32,
        zero_points=(128, get_quantized_type(weights).zero_point),
    )
    preactivations = saturate_to_int16(
        rescale_upward(accumulators + get_storage(bias), quantize_multiplier(4096 * get_quantized_type(bias).scale))
    )
    input_gate, cell_gate, forget_gate, output_gate = split_last_axis(preactivations, 4)
    update = shift_right_rounding(multiply_q0(lookup_logistic(input_gate), lookup_tanh(cell_gate)), 4)
    cell = saturate_to_int16(update + multiply_q0(lookup_logistic(forget_gate), hlo.convert(get_storage(cell), I32)))
    output = multiply_q0(lookup_logistic(output_gate), lookup_tanh(saturate_to_int16(hlo.convert(cell, I32) << 1)))
    return hlo.convert(hlo.clamp(shift_right_rounding(output, 8) + 128, 0, 255), U8), cell, preactivations
