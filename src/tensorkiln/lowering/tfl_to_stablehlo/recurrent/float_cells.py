"""The RNN and LSTM cells on floats, with float or quantized weights."""

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tfl_to_stablehlo.common import apply_activation
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.cell import (
    Cell,
    Operands,
    create_linear_map,
    get_float_weights,
    get_gate_names,
    split_last_axis,
)

EPSILON = 1e-8  # added to the variance in layer normalization


def create_rnn_cell(op: Operation, operands: Operands) -> Cell:
    input_projection = create_linear_map(operands["weights"])(operands["x"]) + operands["bias"]
    if "aux" in operands:
        input_projection += create_linear_map(operands["aux_weights"])(operands["aux"])
    project_state, function = create_linear_map(operands["recurrent_weights"]), op["fused_activation_function"]
    return Cell(
        input_projection,
        [operands["state"]],
        lambda step_input, state: [apply_activation(step_input + project_state(state), function)],
    )


def create_lstm_cell(op: Operation, operands: Operands) -> Cell:
    gates, is_normalized = get_gate_names(operands), "forget_layer_norm" in operands
    function = op["fused_activation_function"]

    def get_gate_operands(pattern: str) -> list[Value]:
        return [operands[pattern.format(gate)] for gate in gates]

    input_projection = create_linear_map(*get_gate_operands("input_to_{}"))(operands["x"])
    if not is_normalized:
        input_projection += hlo.concatenate(get_gate_operands("{}_bias"), 0)
    if "aux" in operands:
        input_projection += create_linear_map(*get_gate_operands("aux_to_{}"))(operands["aux"])
    project_state = create_linear_map(*get_gate_operands("recurrent_to_{}"))
    project = create_linear_map(operands["projection_weights"]) if "projection_weights" in operands else None

    def build_step(step_input: Value, output: Value, cell: Value) -> list[Value]:
        preactivations = dict(zip(gates, split_last_axis(step_input + project_state(output), len(gates)), strict=True))

        def build_gate(name: str, peephole_input: Value) -> Value:
            preactivation = preactivations[name]
            if f"cell_to_{name}" in operands:
                preactivation += get_float_weights(operands[f"cell_to_{name}"]) * peephole_input
            if is_normalized:
                preactivation = (
                    _normalize_layer(preactivation) * operands[f"{name}_layer_norm"] + operands[f"{name}_bias"]
                )
            return (
                apply_activation(preactivation, function) if name == "cell" else hlo.apply_op("logistic", preactivation)
            )

        forget_gate = build_gate("forget", cell)
        input_gate = build_gate("input", cell) if "input" in gates else 1 - forget_gate
        cell = _clip_symmetric(forget_gate * cell + input_gate * build_gate("cell", cell), op["cell_clip"])
        output = build_gate("output", cell) * apply_activation(cell, function)
        if project:
            output = project(output) + operands["projection_bias"] if "projection_bias" in operands else project(output)
            output = _clip_symmetric(output, op["proj_clip"])
        return [output, cell]

    return Cell(input_projection, [operands["output_state"], operands["cell_state"]], build_step)


def _normalize_layer(x: Value) -> Value:
    deviations = x - hlo.reduce(x, [-1], keep_axes=True) / x.shape[-1]
    variances = hlo.reduce(deviations * deviations, [-1], keep_axes=True) / x.shape[-1]
    return deviations * hlo.apply_op("rsqrt", variances + EPSILON)


def _clip_symmetric(x: Value, limit: float) -> Value:
    return hlo.clamp(x, -limit, limit) if limit > 0 else x
