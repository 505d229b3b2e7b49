"""The legalization passes on functions with dynamic shapes, and the inputs that they reject."""

import numpy as np
import pytest
from support.compiling import run_passes

from tensorkiln import evaluate
from tensorkiln.analysis.tensorflow import infer_constant
from tensorkiln.compiler import lowering
from tensorkiln.dialects import func
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.ir import create_op
from tensorkiln.ir.types import BOOL, F32, F64, I32, I64, Tensor
from tensorkiln.lowering.tf_to_tfl.inference import build_typed_op


def const(value, dtype=np.int32):
    return build_typed_op("tf.Const", value=np.array(value, dtype))


def build_and_legalize(build_body, *types, name="tfl-legalize-tf"):
    module = func.create_module()
    function = func.define_function(module, "main", types, build_body)
    run_passes(module, [name])
    return function


def get_op_names(function):
    return [op.name for op in function.body.walk() if op.name not in ("tfl.pseudo_const", "tfl.no_value")][:-1]


def get_result_shape(function):
    return function["function_type"].results[0].shape


def run_legalized(build_body, *arrays):
    types = [Tensor(x.shape, F32 if x.dtype.kind == "f" else I32) for x in arrays]
    function = build_and_legalize(build_body, *types, name="xla-legalize-tf")
    assert {op.dialect for op in function.body.walk()} <= {"stablehlo", "chlo", "tk", "func"}
    return evaluate.call_function(function, arrays)[0]


def emit_batch_size(x):
    return build_typed_op(
        "tf.StridedSlice", build_typed_op("tf.Shape", x), const([0]), const([1]), const([1]), shrink_axis_mask=1
    )


def test_a_static_dimension_is_constant_in_a_partially_dynamic_shape():
    def build_body(x):
        last = build_typed_op("tf.GatherV2", build_typed_op("tf.Shape", x), const(2), const(0))
        assert infer_constant(last) == 8 and infer_constant(emit_batch_size(x)) is None
        return build_typed_op(
            "tf.Reshape", x, build_typed_op("tf.Pack", emit_batch_size(x), build_typed_op("tf.Mul", last, const(3)))
        )

    function = build_and_legalize(build_body, Tensor((None, 3, 8), F32))
    assert get_result_shape(function) == (None, 24)
    assert get_op_names(function) == ["tfl.shape", "tfl.strided_slice", "tfl.pack", "tfl.reshape"]


@pytest.mark.parametrize(("declared", "is_read"), [((3, 2), False), ((None, 2), True)])
def test_a_static_result_shape_replaces_the_shape_operand(declared, is_read):
    def build_body(x, shape):
        return create_op("tf.Reshape", [x, shape], [Tensor(declared, F32)]).results

    function = build_and_legalize(build_body, Tensor((6,), F32), Tensor((2,), I32))
    assert bool(function.body.arguments[1].users) == is_read


def test_arithmetic_that_wraps_is_not_folded():
    def build_body():
        product = build_typed_op("tf.Mul", const(2**30), const(4))
        assert infer_constant(product) is None
        return product

    assert run_legalized(build_body) == 0


def test_einsum_with_constant_weights_lowers_to_one_fully_connected():
    weights = np.ones((8, 5))
    function = build_and_legalize(
        lambda x: build_typed_op("tf.Einsum", x, const(weights, np.float32), equation="btc,cd->btd"),
        Tensor((None, None, 8), F32),
    )
    assert (get_op_names(function), get_result_shape(function)) == (["tfl.fully_connected"], (None, None, 5))


def test_a_convolution_preserves_dynamic_dimensions():
    def build_body(x):
        return build_typed_op(
            "tf.Conv2D", x, const(np.ones((3, 3, 2, 4)), np.float32), strides=(1, 2, 2, 1), padding="VALID"
        )

    function = build_and_legalize(build_body, Tensor((None, 9, None, 2), F32))
    assert (get_op_names(function), get_result_shape(function)) == (["tfl.conv_2d"], (None, 4, None, 4))


@pytest.mark.parametrize(("half", "is_gelu"), [(0.5, True), (0.501, False), ([0.5, 0.5], False)])
def test_gelu_is_recognized_by_its_constants(half, is_gelu):
    def build_body(x):
        erfc = build_typed_op(
            "tf.Erfc", build_typed_op("tf.Mul", build_typed_op("tf.Neg", x), const(0.5**0.5, np.float32))
        )
        return build_typed_op("tf.Mul", build_typed_op("tf.Mul", const(half, np.float32), x), erfc)

    assert (get_op_names(build_and_legalize(build_body, Tensor((None,), F32))) == ["tfl.gelu"]) == is_gelu


def test_erf_is_decomposed_only_for_tflite_export():
    def build_body(x):
        return build_typed_op("tf.Erf", x)

    assert get_op_names(build_and_legalize(build_body, Tensor((2,), F32), name="tf-lower")) == ["tf.Erf"]
    assert all(name.startswith("tfl.") for name in get_op_names(build_and_legalize(build_body, Tensor((2,), F32))))
    assert get_op_names(build_and_legalize(build_body, Tensor((2,), F64))) == [
        "tf.Erf"
    ]  # the formula has the accuracy of f32


@pytest.mark.parametrize("row", [1, -1])
def test_an_index_may_be_data_dependent(row):
    def build_body(x, begin):
        return build_typed_op(
            "tf.StridedSlice", x, begin, build_typed_op("tf.AddV2", begin, const(1)), const([1]), shrink_axis_mask=1
        )

    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(run_legalized(build_body, x, np.array([row], np.int32)), x[row])


@pytest.mark.parametrize("adds_vectors", [False, True])
def test_a_slice_start_may_be_data_dependent(adds_vectors):
    def build_body(x, start):
        begin = build_typed_op("tf.Pack", const(0), start)
        end = build_typed_op("tf.Pack", const(3), build_typed_op("tf.AddV2", start, const(2)))
        return build_typed_op(
            "tf.StridedSlice",
            x,
            begin,
            build_typed_op("tf.AddV2", begin, const([3, 2])) if adds_vectors else end,
            const([1, 1]),
        )

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(run_legalized(build_body, x, np.array(1, np.int32)), x[:, 1:3])


def test_xla_slices_clamp_their_starts():
    x, starts = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([5, -1], np.int32)
    np.testing.assert_array_equal(
        run_legalized(lambda *xs: build_typed_op("tf.XlaDynamicSlice", *xs, const([2, 3])), x, starts), x[1:, :3]
    )
    updated = run_legalized(
        lambda *xs: build_typed_op("tf.XlaDynamicUpdateSlice", *xs), x, np.zeros((2, 3), np.float32), starts
    )
    np.testing.assert_array_equal(updated, [[0, 1, 2, 3], [0, 0, 0, 7], [0, 0, 0, 11]])


def test_xla_ops_read_their_dimension_numbers():
    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(8, dtype=np.float32).reshape(2, 4)
    first_axes = b"\x0a\x01\x00\x12\x01\x00"
    np.testing.assert_array_equal(
        run_legalized(lambda *xs: build_typed_op("tf.XlaDot", *xs, dimension_numbers=first_axes), x, y), x.T @ y
    )

    def gather_rows(x):
        numbers = b"\x0a\x01\x01\x12\x01\x00\x1a\x01\x00\x20\x01"
        return build_typed_op("tf.XlaGather", x, const([[1], [0]]), const([1, 3]), dimension_numbers=numbers)

    def emit_correlation(x, kernel):
        numbers = b"\x18\x01\x32\x01\x02\x40\x01\x50\x01\x5a\x01\x02\x62\x01\x02"
        window = const([1]), const([[1, 0]]), const([1]), const([1]), const(1)
        return build_typed_op("tf.XlaConv", x, kernel, *window, dimension_numbers=numbers)

    np.testing.assert_array_equal(run_legalized(gather_rows, x), x[::-1])
    np.testing.assert_array_equal(
        run_legalized(emit_correlation, x[:, None], np.float32([[[-1, 1]]]))[:, 0], np.diff(x, prepend=0)
    )


def test_dynamic_stitch_inverts_dynamic_partition():
    def build_body(x, parts):
        def emit_partition(data):
            return create_op("tf.DynamicPartition", [data, parts], [Tensor((None,), data.element)] * 2).results

        low, high = emit_partition(x)
        return build_typed_op(
            "tf.DynamicStitch", *emit_partition(const(range(4))), low, build_typed_op("tf.Neg", high), T=F32
        )

    assert run_legalized(build_body, np.float32([1, 2, 3, 4]), np.int32([1, 0, 0, 1])).tolist() == [-1, 2, 3, -4]


def test_a_singular_matrix_has_no_inverse():
    with pytest.raises(InputError, match="not invertible"):
        run_legalized(lambda x: build_typed_op("tf.MatrixInverse", x), np.float32([[1, 2], [2, 4]]))


def test_python_equality_on_dynamic_shapes_is_a_builtin_op():
    def build_body(x, y):
        return create_op("tf.Equal", [x, y], [Tensor(None, BOOL)], {"incompatible_shape_error": False}).results

    assert get_op_names(build_and_legalize(build_body, *[Tensor((None, 3), F32)] * 2)) == ["tfl.equal"]


def test_indices_are_divided_in_i32_and_other_i64_values_are_rejected():
    def emit_row_index(index):
        return build_typed_op("tf.FloorDiv", index, const(8, np.int64))

    function = build_and_legalize(
        lambda x: emit_row_index(build_typed_op("tf.ArgMax", x, const(1))), Tensor((None, 64), F32)
    )
    run_passes(func.get_module(function), ["tfl-fit-kernels"])
    assert get_op_names(function) == ["tfl.arg_max", "tfl.cast", "tfl.floor_div", "tfl.cast"]
    with pytest.raises(UnsupportedError, match="floor_div of i64"):
        run_passes(func.get_module(build_and_legalize(emit_row_index, Tensor((3,), I64))), ["tfl-fit-kernels"])


@pytest.mark.parametrize(
    ("rounding", "expected"), [("Identity", [3, -3, 2]), ("Floor", [3, -4, 2]), ("Ceil", [4, -3, 2])]
)
def test_true_division_of_integers_needs_no_f64(rounding, expected):
    def build_body(x):
        quotient = build_typed_op("tf.RealDiv", *(build_typed_op("tf.Cast", y, DstT=F64) for y in (x, const(2))))
        return build_typed_op("tf.Cast", build_typed_op(f"tf.{rounding}", quotient), DstT=I32)

    function = build_and_legalize(build_body, Tensor((3,), I32))
    run_passes(func.get_module(function), ["tfl-optimize", "tfl-fit-kernels"])
    lowering.lower_module(func.get_module(function))
    assert evaluate.call_function(function, [np.int32([7, -7, 4])])[0].tolist() == expected


def test_order_statistics():
    x = np.random.default_rng(0).permutation(12).reshape(4, 3).astype(np.float32)

    def emit_min_k_indices(x):
        attributes = {"k": 2, "reduction_dimension": 0, "is_max_k": False}
        return create_op("tf.ApproxTopK", [x], [Tensor(None, F32), Tensor(None, I32)], attributes).results[1]

    np.testing.assert_array_equal(run_legalized(emit_min_k_indices, x), np.argsort(x, 0)[:2])
    np.testing.assert_array_equal(run_legalized(lambda x: build_typed_op("tf.XlaSort", x), x), np.sort(x))


def test_unseeded_numbers_differ_by_op_and_by_call_but_not_by_conversion():
    def draw_samples(name):
        def build_body():
            ops = [create_op("tf.RandomUniform", [const([5])], [Tensor(None, F32)], {"dtype": F32}) for _ in range(2)]
            return build_typed_op("tf.Pack", *(op.result for op in ops))

        function, state = build_and_legalize(build_body, name=name), {}
        lowering.lower_module(func.get_module(function))
        return np.array([evaluate.call_function(function, [], state) for _ in range(2)])

    assert len(np.unique(draw_samples("tf-lower"))) == 20
    np.testing.assert_array_equal(draw_samples("tf-lower"), draw_samples("tfl-legalize-tf"))


def test_a_failed_assertion_is_an_error():
    def build_body(x):
        create_op("tf.Assert", [build_typed_op("tf.Less", x, const(1, np.float32)), x], ())
        return x

    assert run_legalized(build_body, np.array(0.5, np.float32)) == 0.5
    with pytest.raises(InputError, match="assertion"):
        run_legalized(build_body, np.array(2, np.float32))
    assert get_op_names(build_and_legalize(build_body, Tensor((), F32))) == []


@pytest.mark.parametrize("name", ["tf.TensorScatterUpdate", "tf.TensorScatterAdd", "tf.TensorScatterMax"])
def test_an_index_out_of_range_is_an_error(name):
    with pytest.raises(InputError):
        run_legalized(
            lambda *xs: build_typed_op(name, *xs),
            np.zeros(3, np.float32),
            np.array([[3]], np.int32),
            np.ones(1, np.float32),
        )


@pytest.mark.parametrize(
    "build_body",
    [
        lambda x: build_typed_op("tf.MatMul", x, x),
        lambda x: build_typed_op("tf.AddV2", x, const([1, 2], np.float32)),
        lambda x: build_typed_op("tf.Reshape", x, const([4, -1])),
        lambda x: build_typed_op("tf.Einsum", x, equation="abc->a"),
        lambda x: build_typed_op("tf.StridedSlice", x, const([2]), const([3]), const([1]), shrink_axis_mask=1),
        lambda x: build_typed_op("tf.MaxPool", x, ksize=(1, 1), strides=(0, 1), padding="SAME"),
        lambda x: build_typed_op("tf.MaxPool", x, ksize=1, strides=None, padding="SAME"),
        lambda x: build_typed_op("tf.Einsum", x, equation=3),
    ],
)
def test_incompatible_operands_are_an_error(build_body):
    with pytest.raises(ModelError):
        build_and_legalize(build_body, Tensor((2, 3), F32))


def test_a_data_dependent_axis_is_rejected():
    with pytest.raises(UnsupportedError, match="Cumprod"):
        build_and_legalize(
            lambda *xs: build_typed_op("tf.Cumprod", *xs), Tensor((2,), F32), Tensor((), I64), name="xla-legalize-tf"
        )


def call_module(content, x, **attributes):
    module = func.create_module()

    def build_body(x):
        return create_op("tf.XlaCallModule", [x], [Tensor(None, F32)], {"module": content, **attributes}).results

    function = func.define_function(module, "main", [Tensor(None, F32)], build_body)
    lowering.lower_module(module, shapes={"arg0": x.shape})
    return evaluate.call_function(function, [x])[0]


def test_a_jax_module_is_specialized_and_inlined():
    jax = pytest.importorskip("jax")
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), np.float32)
    function = jax.jit(lambda x: jax.nn.relu(x).reshape(-1) / x.shape[0])
    exported = jax.export.export(function, platforms=("tpu", "cpu"))(argument)
    x = np.arange(-2, 4, dtype=np.float32).reshape(2, 3)
    actual = call_module(exported.mlir_module_serialized, x, platforms=("TPU", "CPU"))
    np.testing.assert_array_equal(actual, np.maximum(x, 0).ravel() / 2)
    with pytest.raises(ModelError, match=r"XlaCallModule.*corrupt MLIR bytecode"):
        call_module(exported.mlir_module_serialized[:-40], x, platforms=("TPU", "CPU"))
