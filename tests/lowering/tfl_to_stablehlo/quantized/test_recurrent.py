"""Recurrent layers against LiteRT's reference kernels, over several calls to exercise their state."""

import numpy as np
import pytest
from support.hybrid import check_accuracy
from support.quantized import choose_one, sample_extents, sample_quantization
from support.tflite import Graph, Spec, check_lengths, check_native, generate_input, lower_first_subgraph

from tensorkiln.errors import ModelError

I8, U8, I16, I32, F32 = np.int8, np.uint8, np.int16, np.int32, np.float32
pytestmark = pytest.mark.usefixtures("cpu")
GATES = ("input", "forget", "cell", "output")
KINDS = ("float", "hybrid")
FLOAT_TOLERANCE = 2e-5


def check_sequence(content, options, calls, kind="integer"):
    """Compare `content` with LiteRT, also at other sequence lengths if the op takes a sequence."""
    if kind == "hybrid":
        check_accuracy(content, call_count=30)
        return
    check_native(content, calls=calls, tolerance=FLOAT_TOLERANCE)
    if "time_major" in options:
        check_lengths(content, int(not options["time_major"]), (13, 6), FLOAT_TOLERANCE)


def draw_bool(rng):
    return bool(rng.random() < 0.5)


def create_weights(graph, rng, kind, *shape, dtype=I8):
    if kind == "float":
        return graph.constant(rng.normal(0, 0.3, shape), F32)
    max_value = np.iinfo(dtype).max
    return graph.constant(rng.integers(-max_value, max_value, shape), dtype, scale=rng.uniform(0.2, 0.6) / max_value)


def draw_sequence_shape(rng, options, input_size):
    options["time_major"] = draw_bool(rng)
    batch, length = sample_extents(rng, 3, 5)
    return (length, batch, input_size) if options["time_major"] else (batch, length, input_size), batch


class Lstm:
    """An LSTM with a randomly chosen configuration."""

    def __init__(self, rng, kind):
        self.rng, self.kind = rng, kind
        self.gates, self.has_peepholes, self.has_projection = GATES[draw_bool(rng) :], draw_bool(rng), draw_bool(rng)
        self.input_size, self.cell_count = int(rng.integers(2, 12)), int(rng.integers(4, 40))
        self.output_size = int(rng.integers(2, self.cell_count + 1)) if self.has_projection else self.cell_count
        self.options = {
            "fused_activation_function": "TANH" if kind == "integer" else choose_one(rng, ["TANH", "TANH", "RELU6"]),
            "cell_clip": choose_one(rng, [0.0, 0.7]),
            "proj_clip": choose_one(rng, [0.0, 0.4]),
            "asymmetric_quantize_inputs": draw_bool(rng),
        }

    def create_per_gate(self, create_operand, gates=GATES):
        return [create_operand() if gate in self.gates else None for gate in gates]

    def create_matrices(self, graph, input_size):
        return self.create_per_gate(lambda: create_weights(graph, self.rng, self.kind, self.cell_count, input_size))

    def create_bias(self, graph, count):
        if self.kind == "integer":
            return graph.constant(self.rng.integers(-5000, 5000, count), I32, scale=1e-4)
        return create_weights(graph, self.rng, "float", count)

    def create_parameters(self, graph):
        def create_peephole():
            if self.has_peepholes and self.kind == "integer":  # coarse scale, so that rounding hits ties
                return graph.constant(self.rng.integers(-9, 9, self.cell_count), I16, scale=0.05)
            return create_weights(graph, self.rng, self.kind, self.cell_count) if self.has_peepholes else None

        projection = [None, None]
        if self.has_projection:
            projection[0] = create_weights(graph, self.rng, self.kind, self.output_size, self.cell_count)
            projection[1] = self.create_bias(graph, self.output_size) if draw_bool(self.rng) else None
        return [
            *self.create_matrices(graph, self.input_size),
            *self.create_matrices(graph, self.output_size),
            *self.create_per_gate(create_peephole, ("input", "forget", "output")),
            *self.create_per_gate(lambda: self.create_bias(graph, self.cell_count)),
            *projection,
        ]

    def create_states(self, graph, batch):
        return [graph.variable((batch, self.output_size)), graph.variable((batch, self.cell_count))]


def draw_unidirectional_shape(name, lstm):
    return ((3, lstm.input_size), 3) if name == "LSTM" else draw_sequence_shape(lstm.rng, lstm.options, lstm.input_size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_lstm(name, kind, rng):
    graph, lstm = Graph(), Lstm(rng, kind)
    shape, batch = draw_unidirectional_shape(name, lstm)
    norms = lstm.create_per_gate(lambda: create_weights(graph, rng, "float", lstm.cell_count)) if draw_bool(rng) else []
    operands = [graph.input(shape), *lstm.create_parameters(graph), *lstm.create_states(graph, batch), *norms]
    check_sequence(graph.build([graph.op(name, operands, **lstm.options)]), lstm.options, 3, kind)


def test_hybrid_lstm_with_dynamic_length(rng):
    """With asymmetric inputs LiteRT quantizes identically, except that a tie can shift an input by one level."""
    graph, lstm = Graph(), Lstm(rng, "hybrid")
    lstm.options["asymmetric_quantize_inputs"] = True
    shape, batch = draw_sequence_shape(rng, lstm.options, lstm.input_size)
    operands = [graph.input(shape), *lstm.create_parameters(graph), *lstm.create_states(graph, batch)]
    content = graph.build([graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, **lstm.options)])
    check_lengths(content, int(not lstm.options["time_major"]), (13, 6), tolerance=0.02)


def test_state_initialized_by_a_dequantize_persists(rng):
    graph, lstm = Graph(), Lstm(rng, "float")
    initial_states = [
        graph.constant(generate_input((3, width), np.float16, rng)) for width in (lstm.output_size, lstm.cell_count)
    ]
    states = [graph.op("DEQUANTIZE", [x], Spec(shape=tuple(graph.graph.tensors[x].shape))) for x in initial_states]
    for state in states:
        graph.graph.tensors[state].isVariable = True
    operands = [graph.input((3, lstm.input_size)), *lstm.create_parameters(graph), *states]
    check_native(graph.build([graph.op("LSTM", operands, **lstm.options)]), calls=3)


@pytest.mark.parametrize(
    ("name", "has_tanh"),
    [("LSTM", True), ("UNIDIRECTIONAL_SEQUENCE_LSTM", True), ("UNIDIRECTIONAL_SEQUENCE_LSTM", False)],
)
@pytest.mark.parametrize("is_normalized", [False, True])
def test_integer_lstm(name, has_tanh, is_normalized, rng):
    graph, lstm = Graph(), Lstm(rng, "integer")
    lstm.gates = lstm.gates if has_tanh else GATES
    shape, batch = draw_unidirectional_shape(name, lstm)
    output, hidden = (sample_quantization(rng, I8, 2, int(rng.integers(-20, 20))) for _ in range(2))
    exponent = rng.integers(-15, -8) if has_tanh else choose_one(rng, [-19, -16, -8, -7])
    cell = graph.variable((batch, lstm.cell_count), I16, scale=2.0**exponent)
    operands = [graph.input(shape, I8, **sample_quantization(rng, I8, 4)), *lstm.create_parameters(graph)]
    operands += [graph.variable((batch, lstm.output_size), I8, **output), cell]
    if is_normalized:
        operands += lstm.create_per_gate(lambda: create_weights(graph, rng, "integer", lstm.cell_count, dtype=I16))
    intermediates = [*(Spec(I16, rng.uniform(1e-4, 1e-3)) for _ in GATES), Spec(I8, **hidden)]
    result = graph.op(name, operands, Spec(I8, **output), intermediates=intermediates, **lstm.options)
    check_sequence(graph.build([result, cell]), lstm.options, 3)


def test_lstm_with_diagonal_recurrence(rng):
    graph, lstm = Graph(), Lstm(rng, "float")
    lstm.has_projection, lstm.output_size = False, lstm.cell_count
    shape, batch = draw_sequence_shape(rng, lstm.options, lstm.input_size)
    operands = [graph.input(shape), *lstm.create_parameters(graph), *lstm.create_states(graph, batch)]
    operands[5:9] = lstm.create_per_gate(lambda: create_weights(graph, rng, "float", lstm.cell_count))
    result = graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, diagonal_recurrent_tensors=True, **lstm.options)
    check_native(graph.build([result]), calls=2, tolerance=FLOAT_TOLERANCE)


def build_bidirectional_model(graph, rng, name, operands, options):
    """Avoids merged outputs for a batch-major LSTM, where LiteRT writes out of the bounds of its state."""
    results = [Spec()] if draw_bool(rng) and (options["time_major"] or "RNN" in name) else [Spec(), Spec()]
    options.update(merge_outputs=len(results) == 1, asymmetric_quantize_inputs=False)
    return graph.build(graph.op(name, operands, results, **options))


@pytest.mark.parametrize(
    ("aux", "kind"), [("none", "float"), ("both", "float"), ("backward", "float"), ("none", "hybrid")]
)
def test_bidirectional_lstm(aux, kind, rng):
    """LiteRT's hybrid kernel uses the wrong row sums, so it is an oracle only for a single symmetric input."""
    graph, lstm = Graph(), Lstm(rng, kind)
    shape, batch = draw_sequence_shape(rng, lstm.options, lstm.input_size)
    operands = [graph.input(shape), *lstm.create_parameters(graph), *lstm.create_parameters(graph)]
    operands += [
        *lstm.create_states(graph, batch),
        *lstm.create_states(graph, batch),
        None if aux == "none" else graph.input(shape),
    ]
    operands += (
        [*lstm.create_matrices(graph, lstm.input_size), *lstm.create_matrices(graph, lstm.input_size)]
        if aux == "both"
        else [None] * 8
    )
    content = build_bidirectional_model(graph, rng, "BIDIRECTIONAL_SEQUENCE_LSTM", operands, lstm.options)
    check_sequence(content, lstm.options, 2, kind)


def create_rnn_operands(graph, rng, kind, batch):
    matrices = [create_weights(graph, rng, kind, 7, input_size) for input_size in (5, 7)]
    return [*matrices, create_weights(graph, rng, "float", 7), graph.variable((batch, 7))]


def draw_rnn_options(rng):
    return {
        "fused_activation_function": choose_one(rng, ["TANH", "RELU", "NONE"]),
        "asymmetric_quantize_inputs": draw_bool(rng),
    }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"])
def test_rnn(name, kind, rng):
    graph, options = Graph(), draw_rnn_options(rng)
    shape, batch = ((2, 5), 2) if name == "RNN" else draw_sequence_shape(rng, options, 5)
    result = graph.op(name, [graph.input(shape), *create_rnn_operands(graph, rng, kind, batch)], **options)
    check_sequence(graph.build([result]), options, 3, kind)


@pytest.mark.parametrize("aux", ["none", "both", "backward"])
def test_bidirectional_rnn(aux, rng):
    """Float only: LiteRT's hybrid kernel can crash, so it cannot be the oracle."""
    graph, options, kind = Graph(), draw_rnn_options(rng), "float"
    shape, batch = draw_sequence_shape(rng, options, 5)
    if aux == "backward":  # LiteRT ignores the auxiliary input unless `time_major` is set
        options["time_major"], batch = True, shape[1]
    operands = [
        graph.input(shape),
        *create_rnn_operands(graph, rng, kind, batch),
        *create_rnn_operands(graph, rng, kind, batch),
    ]
    operands.append(None if aux == "none" else graph.input(shape))
    operands += [create_weights(graph, rng, kind, 7, 5) if aux == "both" else None for _ in range(2)]
    check_sequence(
        build_bidirectional_model(graph, rng, "BIDIRECTIONAL_SEQUENCE_RNN", operands, options), options, 2, kind
    )


@pytest.mark.parametrize("kind", KINDS)
def test_svdf(kind, rng):
    graph, (batch, rank, units, memory) = Graph(), sample_extents(rng, 3, 3, 6, 4)
    operands = [graph.input((batch, 9)), *(create_weights(graph, rng, kind, rank * units, n) for n in (9, memory))]
    operands += [create_weights(graph, rng, "float", units) if draw_bool(rng) else None]
    operands += [graph.variable((batch, memory * rank * units))]
    result = graph.op("SVDF", operands, rank=rank, **draw_rnn_options(rng))
    check_sequence(graph.build([result]), {}, 6, kind)


def test_integer_svdf(rng):
    graph, (batch, rank, units, memory) = Graph(), sample_extents(rng, 30, 3, 30, 4)
    state = graph.variable((batch, memory * rank * units), I16, **sample_quantization(rng, I16, 40))
    operands = [
        graph.input((batch, 9), I8, **sample_quantization(rng, I8, 4)),
        create_weights(graph, rng, "integer", rank * units, 9),
        create_weights(graph, rng, "integer", rank * units, memory, dtype=I16),
        graph.constant(rng.integers(-(10**7), 10**7, units), I32, scale=1e-8),
        state,
    ]
    result = graph.op(
        "SVDF", operands, Spec(I8, **sample_quantization(rng, I8, 8)), rank=rank, fused_activation_function="RELU"
    )
    check_native(graph.build([result, state]), calls=6)


def build_basic_lstm(graph, operands, results):
    results = graph.op("LSTM", operands, results, version=2, kernel_type="BASIC", fused_activation_function="TANH")
    return graph.build(results[:2])


def test_basic_lstm(rng):
    graph = Graph()
    operands = [graph.input((2, 5)), graph.variable((2, 3)), create_weights(graph, rng, "float", 12, 8)]
    operands += [create_weights(graph, rng, "float", 12), graph.variable((2, 3))]
    check_native(build_basic_lstm(graph, operands, [Spec()] * 4), calls=3)


def test_integer_basic_lstm(rng):
    graph, quantization = Graph(), {"scale": 1 / 128, "zero_point": 128}
    operands = [
        graph.input((40, 5), U8, **quantization),
        graph.input((40, 8), U8, **quantization),
        graph.constant(generate_input((32, 13), U8, rng), scale=0.01, zero_point=120),
        graph.constant(rng.integers(-9000, 9000, 32), I32, scale=0.01 / 128),
        graph.input((40, 8), I16, scale=2.0**-11),
    ]
    check_native(
        build_basic_lstm(
            graph,
            operands,
            [Spec(U8, **quantization), Spec(I16, 2.0**-11), Spec(U8, **quantization), Spec(I16, 2.0**-12)],
        )
    )


def test_the_error_names_a_missing_matrix():
    graph, lstm = Graph(), Lstm(np.random.default_rng(0), "float")
    operands = [graph.input((1, lstm.input_size)), *lstm.create_parameters(graph), *lstm.create_states(graph, 1)]
    operands[7] = None
    with pytest.raises(ModelError, match="recurrent_to_cell is missing"):
        lower_first_subgraph(graph.build([graph.op("LSTM", operands)]), [np.zeros((1, lstm.input_size), F32)])
