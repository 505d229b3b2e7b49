"""One library runs a recurrent model at all lengths up to its capacity, with any layers around the loop."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.tflite import (
    Graph,
    Spec,
    add_counted_loop,
    check_lengths,
    create_reference_interpreter,
    generate_input,
    run_interpreter,
)

import tensorkiln
from tensorkiln import lite

I8, I32 = np.int8, np.int32
BATCH, WIDTH = 3, 16
SEQUENCE = Spec(shape=(BATCH, None, WIDTH))


def create_weights(graph, *shape):
    return graph.constant(np.random.default_rng(shape).normal(0, 0.2, shape), np.float32)


def emit_extent(graph, x, axis):
    shape = graph.op("SHAPE", [x], Spec(I32, shape=(3,)), out_type=2)
    return graph.op("GATHER", [shape, graph.constant(axis)], Spec(I32))


def pack_vector(graph, *entries):
    """Pack `entries` into a vector. An entry that is a list becomes a constant."""
    scalars = [graph.constant(*entry) if isinstance(entry, list) else entry for entry in entries]
    return graph.op("PACK", scalars, Spec(I32, shape=(len(scalars),)), values_count=len(scalars))


def emit_reshape(graph, x, *shape):
    return graph.op("RESHAPE", [x, graph.constant(shape)], Spec(shape=tuple(None if n < 0 else n for n in shape)))


def emit_rnn(graph, x):
    """A simple RNN with its outputs in a list, as converters write it."""

    def emit_step(body, index, inputs, outputs, state):
        step_input = body.op("GATHER", [inputs, index])
        terms = [
            body.op("FULLY_CONNECTED", [item, create_weights(body, WIDTH, WIDTH), None]) for item in (step_input, state)
        ]
        state = body.op("TANH", [body.op("ADD", terms)])
        head = body.op("SLICE", [outputs, body.constant([0, 0, 0]), pack_vector(body, index, [-1], [-1])])
        next_index = body.op("ADD", [index, body.constant(1)], Spec(I32))
        tail = body.op("SLICE", [outputs, pack_vector(body, next_index, [0], [0]), body.constant([-1, -1, -1])])
        return [inputs, body.op("CONCATENATION", [head, emit_reshape(body, state, 1, BATCH, WIDTH), tail]), state]

    length, steps = emit_extent(graph, x, 1), graph.op("TRANSPOSE", [x, graph.constant([1, 0, 2])])
    empty = graph.op("FILL", [pack_vector(graph, length, [BATCH], [WIDTH]), graph.constant(0.0)])
    state, time_major_shape = graph.constant(np.zeros((BATCH, WIDTH), np.float32)), (None, BATCH, WIDTH)
    _, outputs, _ = add_counted_loop(
        graph, length, {steps: time_major_shape, empty: time_major_shape, state: (BATCH, WIDTH)}, emit_step
    )
    return graph.op("TRANSPOSE", [outputs, graph.constant([1, 0, 2])], SEQUENCE)


def emit_slice(graph, x, begin, end, stride=1, **masks):
    bounds = [graph.constant([0, item]) for item in (begin or 0, end or 0)]
    masks |= {"begin_mask": 1 + 2 * (begin is None), "end_mask": 1 + 2 * (end is None)}
    return graph.op("STRIDED_SLICE", [x, *bounds, graph.constant([1, stride])], **masks)


def emit_convolution(graph, x, stride=1, padding="SAME", batch=BATCH):
    operands = [
        emit_reshape(graph, x, batch, 1, -1, WIDTH),
        create_weights(graph, WIDTH, 1, 4, WIDTH),
        create_weights(graph, WIDTH),
    ]
    options = {"stride_h": 1, "stride_w": stride, "dilation_h_factor": 1, "dilation_w_factor": 1, "padding": padding}
    return emit_reshape(graph, graph.op("CONV_2D", operands, **options), batch, -1, WIDTH)


def emit_dilated_convolution(graph, x):
    parity = graph.op("FLOOR_MOD", [emit_extent(graph, x, 1), graph.constant(2)], Spec(I32))
    paddings = [
        graph.op("RESHAPE", [pack_vector(graph, [low], parity), graph.constant([1, 2])], Spec(I32, shape=(1, 2)))
        for low in (6, 0)
    ]
    phases = graph.op("SPACE_TO_BATCH_ND", [x, graph.constant([2]), paddings[0]])
    y = emit_convolution(graph, phases, padding="VALID", batch=2 * BATCH)
    return graph.op("BATCH_TO_SPACE_ND", [y, graph.constant([2]), paddings[1]])


def emit_dense(graph, x):
    y = graph.op("FULLY_CONNECTED", [emit_reshape(graph, x, -1, WIDTH), create_weights(graph, 5, WIDTH), None])
    return graph.op("RESHAPE", [y, pack_vector(graph, [-1], emit_extent(graph, x, 1), [5])])


def emit_shift(graph, x):
    """The padded length grows by one, which must not affect the width that the reshape infers."""
    y = graph.op("CONCATENATION", [create_weights(graph, BATCH, 1, WIDTH), emit_slice(graph, x, None, -1)], axis=1)
    return graph.op("RESHAPE", [y, pack_vector(graph, [BATCH], emit_extent(graph, x, 1), [-1])])


def gather_last_steps(graph, x):
    rows = graph.op("SUB", [emit_extent(graph, x, 1), graph.constant([1, 2, 1])], Spec(I32))
    return graph.op("GATHER", [x, rows], axis=1, batch_dims=1)


def subtract_first_step(graph, x):
    return graph.op(
        "SUB",
        [x, graph.op("TILE", [emit_slice(graph, x, None, 1), pack_vector(graph, [1], emit_extent(graph, x, 1), [1])])],
    )


def emit_pad_slice_loop(graph, x):
    """100 iterations of a loop that pads the length axis and slices the padding off."""

    def emit_step(body, _, value):
        return [emit_slice(body, body.op("PAD", [value, body.constant([[0, 0], [0, 3], [0, 0]])]), None, -3)]

    (y,) = add_counted_loop(graph, graph.constant(100), {x: SEQUENCE.shape}, emit_step)
    return graph.op("TANH", [y])


def emit_branch(graph, x):
    branches = [graph.add_subgraph(), graph.add_subgraph()]
    then_index, else_index = (
        subgraph.set_outputs([subgraph.op(name, [subgraph.input(SEQUENCE.shape)])])
        for subgraph, name in zip(branches, ("NEG", "ABS"), strict=True)
    )
    is_long = graph.op("GREATER", [emit_extent(graph, x, 1), graph.constant(10)], Spec(bool))
    return graph.op(
        "NEG", [graph.op("IF", [is_long, x], then_subgraph_index=then_index, else_subgraph_index=else_index)]
    )


def emit_attention(graph, x):
    scores = graph.op("BATCH_MATMUL", [create_weights(graph, 1, WIDTH), x], adj_y=True)
    return graph.op("BATCH_MATMUL", [graph.op("SOFTMAX", [scores], beta=1.0), x])


def make_quantized_layer(name, result, *constants, **options):
    def emit_layer(graph, x):
        steps = graph.op("QUANTIZE", [graph.op("TRANSPOSE", [x, graph.constant([0, 2, 1])])], Spec(I8, 0.0625, 5))
        return graph.op(name, [steps, *map(graph.constant, constants)], result, **options)

    return emit_layer


BEFORE = {
    "strided convolution": lambda graph, x: emit_convolution(graph, emit_convolution(graph, x), stride=3),
    "dilated convolution": emit_dilated_convolution,
    "reversal": lambda graph, x: graph.op("REVERSE_V2", [x, graph.constant([1])]),
    "padding": lambda graph, x: graph.op("PAD", [x, graph.constant([[0, 0], [2, 1], [0, 0]])]),
    "every other step": lambda graph, x: emit_slice(graph, x, -1, None, -2),
}
AFTER = {
    "dense": emit_dense,
    "shifted": emit_shift,
    "last step per sequence": gather_last_steps,
    "repeated": subtract_first_step,
    "smoothed": emit_pad_slice_loop,
    "branch": emit_branch,
    "slice of length one at run time": lambda graph, x: graph.op("MUL", [x, emit_slice(graph, x, 1, None, 1000)]),
    "attention": emit_attention,
    "mean": lambda graph, x: graph.op("MEAN", [x, graph.constant([1])]),
    "last step": lambda graph, x: emit_slice(graph, x, -1, None, shrink_axis_mask=2),
    "one step broadcast": lambda graph, x: graph.op("MUL", [x, emit_slice(graph, x, -1, None)]),
    "differences": lambda graph, x: graph.op("SUB", [emit_slice(graph, x, 1, None), emit_slice(graph, x, None, -1)]),
    "all steps as rows": lambda graph, x: emit_reshape(graph, x, -1, WIDTH // 2),
}
BESIDE = {
    "mean": make_quantized_layer("MEAN", Spec(I8, 0.03, -7), [2]),
    "softmax": make_quantized_layer("SOFTMAX", Spec(I8, 1 / 256, -128), beta=1.0),
}


def build_model(before=None, after=None, beside=None):
    graph = Graph()
    x = graph.input(SEQUENCE.shape)
    y = emit_rnn(graph, before(graph, x) if before else x)
    return graph.build([after(graph, y) if after else y, *([beside(graph, x)] if beside else [])])


@pytest.mark.parametrize(
    ("position", "name"),
    [
        (position, name)
        for position, layers in {"before": BEFORE, "after": AFTER, "beside": BESIDE}.items()
        for name in layers
    ],
)
def test_layers_around_a_loop(position, name):
    layer = {"before": BEFORE, "after": AFTER, "beside": BESIDE}[position][name]
    capacities = (16, 64, 256) if name in ("attention", "mean", "softmax", "shifted") else (256,)
    check_lengths(build_model(**{position: layer}), 1, (256, 2, 37, 12, 3), compilations=len(capacities))


def test_a_longer_sequence_and_a_single_step_are_compiled_separately():
    check_lengths(build_model(), 1, (9, 257, 1, 1024, 10), compilations=3)


def test_a_layer_that_needs_a_static_length_is_specialized():
    def emit_self_attention(graph, x):
        return graph.op("BATCH_MATMUL", [x, x], adj_y=True)

    check_lengths(build_model(after=emit_self_attention), 1, (4, 5), compilations=2)


def test_concurrent_calls_with_different_lengths_compile_once(cache):
    content, rng = build_model(after=emit_dense), np.random.default_rng(0)
    loaded, inputs = tensorkiln.load(content), [generate_input((BATCH, n, WIDTH), "f", rng) for n in range(2, 102)]
    loaded(np.full((BATCH, 200, WIDTH), np.nan, "f"))  # leaves NaN in the padding of the buffers
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(loaded, inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_outputs_equal(
            list(result.values()), run_interpreter(create_reference_interpreter(content), [[x]])[0], tolerance=1e-5
        )
    assert_outputs_equal(list(pickle.loads(pickle.dumps(loaded))(inputs[7]).values()), list(results[7].values()), 0)
    assert len(list(cache.glob("*.so"))) == 1


def test_a_length_passed_to_load_is_static():
    content = build_model()
    (name,) = [info.name for info in tensorkiln.load(content).inputs]
    assert tensorkiln.load(content, shapes={name: (BATCH, 7, WIDTH)}).outputs[0].shape == (BATCH, 7, WIDTH)


def test_an_incompatible_length_is_an_error():
    loaded = tensorkiln.load(build_model(after=lambda graph, x: emit_reshape(graph, x, BATCH, -1, 3 * WIDTH)))
    assert next(iter(loaded(np.ones((BATCH, 255, WIDTH), "f")).values())).shape == (BATCH, 85, 3 * WIDTH)
    with pytest.raises(tensorkiln.InputError, match="the number of elements changes"):
        loaded(np.ones((BATCH, 7, WIDTH), "f"))


def test_a_mean_does_not_overflow_for_the_capacity():
    content = build_model(beside=lambda graph, x: graph.op("MEAN", [x, graph.constant([1])]))
    _, mean = tensorkiln.load(content)(np.full((BATCH, 2, WIDTH), -1e38, "f")).values()
    assert (mean == np.float32(-1e38)).all()


def test_a_rejected_length_does_not_modify_the_state():
    graph = Graph()
    matrices = [create_weights(graph, WIDTH, WIDTH), create_weights(graph, WIDTH, WIDTH), create_weights(graph, WIDTH)]
    operands = [graph.input(SEQUENCE.shape), *matrices, graph.variable((BATCH, WIDTH))]
    y = graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, fused_activation_function="TANH")
    content, x = graph.build([emit_slice(graph, y, 3, 4, shrink_axis_mask=2)]), np.ones((BATCH, 4, WIDTH), "f")
    loaded = tensorkiln.load(content)
    with pytest.raises(tensorkiln.InputError, match="bad index"):
        loaded(x[:, :3])
    assert_outputs_equal(list(loaded(x).values()), list(tensorkiln.load(content)(x).values()), 0)


def test_intermediate_tensors_have_the_current_length():
    content = build_model(after=emit_dense)
    interpreter = lite.Interpreter(model_content=content, experimental_preserve_all_tensors=True)
    reference = create_reference_interpreter(content, experimental_preserve_all_tensors=True)
    for length in (9, 4):
        for runner in (interpreter, reference):
            run_interpreter(runner, [[np.ones((BATCH, length, WIDTH), "f")]])
        ops = [
            op for op in interpreter._get_ops_details() if op["op_name"] != "WHILE"
        ]  # LiteRT skips its unused results
        indices = [index for op in ops for index in op["outputs"]]
        assert_outputs_equal(
            list(map(interpreter.get_tensor, indices)), list(map(reference.get_tensor, indices)), tolerance=1e-5
        )


def test_valid_convolution_on_too_few_run_time_steps_is_an_error():
    loaded = tensorkiln.load(build_model(before=lambda graph, x: emit_convolution(graph, x, padding="VALID")))
    (result,) = loaded(np.ones((BATCH, 4, WIDTH), np.float32)).values()
    assert result.shape == (BATCH, 1, WIDTH)
    with pytest.raises(tensorkiln.InputError, match="too few steps for a window of 4"):
        loaded(np.ones((BATCH, 3, WIDTH), np.float32))
