"""Single-step, unidirectional and bidirectional recurrent layers."""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of, bounded, common_use
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage, get_storage, is_quantized, update_state
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.cell import Cell, Operands, get_time_axis
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.float_cells import create_lstm_cell, create_rnn_cell
from tensorkiln.lowering.tfl_to_stablehlo.recurrent.integer_lstm import create_integer_lstm_cell
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


def _create_cell(op: Operation, operands: Operands) -> Cell:
    require(operands["x"].rank in (2, 3), f"expected a batch of vectors or of sequences, not {operands['x'].shape}")
    if "rnn" in op.name:
        return create_rnn_cell(op, operands)
    return (create_integer_lstm_cell if is_quantized(operands["x"]) else create_lstm_cell)(op, operands)


def _get_dynamic_length(op: Operation) -> Value | None:
    """Returns the sequence length if it is known only at run time, else None."""
    named = zip(op.definition.operands, map(bound_of, op.operands), strict=True)
    if not (bounds := {name: bound for name, bound in named if bound}):
        return None
    is_along_time = all(bound.padded_value.rank == 3 and bound.axis == get_time_axis(op) for bound in bounds.values())
    if bounds.keys() != {"x", "aux"} & Operands(op).keys() or not is_along_time:
        raise op.make_unsupported_error("an operand whose extent depends on the data")
    return common_use(op, bounds.values())


def _build_time_loop(cell: Cell, axis: int, dynamic_length: Value | None, backward: bool = False) -> Value:
    """Returns the output of every time step, and stores the final states."""
    input_projection = (
        cell.input_projection if cell.input_projection.rank == 3 else hlo.expand_dims(cell.input_projection, axis)
    )
    length, batch = dynamic_length or input_projection.shape[axis], input_projection.shape[1 - axis]
    states: Sequence[Value] = [hlo.reshape(get_storage(state), (batch, -1)) for state in cell.states]
    shape = (*input_projection.shape[:2], states[0].shape[1])

    def build_iteration(iteration: Value, outputs: Value, *states: Value) -> list[Value]:
        time = length - 1 - iteration if backward else iteration
        starts: list[Value | int] = [time if dimension == axis else 0 for dimension in range(3)]
        step_input = hlo.dynamic_slice(
            input_projection,
            starts,
            [1 if dimension == axis else n for dimension, n in enumerate(input_projection.shape)],
        )
        next_states = cell.step(hlo.reshape(step_input, (batch, input_projection.shape[2])), *states)
        return [hlo.dynamic_update_slice(outputs, hlo.expand_dims(next_states[0], axis), starts), *next_states]

    outputs = hlo.constant(0, states[0].scalar, shape)
    if dynamic_length:
        input_projection, outputs = (
            hlo.prefix(input_projection, axis, dynamic_length),
            hlo.prefix(outputs, axis, dynamic_length),
        )
    if length == 1:
        outputs = (states := cell.step(hlo.reshape(input_projection, (batch, input_projection.shape[2])), *states))[0]
    elif length:
        outputs, *states = hlo.counted_loop(length, [outputs, *states], build_iteration)
    for operand, state in zip(cell.states, states, strict=True):
        update_state(operand, state)
    return hlo.reshape(outputs, (*cell.input_projection.shape[:-1], shape[2]))


@RULES.on("tfl.rnn", "tfl.lstm", "tfl.unidirectional_sequence_rnn", "tfl.unidirectional_sequence_lstm")
def _lower_unidirectional(op: Operation) -> Value:
    axis, dynamic_length = get_time_axis(op), _get_dynamic_length(op)
    outputs = cast_from_storage(
        _build_time_loop(_create_cell(op, Operands(op)), axis, dynamic_length), op.result.element
    )
    return bounded(outputs, axis, dynamic_length) if dynamic_length else outputs


@RULES.on("tfl.bidirectional_sequence_rnn", "tfl.bidirectional_sequence_lstm")
def _lower_bidirectional(op: Operation) -> Sequence[Value]:
    """An auxiliary input with weights is an input of both directions. Without weights, it is the backward input."""
    forward, backward = Operands(op, "fw_"), Operands(op, "bw_")
    if "aux" in forward and not any(name.startswith("aux_") for name in forward):
        del forward["aux"]
        backward["x"] = backward.pop("aux")
    axis, dynamic_length = get_time_axis(op), _get_dynamic_length(op)
    outputs = [
        _build_time_loop(_create_cell(op, forward), axis, dynamic_length),
        _build_time_loop(_create_cell(op, backward), axis, dynamic_length, backward=True),
    ]
    outputs = [hlo.concatenate(outputs, -1)] if op["merge_outputs"] else outputs
    return [bounded(output, axis, dynamic_length) if dynamic_length else output for output in outputs]
