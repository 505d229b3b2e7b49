import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.graphs import F32, I32, VARIANT, Graph, Shape, run_graph, run_module

import tensorkiln
from tensorkiln.compiler import pass_manager, pass_table
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.tensorflow import read_model

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def build_branch(g, predicate, x, on_true, on_false):
    switch = g.Switch(x, predicate)
    return g.Merge(on_false(f"{switch}:0"), on_true(f"{switch}:1"))


def build_counted_loop(g, frame, count, carried, invariants, emit_step):
    """Build a loop of `count` iterations. `emit_step` receives the counter, then `carried`, then `invariants`."""
    initial = [(g.const(0, I32, f"^{count}"), I32), *((name, F32) for name in carried)]

    def build_body(i, *values):
        return g.AddV2(i, g.const(1, I32, f"^{i}")), *emit_step(i, *values[:-1])

    return g.add_loop(frame, initial, [*invariants, count], lambda i, *values: g.Less(i, values[-1]), build_body)[1:]


@pytest.mark.parametrize("flag", [False, True])
def test_consecutive_branches_on_one_predicate(flag):
    g = Graph()
    x, p = g.input("x", [3, 2]), g.input("p", [], bool)
    first = build_branch(g, p, x, g.Neg, g.Square)
    second = build_branch(g, p, g.AddV2(first, x), g.Cos, g.Neg)
    y, index = run_graph(g, [second, f"{second}:1"], X, flag)
    assert_array_equal(y, np.ones_like(X) if flag else -(X * X + X))
    assert index == flag


def test_a_dead_branch_may_contain_unsupported_ops():
    g = Graph()
    training = g.PlaceholderWithDefault(g.const(False, bool), dtype=np.dtype(bool))
    assert_array_equal(
        run_graph(g, [build_branch(g, training, g.input("x", [3, 2]), g.VendorDropout, g.Neg)], X)[0], -X
    )


def test_an_output_from_inside_a_branch_is_rejected():
    g = Graph()
    with pytest.raises(UnsupportedError, match="inside a loop or a branch"):
        run_graph(g, [g.Neg(g.Switch(g.input("x", [3, 2]), g.input("p", [], bool)))], X, True)


def test_nested_loops_with_a_branch():
    g = Graph()

    def emit_outer_step(i, total):
        def emit_inner_step(j, y):
            return [build_branch(g, g.Less(j, g.const(1, I32, f"^{j}")), y, g.Neg, lambda z: g.AddV2(z, z))]

        return build_counted_loop(g, "inner", i, [total], [], emit_inner_step)

    (y,) = build_counted_loop(g, "outer", g.const(4, I32), [g.input("x", [3, 2])], [], emit_outer_step)
    assert_array_equal(run_graph(g, [y], X)[0], X * -1 * -2 * -4)


def build_cumsum_graph(**options):
    """Build a loop as `dynamic_rnn` does: it reads one TensorArray and writes another, with dynamic dimensions."""
    g = Graph()
    x = g.input("x", [None, None])
    steps = g.StridedSlice(g.Shape(x), *(g.const([n], I32) for n in (0, 1, 1)), shrink_axis_mask=1)
    source = g.TensorArrayV3(steps, dtype=F32)
    sums = g.TensorArrayV3(g.const(0, I32) if options else steps, dtype=F32, **options)
    all_indices = g.Range(g.const(0, I32), steps, g.const(1, I32))
    filled = g.TensorArrayScatterV3(source, all_indices, x, f"{source}:1")

    def emit_step(i, total, flow, source, filled, sums):
        total = g.AddV2(total, g.TensorArrayReadV3(source, i, filled, dtype=F32))
        return total, g.TensorArrayWriteV3(sums, i, total, flow)

    zeros = g.ZerosLike(g.Sum(x, g.const(0, I32)))
    _, flow = build_counted_loop(g, "time", steps, [zeros, f"{sums}:1"], [source, filled, sums], emit_step)
    written = g.Range(g.const(0, I32), g.TensorArraySizeV3(sums, flow), g.const(1, I32))
    g.TensorArrayGatherV3(sums, written, flow, dtype=F32, name="y")
    return g


@pytest.mark.parametrize("options", [{}, {"dynamic_size": True}])
@pytest.mark.parametrize("normalizes_first", [False, True])
def test_tensor_arrays_in_a_loop(options, normalizes_first):
    module = read_model(build_cumsum_graph(**options).to_bytes(), outputs=["y"])
    if normalizes_first:
        pass_manager.run_pipeline(module, pass_table.build_tf_normalization_pipeline())
        (loop,) = [op for op in module.walk() if op.name == "tfl.while"]
        assert all(result.scalar for result in loop.results)
    assert_allclose(run_module(module, X)[0], X.cumsum(0))


def test_a_stack_reverses():
    g = Graph()
    x, three = g.input("x", [3, 2]), g.const(3, I32)
    stack, zeros = g.StackV2(g.const(-1, I32), elem_type=F32), g.const([0, 0])

    def emit_push(i, _, x, stack):
        return [g.StackPushV2(stack, g.GatherV2(x, i, g.const(0, I32, f"^{i}")))]

    def emit_pop(i, y, stack):
        return [g.AddV2(g.AddV2(y, y), g.StackPopV2(stack, f"^{i}", elem_type=F32))]

    (pushed,) = build_counted_loop(g, "push", three, [zeros], [x, stack], emit_push)
    (y,) = build_counted_loop(g, "pop", three, [g.Identity(zeros, f"^{pushed}")], [stack], emit_pop)
    assert_array_equal(run_graph(g, [y], X)[0], 4 * X[2] + 2 * X[1] + X[0])


@pytest.mark.parametrize(("index", "factor"), [(0, 1), (1, -1), (2, 2), (7, 2), (-1, 2)])
def test_case_takes_its_last_branch_by_default(index, factor):
    g = Graph()
    g.Case(g.input("i", [], I32), g.input("x", [3, 2]), Tout=[F32], name="y")
    for n, scale in enumerate((1, -1, 2)):
        name = g.add_function(
            f"f{n}", [F32], [F32], lambda f, x, k=scale: [f.Mul(x, f.const(k) + ":output:0") + ":z:0"]
        )
        g.nodes[-1].attr["branches"].list.func.add(name=name)
    assert_array_equal(run_graph(g, ["y"], np.int32(index), X)[0], X * factor)


def test_a_list_index_is_checked():
    g = Graph()
    unknown = g.const(-1, I32)
    items = g.TensorListReserve(unknown, g.const(2, I32), element_dtype=F32)
    items = g.TensorListSetItem(items, g.input("i", [], I32), g.input("x", [2]))
    g.TensorListStack(items, unknown, element_dtype=F32, name="y")
    assert_array_equal(run_graph(g, ["y"], np.int32(1), X[2])[0], [[0, 0], X[2]])
    with pytest.raises(InputError, match="out of range"):
        run_graph(g, ["y"], np.int32(2), X[2])


def test_items_of_different_shapes_are_rejected():
    g = Graph()
    unknown = g.const(-1, I32)
    items = g.TensorListPushBack(g.EmptyTensorList(unknown, unknown), g.const([1, 2]))
    with pytest.raises(UnsupportedError, match="different shapes"):
        run_graph(g, [g.TensorListConcat(g.TensorListPushBack(items, g.const([3])), element_dtype=F32)])


@pytest.mark.parametrize(("key", "size"), [(3, 2), (7, 1)])
def test_maps(key, size):
    g = Graph()
    k, seven = g.input("k", [], I32), g.const(7, I32)
    table = g.TensorMapInsert(g.TensorMapInsert(g.EmptyTensorMap(), seven, g.const([1, 2])), k, g.const([3, 4]))
    value = g.TensorMapLookup(table, seven, value_dtype=F32)
    outputs = [value, g.TensorMapSize(table), g.TensorMapHasKey(g.TensorMapErase(table, seven), k)]
    results = [result.tolist() for result in run_graph(g, outputs, np.int32(key))]
    assert results == [[3, 4] if key == 7 else [1, 2], size, key != 7]


def test_an_uninitialized_variable_is_an_error():
    g = Graph()
    with pytest.raises(ModelError, match="'w' has no value"):
        run_graph(g, [g.Neg(g.VariableV2(name="w", dtype=F32, shape=Shape([2])))])


@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_folds_into_the_weights(transposed):
    rng = np.random.default_rng(0)
    weights, (bias, gamma, beta, mean, variance) = rng.random((2, 2)), rng.random((5, 2))
    g = Graph()
    y = g.BiasAdd(g.MatMul(g.input("x", [3, 2]), g.const(weights), transpose_b=transposed), g.const(bias))
    g.AddV2(g.Mul(g.Sub(y, g.const(mean)), g.Mul(g.const(gamma), g.Rsqrt(g.const(variance)))), g.const(beta))
    module = read_model(g.to_bytes())
    pass_manager.run_pipeline(module, pass_table.build_tf_normalization_pipeline())
    assert [op.name for op in module.walk() if op.results and op.operands] == ["tf.MatMul", "tf.AddV2"]
    expected = (X @ (weights.T if transposed else weights) + bias - mean) * gamma / np.sqrt(variance) + beta
    assert_allclose(run_module(module, X)[0], expected, rtol=1e-5)


def test_an_unranked_input_with_a_scalar_input_that_could_determine_a_shape():
    g = build_cumsum_graph()
    del g.nodes[0].attr["shape"]
    g.Mul("y", g.input("scale", []), name="scaled")
    model = tensorkiln.load(g.to_bytes(), outputs=["scaled"])
    assert_allclose(model(X, np.float32(2))["scaled"], 2 * X.cumsum(0))


def test_writes_to_a_gradient_array_accumulate():
    g = Graph()
    array, x, one = g.TensorArrayV3(g.const(2, I32), dtype=F32), g.input("x", [2]), g.const(1, I32)
    flow = f"{array}:1"
    for _ in range(2):
        gradient = g.TensorArrayGradV3(array, flow, source="gradients")
        flow = g.TensorArrayWriteV3(gradient, one, x, flow)
    y = g.TensorArrayGatherV3(gradient, g.const([0, 1], I32), flow, dtype=F32)
    assert_array_equal(run_graph(g, [y], X[1])[0], [[0, 0], 2 * X[1]])


@pytest.mark.parametrize(
    ("mode", "expected"), [("MIN_COMBINED", [-1.25, 253.75]), ("MIN_FIRST", [-1, 254]), ("SCALED", [0, 253.75])]
)
def test_quantized_weights(mode, expected):
    g = Graph()
    y = g.Dequantize(g.const([0, 255], np.uint8), g.const(-1.25), g.const(253.75), mode=mode)
    assert_allclose(run_graph(g, [y])[0], expected, rtol=1e-6)


def test_a_short_circuit_condition_limits_a_growing_list():
    """The graph that AutoGraph emits for `for i in tf.range(9): ...; if done: break`."""
    g = Graph()
    bool_dtype = np.dtype(bool)
    is_not_done = g.add_function(
        "is_not_done", [bool_dtype], [bool_dtype], lambda f, done: [f.LogicalNot(done) + ":y:0"]
    )
    return_false = g.add_function(
        "return_false", [bool_dtype], [bool_dtype], lambda f, done: [f.const(False, bool) + ":output:0"]
    )
    x, unknown = g.input("x", []), g.const(-1, I32)

    def build_condition(i, items, done, x):
        is_in_range = g.Less(i, g.const(9, I32, f"^{i}"))
        return g.StatelessIf(is_in_range, done, then_branch=is_not_done, else_branch=return_false, Tout=[bool_dtype])

    def build_body(i, items, done, x):
        item = g.Cast(i, DstT=F32)
        return g.AddV2(i, g.const(1, I32, f"^{i}")), g.TensorListPushBack(items, item), g.Less(x, item)

    initial = [
        (g.const(0, I32), I32),
        (g.EmptyTensorList(unknown, unknown), VARIANT),
        (g.const(False, bool), bool_dtype),
    ]
    _, items, _ = g.add_loop("steps", initial, [x], build_condition, build_body)
    stacked = g.TensorListStack(items, unknown, element_dtype=F32)
    model = tensorkiln.load(g.to_bytes(), outputs=[stacked])
    for limit, count in ((2.5, 4), (99, 9)):
        assert_array_equal(*model(np.float32(limit)).values(), np.arange(count))
