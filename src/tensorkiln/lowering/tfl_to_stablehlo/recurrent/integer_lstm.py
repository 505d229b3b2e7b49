"""The LSTM cell with int8 inputs and outputs and int16 gates.

Qm is a 16-bit number with m integer bits: a gate's pre-activation is in Q3, and the gate is in Q0.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I8, I16, I32, I64, Array
from tensorkiln.lowering.tfl_to_stablehlo.common import get_storage
from tensorkiln.lowering.tfl_to_stablehlo.quantized import elementary
from tensorkiln.lowering.tfl_to_stablehlo.quantized.fixed import (
    Factor,
    get_exact_log2,
    quantize_multiplier,
    rescale,
    rescale_upward,
    shift_right_rounding,
)
from tensorkiln.lowering.tfl_to_stablehlo.quantized.values import get_quantized_type, get_scale, get_scale_32
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.cell import (
    Cell,
    Operands,
    get_gate_names,
    get_time_axis,
    split_last_axis,
)

Q3 = np.float32(2**-12)

# The range of cell scale exponents for which LiteRT implements tanh. The converter also emits others; LiteRT then
# uses the stale contents of the tanh's output buffer, which is the input gate.
TANH_EXPONENT_RANGE = -15, -9


@functools.cache
def _build_table(function: Callable[[Array, int], Array], integer_bits: int) -> Array:
    return function(np.arange(-32768, 32768, dtype=np.int32), integer_bits).astype(np.int16)


def lookup_logistic(x: Value) -> Value:
    return hlo.convert(hlo.lookup(x, _build_table(elementary.compute_logistic_16, 3)), I32)


def lookup_tanh(x: Value, integer_bits: int = 3) -> Value:
    return hlo.convert(hlo.lookup(x, _build_table(elementary.compute_tanh_16, integer_bits)), I32)


def saturate_to_int16(x: Value) -> Value:
    return hlo.convert(hlo.clamp(x, *I16.limits), I16)


def _widen_to_int32(x: Value) -> Value:
    return hlo.convert(get_storage(x), I32)


def create_integer_lstm_cell(op: Operation, operands: Operands) -> Cell:
    if op.attributes.get(tfl.INTERMEDIATES[-1]) is None:
        raise op.make_unsupported_error("an integer LSTM without exactly five intermediate tensors")
    x, output_state, cell_state = operands["x"], operands["output_state"], operands["cell_state"]
    require(
        (x.scalar, output_state.scalar, cell_state.scalar) == (I8, I8, I16),
        f"expected int8 with an int16 cell, got {x.scalar}, {output_state.scalar} and {cell_state.scalar}",
    )
    gates, is_normalized = get_gate_names(operands), "forget_layer_norm" in operands
    exponent, (min_exponent, max_exponent) = (
        get_exact_log2(get_quantized_type(cell_state).scale) or 0,
        (-30, -1) if "input" in gates else TANH_EXPONENT_RANGE,
    )
    require(
        min_exponent <= exponent <= max_exponent,
        f"the cell's scale must be a power of two from 2**{min_exponent} to 2**{max_exponent}",
    )
    scales = {gate: get_scale_32(op[f"input_to_{gate}_intermediate"]) if is_normalized else Q3 for gate in gates}

    def create_gate_projection(source: Value, kind: str, biases: Sequence[Value] = ()) -> Callable[[Value], Value]:
        matrices = [operands[f"{kind}_to_{gate}"] for gate in gates]
        ratios = [
            get_scale_32(matrix) * get_scale_32(source) / scales[gate]
            for matrix, gate in zip(matrices, gates, strict=True)
        ]
        return _create_affine_map(matrices, biases, get_quantized_type(source).zero_point, ratios)

    biases = [] if is_normalized else [operands[f"{gate}_bias"] for gate in gates]
    input_projection = saturate_to_int16(create_gate_projection(x, "input", biases)(get_storage(x)))
    project_state, build_output = create_gate_projection(output_state, "recurrent"), _create_output_stage(op, operands)
    limit = _quantize_limit(op["cell_clip"], cell_state)

    def build_step(step_input: Value, output: Value, cell: Value) -> list[Value]:
        preactivations = dict(
            zip(
                gates,
                split_last_axis(saturate_to_int16(project_state(output) + _widen_to_int32(step_input)), len(gates)),
                strict=True,
            )
        )

        def build_gate(name: str, peephole_input: Value) -> Value:
            total = preactivations[name]
            if weights := operands.get(f"cell_to_{name}"):
                rescale_factor = quantize_multiplier(
                    np.float32(2.0**exponent * get_scale(weights) / float(scales[name]))
                )
                total = saturate_to_int16(
                    _widen_to_int32(total)
                    + _build_peephole(op, _widen_to_int32(weights), _widen_to_int32(peephole_input), rescale_factor)
                )
            if is_normalized:
                total = _normalize_layer(total, operands[f"{name}_layer_norm"], operands[f"{name}_bias"])
            return lookup_tanh(total) if name == "cell" else lookup_logistic(total)

        forget_gate = build_gate("forget", cell)
        input_gate = build_gate("input", cell) if "input" in gates else 32767 - forget_gate
        update = shift_right_rounding(input_gate * build_gate("cell", cell), 30 + exponent)
        update = (
            _widen_to_int32(hlo.convert(update, I16)) if exponent < -15 else update
        )  # it can exceed 16 bits, and wraps
        total = shift_right_rounding(forget_gate * _widen_to_int32(cell), 15) + update
        cell = hlo.convert(hlo.clamp(total, -limit, limit), I16) if limit else saturate_to_int16(total)
        cell_activation = (
            lookup_tanh(cell, 15 + exponent)
            if TANH_EXPONENT_RANGE[0] <= exponent <= TANH_EXPONENT_RANGE[1]
            else input_gate
        )
        return [build_output(build_gate("output", cell) * cell_activation), cell]

    return Cell(input_projection, [output_state, cell_state], build_step)


def _create_affine_map(
    matrices: Sequence[Value], biases: Sequence[Value], zero_point: int, ratios: Sequence[np.float32]
) -> Callable[[Value], Value]:
    """Returns a function that concatenates the rescaled products with the (output, input) `matrices`."""
    require(
        all(matrix.rank == 2 and matrix.scalar is I8 for matrix in matrices),
        f"weights must be int8 matrices, got {[(matrix.shape, matrix.scalar) for matrix in matrices]}",
    )
    concatenated = hlo.concatenate([get_storage(matrix) for matrix in matrices], 0)
    rescale_factor = quantize_multiplier(np.repeat(ratios, [matrix.shape[0] for matrix in matrices]))

    def apply_affine_map(x: Value) -> Value:
        total = hlo.dot(x, concatenated, ([-1], [1]), result_element=I32, zero_points=(zero_point, 0))
        return rescale(
            total + hlo.concatenate([_widen_to_int32(bias) for bias in biases], 0) if biases else total, rescale_factor
        )

    return apply_affine_map


def _create_output_stage(op: Operation, operands: Operands) -> Callable[[Value], Value]:
    """Returns a function that maps the product of two Q0 numbers to the cell's output."""
    hidden, state = get_quantized_type(op[tfl.INTERMEDIATES[-1]]), operands["output_state"]

    def quantize_hidden(product: Value, zero_point: int = hidden.zero_point) -> Value:
        quantized = rescale(product, quantize_multiplier(np.float32(2.0**-30 / get_scale(hidden))))
        return hlo.convert(hlo.clamp(quantized + zero_point, *I8.limits), I8)

    if (weights := operands.get("projection_weights")) is None:
        return quantize_hidden
    biases = [operands["projection_bias"]] if "projection_bias" in operands else []
    project = _create_affine_map(
        [weights], biases, -hidden.zero_point, [get_scale_32(weights) * get_scale_32(hidden) / get_scale_32(state)]
    )
    limit = _quantize_limit(op["proj_clip"], op.result)

    def project_output(product: Value) -> Value:
        quantized = (
            project(quantize_hidden(product, -hidden.zero_point)) + get_quantized_type(state).zero_point
        )  # negated, as in LiteRT
        return hlo.convert(hlo.clamp(quantized, *((-limit, limit) if limit else I8.limits)), I8)

    return project_output


def _quantize_limit(clip: float, value: Value) -> int:
    """Returns `clip` in the scale of `value`. 0 means no limit."""
    return int(min(np.float32(clip) / get_scale_32(value), value.scalar.limits[1])) if clip > 0 else 0


def _build_peephole(op: Operation, weights: Value, cell: Value, rescale_factor: Factor) -> Value:
    """As in LiteRT, the rows of a batch are assumed to have the output size, which is true without a projection."""
    output_size, batch_size = Operands(op)["recurrent_to_cell"].shape[1], 1 if get_time_axis(op) else cell.shape[0]
    groups = hlo.reshape(cell, (-1, batch_size * cell.shape[1]))
    rows = hlo.reshape(hlo.slice_axis(groups, 1, 0, batch_size * output_size), (-1, output_size))
    products = rows * hlo.slice_axis(weights, 0, 0, output_size)
    is_vectorized = hlo.iota((output_size,), 0) < output_size - output_size % 16
    products = hlo.select(is_vectorized, rescale_upward(products, rescale_factor), rescale(products, rescale_factor))
    products = hlo.reshape(products, (-1, batch_size * output_size))
    return hlo.reshape(hlo.pad(products, [(0, 0), (0, groups.shape[1] - products.shape[1])]), cell.shape)


def _normalize_layer(x: Value, weights: Value, bias: Value) -> Value:
    """Layer normalization, with 10 more bits for the mean and the normalized values."""
    count, quantized = x.shape[-1], hlo.convert(x, I64)
    means = hlo.reduce(quantized, [-1], keep_axes=True) * 1024 / count
    squares = hlo.reduce(quantized * quantized, [-1], keep_axes=True) * (2**20 // count)
    variances = hlo.convert((squares - means * means) >> 20, I32)
    variances = hlo.select(variances < 1, int(np.clip(10000 * get_scale_32(weights), 1, 2**30)), variances)
    normalized = rescale(
        (_widen_to_int32(x) << 10) - hlo.convert(means, I32), elementary.compute_inverse_sqrt(variances)
    )
    multiplier, shift = quantize_multiplier(get_quantized_type(weights).scale)
    return saturate_to_int16(
        rescale(
            shift_right_rounding(normalized * _widen_to_int32(weights) + _widen_to_int32(bias), 10),
            Factor(multiplier, shift + 12),
        )
    )
