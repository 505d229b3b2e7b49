"""The same calls on tensorkiln's Interpreter and on LiteRT's return equal values, or raise the same exception type."""

import subprocess
import sys

import numpy as np
import pytest
from support.oracles import litert_interpreter as litert
from support.tflite import Graph, Spec, generate_input

from tensorkiln import lite


def sample_floats(*shape):
    return generate_input(shape, np.float32, np.random.default_rng(1))


def create_dense_model():
    """Tensors: 0 is the input, 1 the weights, 2 and 3 are intermediates, and 4 is the output."""
    graph = Graph()
    x = graph.input((None, 3))
    hidden = graph.op("FULLY_CONNECTED", [x, graph.constant(sample_floats(2, 3)), None], Spec(shape=(None, 2)))
    y = graph.op("QUANTIZE", [graph.op("TANH", [hidden], Spec(shape=(None, 2)))], Spec(np.int8, 0.1, -3, (None, 2)))
    graph.add_signature("serve", {"x": x}, {"y": y})
    return graph.build([y])


def create_recurrent_model():
    """Tensor 4 is the state."""
    graph = Graph()
    operands = [graph.input((1, 3)), *(graph.constant(sample_floats(*shape)) for shape in ((2, 3), (2, 2), (2,)))]
    y = graph.op("RNN", [*operands, graph.variable((1, 2))], Spec(shape=(1, 2)), fused_activation_function="TANH")
    return graph.build([y])


def create_counter_model():
    """Two signatures share a variable: one adds to it, and the other multiplies it."""
    add_graph = Graph()
    mul_graph, init_graph = add_graph.add_subgraph(), add_graph.add_subgraph()
    handles = [
        subgraph.op("VAR_HANDLE", [], Spec("resource"), shared_name="v")
        for subgraph in (add_graph, mul_graph, init_graph)
    ]
    init_graph.op("ASSIGN_VARIABLE", [handles[2], init_graph.constant([1.0, 2.0])], [])
    for graph, handle, name in ((add_graph, handles[0], "ADD"), (mul_graph, handles[1], "MUL")):
        graph.op("CALL_ONCE", [], [], init_subgraph_index=init_graph.index)
        old, x = graph.op("READ_VARIABLE", [handle], Spec(shape=(2,))), graph.input((2,))
        new = graph.op(name, [old, x], Spec(shape=(2,)))
        graph.op("ASSIGN_VARIABLE", [handle, new], [])
        graph.add_signature(name.lower(), {"x": x}, {"old": old, "new": new})
        graph.set_outputs([old, new])
    return add_graph.build(add_graph.graph.outputs)


def create_data_dependent_model():
    """The first output's shape is an input's value, and the second's depends on an input's nonzero count."""
    graph = Graph()
    shape, x = graph.input((2,), np.int32), graph.input((3,))
    gathered = graph.op("GATHER", [x, graph.op("ARG_MAX", [shape, graph.constant(0)], Spec(np.int32), output_type=2)])
    return graph.build([graph.op("FILL", [shape, gathered]), graph.op("WHERE", [x], Spec(np.int64))])


def assert_equivalent(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equivalent(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    else:
        assert actual == expected


def capture_outcome(step, interpreter):
    try:
        return step(interpreter)
    except Exception as error:
        return type(error)


def compare_with_litert(content, steps, **options):
    options |= {"model_content": content, "experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}
    interpreters = lite.Interpreter(**options), litert.Interpreter(**options)
    for index, step in enumerate(steps):
        try:
            assert_equivalent(*(capture_outcome(step, interpreter) for interpreter in interpreters))
        except AssertionError as error:
            error.add_note(f"step {index}")
            raise


def create_invoke_step(*arrays):
    def invoke_model(interpreter):
        for tensor, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(tensor["index"], array)
        interpreter.invoke()
        return [
            interpreter.get_tensor(tensor["index"]) for tensor in interpreter.get_output_details()
        ], interpreter.get_output_details()

    return invoke_model


def allocate_tensors(interpreter):
    return interpreter.allocate_tensors()


def test_details():
    compare_with_litert(
        create_dense_model(),
        [
            lambda interpreter: (
                interpreter.get_input_details(),
                interpreter.get_output_details(),
                interpreter.get_tensor_details(),
            ),
            lambda interpreter: (
                interpreter.get_signature_list(),
                interpreter._get_full_signature_list(),
                interpreter._get_ops_details(),
            ),
            lambda interpreter: (interpreter.num_subgraphs(), interpreter.get_tensor(1)),
            lambda interpreter: interpreter.get_tensor_details(1),
        ],
    )


def test_misuse():
    x = sample_floats(1, 3)
    premature_steps = [
        create_invoke_step(x),
        lambda interpreter: interpreter.invoke(),
        lambda interpreter: interpreter.get_tensor(0),
        lambda interpreter: interpreter.tensor(4)(),
    ]
    invalid_values = [x[0], x[:, 1:], x.astype(np.float64), x.tolist(), "text"]
    compare_with_litert(
        create_dense_model(),
        [
            *premature_steps,
            allocate_tensors,
            *[lambda interpreter, value=value: interpreter.set_tensor(0, value) for value in invalid_values],
            *[lambda interpreter, index=index: interpreter.get_tensor(index) for index in (-1, 99, "x")],
            lambda interpreter: interpreter.set_tensor(99, x),
            lambda interpreter: interpreter.resize_tensor_input(0, [1, 4], strict=True),
            lambda interpreter: interpreter.resize_tensor_input(0, [[1, 3]]),
            lambda interpreter: interpreter.resize_tensor_input(99, [1, 3]),
            lambda interpreter: interpreter.get_signature_runner("other"),
            lambda interpreter: interpreter.get_signature_runner()(),
            lambda interpreter: interpreter.get_signature_runner()(z=x),
            lambda interpreter: interpreter.get_signature_runner()(x=x.astype(np.float64)),
            create_invoke_step(x[:, ::-1]),
            lambda interpreter: interpreter.resize_tensor_input(0, [1, 4]),
            *premature_steps[:2],
        ],
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"model_path": "missing.tflite"},
        {"model_content": b"not a model at all"},
        {"model_content": lambda: create_dense_model()[:200]},
        {"model_content": create_dense_model, "model_path": "both"},
        {"model_content": create_dense_model, "num_threads": 0},
        {"model_content": create_dense_model, "num_threads": 1.5},
        {"model_content": create_dense_model, "experimental_op_resolver_type": "fast"},
    ],
)
def test_invalid_arguments(arguments):
    arguments = {name: value() if callable(value) else value for name, value in arguments.items()}
    for module in (lite, litert):
        with pytest.raises(ValueError):
            module.Interpreter(**arguments)


def test_delegates_fail_to_load():
    with pytest.raises(ValueError, match="libedgetpu"):
        lite.load_delegate("libedgetpu.so.1")


def test_resizing():
    compare_with_litert(
        create_dense_model(),
        [
            allocate_tensors,
            create_invoke_step(sample_floats(1, 3)),
            lambda interpreter: interpreter.resize_tensor_input(0, [5, 3], strict=True),
            lambda interpreter: interpreter.get_input_details(),
            allocate_tensors,
            lambda interpreter: interpreter.get_output_details(),
            create_invoke_step(sample_floats(5, 3)),
            lambda interpreter: interpreter.get_signature_runner("serve")(x=sample_floats(2, 3)),
            lambda interpreter: interpreter.get_signature_runner().get_output_details(),
            create_invoke_step(sample_floats(2, 3)),
        ],
    )


def test_incompatible_shapes():
    graph = Graph()
    content = graph.build([graph.op("ADD", [graph.input((None,)), graph.input((3,))])])
    compare_with_litert(
        content,
        [
            lambda interpreter: interpreter.resize_tensor_input(0, [2]),
            allocate_tensors,
            lambda interpreter: interpreter.invoke(),
        ],
    )


def test_model_without_ops():
    graph = Graph()
    compare_with_litert(
        graph.build([graph.input((2,), np.int8, scale=0.5)]), [allocate_tensors, create_invoke_step(np.int8([1, -2]))]
    )


def test_views():
    def hold_view(interpreter):
        row = interpreter.tensor(4)()[0]
        return (
            capture_outcome(type(interpreter).invoke, interpreter),
            capture_outcome(allocate_tensors, interpreter),
            row.copy(),
        )

    def write_through_view(interpreter):
        interpreter.tensor(0)()[0] = [1, 2, 3]
        interpreter.invoke()
        return interpreter.tensor(4)().copy()

    compare_with_litert(create_dense_model(), [allocate_tensors, write_through_view, hold_view, write_through_view])


def test_intermediate_tensors_are_preserved_on_request_and_never_stale():
    steps = [
        allocate_tensors,
        create_invoke_step(sample_floats(1, 3)),
        lambda interpreter: [interpreter.get_tensor(index) for index in range(5)],
    ]
    compare_with_litert(create_dense_model(), steps, experimental_preserve_all_tensors=True)
    interpreter = lite.Interpreter(model_content=create_dense_model())
    assert [capture_outcome(step, interpreter) for step in steps][-1] is ValueError


def test_variable_tensors():
    step, reset = create_invoke_step(sample_floats(1, 3)), lambda interpreter: interpreter.reset_all_variables()
    read_state, overwrite = (
        lambda interpreter: interpreter.get_tensor(4),
        lambda interpreter: interpreter.set_tensor(4, sample_floats(1, 2)),
    )
    compare_with_litert(
        create_recurrent_model(),
        [
            reset,
            allocate_tensors,
            step,
            step,
            read_state,
            reset,
            read_state,
            step,
            overwrite,
            step,
            allocate_tensors,
            step,
        ],
    )


def test_signatures_share_resource_variables():
    add, multiply = (
        lambda interpreter, key=key: interpreter.get_signature_runner(key)(x=sample_floats(2)) for key in ("add", "mul")
    )
    steps = [
        lambda interpreter: interpreter.get_signature_runner(),
        multiply,
        add,
        add,
        multiply,
        create_invoke_step(sample_floats(2)),
    ]
    compare_with_litert(
        create_counter_model(), [*steps, lambda interpreter: interpreter.reset_all_variables(), multiply]
    )


def test_data_dependent_shapes():
    calls = [([2, 3], [0, 1, 2]), ([4, 1], [5, 0, 0]), ([2, 3], [1, 1, 1])]
    compare_with_litert(
        create_data_dependent_model(),
        [allocate_tensors, *(create_invoke_step(np.int32(shape), np.float32(x)) for shape, x in calls)],
    )


def test_run_time_and_unsupported_op_errors():
    graph = Graph()
    content = graph.build([graph.op("GATHER", [graph.constant([1.0, 2.0]), graph.input((1,), np.int32)])])
    compare_with_litert(
        content, [allocate_tensors, create_invoke_step(np.int32([2])), create_invoke_step(np.int32([1]))]
    )
    graph = Graph()
    compare_with_litert(
        graph.build([graph.op("Vendor", [graph.input((1,))])]),
        [lambda interpreter: interpreter.get_input_details(), allocate_tensors],
    )


def test_warm_start_imports_no_compiler(tmp_path):
    (model := tmp_path / "dense.tflite").write_bytes(create_dense_model())
    script = (
        "import sys; from tensorkiln.lite import Interpreter; it = Interpreter(sys.argv[1]); it.allocate_tensors();"
        "it.get_input_details(); it.invoke(); print(it.get_tensor(4).tolist(), *sys.modules)"
    )
    cold, warm = (subprocess.check_output([sys.executable, "-c", script, model], text=True) for _ in range(2))
    assert warm.startswith("[[-3, -3]]")
    for module in ("llvmlite", "tensorkiln.ir", "tensorkiln.formats"):
        assert module in cold.split() and module not in warm.split()
