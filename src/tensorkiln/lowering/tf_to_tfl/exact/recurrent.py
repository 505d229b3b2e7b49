"""The fused recurrent cells."""

from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import add, build_op, mul, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tf_to_tfl.exact.basics import check_range
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _build_dense(x: Value, state: Value, weights: Value, bias: Value) -> Value:
    return add(lite.matmul(lite.concatenate([x, state], 1), weights), bias)


@RULES.op("GRUBlockCell")
def _lower_gru_cell(op: Operation, x: Value, state: Value, *parameters: Value) -> Results:
    gate_weights, weights, gate_bias, bias = parameters
    reset, update = lite.split(build_op("logistic", _build_dense(x, state, gate_weights, gate_bias)), 1, 2)
    candidate = build_op("tanh", _build_dense(x, mul(state, reset), weights, bias))
    return reset, update, candidate, add(mul(update, sub(state, candidate)), candidate)


@RULES.op("LSTMBlockCell")
def _lower_lstm_cell(
    op: Operation, x: Value, cell: Value, state: Value, weights: Value, *parameters: Value
) -> list[Value]:
    *peepholes, bias = parameters
    order = "ifco" if op.name == "tf.BlockLSTMV2" else "icfo"
    preactivations = dict(zip(order, lite.split(_build_dense(x, state, weights, bias), 1, 4), strict=True))
    if op["forget_bias"]:
        preactivations["f"] = add(preactivations["f"], op["forget_bias"])

    def build_gate(name: str, cell_state: Value) -> Value:
        peephole = peepholes["ifo".index(name)]
        return build_op(
            "logistic",
            add(preactivations[name], mul(cell_state, peephole)) if op["use_peephole"] else preactivations[name],
        )

    input_gate, forget_gate, candidate = (
        build_gate("i", cell),
        build_gate("f", cell),
        build_op("tanh", preactivations["c"]),
    )
    cell = add(mul(candidate, input_gate), mul(cell, forget_gate))
    cell = lite.clamp(cell, -op["cell_clip"], op["cell_clip"]) if op["cell_clip"] > 0 else cell
    output_gate, cell_output = build_gate("o", cell), build_op("tanh", cell)
    return [input_gate, cell, forget_gate, output_gate, candidate, cell_output, mul(cell_output, output_gate)]


@RULES.op("BlockLSTM BlockLSTMV2")
def _lower_lstm(op: Operation, length: Value, x: Value, cell: Value, state: Value, *parameters: Value) -> Results:
    """Accumulates only the results that are used. Time steps from `length` on are zero."""
    check_range(length, add(lite.index(lite.get_extent(x, 0)), 1), f"seq_len_max at {op.location} is out of range")
    recorded = [index for index, result in enumerate(op.results) if result.users]
    zeros = lite.fill([lite.get_extent(x, 0), *lite.get_extents(cell)], 0, x.scalar)

    def build_body(step: Value, cell: Value, state: Value, *records: Value) -> list[Value]:
        results = _lower_lstm_cell(op, lite.take(x, step, 0), cell, state, *parameters)
        rows = [lite.expand_dims(results[index], 0) for index in recorded]
        start = lite.vector([step, 0, 0])
        written = [build_op("dynamic_update_slice", *pair, start) for pair in zip(records, rows, strict=True)]
        return [results[1], results[-1], *written]

    carried = lite.counted_loop(length, [cell, state, *[zeros] * len(recorded)], build_body)
    records = dict(zip(recorded, carried[2:], strict=True))
    return [records.get(index, zeros) for index in range(len(op.results))]
