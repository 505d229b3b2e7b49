"""Compiled code raises where TensorFlow does. Results on extreme inputs are recorded in `support.tf_cases`."""

import numpy as np
import pytest
from support.graphs import F32, I32, Graph, Shape, write_saved_model

import tensorkiln

WRAPS_TO_ONE = 2**32 + 1
VECTOR = np.float32([1, 2, 3])


def run_op(name, *operands, **attributes):
    """Run op `name`. Array `operands` become inputs; lists and numbers become int32 constants."""
    graph = Graph()
    inputs = {f"x{index}": x for index, x in enumerate(operands) if isinstance(x, np.ndarray)}
    names = [
        graph.input(f"x{index}", x.shape, x.dtype) if isinstance(x, np.ndarray) else graph.const(x, I32)
        for index, x in enumerate(operands)
    ]
    lists = {key: attributes.pop(key) for key, value in dict(attributes).items() if isinstance(value, tuple)}
    getattr(graph, name)(*names, name="y", **attributes)
    for key, values in lists.items():
        graph.nodes[-1].attr[key].list.i.extend(values)
    return tensorkiln.load(graph.to_bytes())(inputs)["y"]


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("UnsortedSegmentSum", (VECTOR, np.int64([0, WRAPS_TO_ONE, 1]), 3), "out of range"),
        ("ScatterNd", (np.int64([[WRAPS_TO_ONE]]), VECTOR[:1], [3]), "out of range"),
        ("TensorScatterAdd", (VECTOR, np.int64([[2 - WRAPS_TO_ONE]]), VECTOR[:1]), "out of range"),
        ("TensorScatterUpdate", (VECTOR, np.int64([[WRAPS_TO_ONE]]), VECTOR[:1]), "outside the shape"),
        ("GatherV2", (VECTOR, np.int64([WRAPS_TO_ONE]), 0), "out of range"),
        ("Slice", (VECTOR, np.int64([WRAPS_TO_ONE]), [1]), "out of range"),
        ("SparseSoftmaxCrossEntropyWithLogits", (VECTOR[None], np.int64([WRAPS_TO_ONE])), "out of range"),
        ("InvertPermutation", (np.int64([0, WRAPS_TO_ONE]),), "out of range"),
        ("InvertPermutation", (np.int32([1, 1, 0]),), "duplicates"),
        ("SparseSegmentSumWithNumSegments", (VECTOR, [0, 1], np.int32([-1, 0]), 2), "negative"),
        ("SparseSegmentSumWithNumSegments", (VECTOR, [0, 1], np.int32([1, 0]), 2), "sorted"),
        ("SparseTensorDenseMatMul", (np.int64([[-1, 0]]), VECTOR[:1], [2, 3], VECTOR[:, None]), "negative"),
        ("CropAndResize", (np.ones((1, 2, 2, 1), F32), np.ones((1, 4), F32), np.int32([-(2**31)]), [1, 1]), "index"),
        ("ArgMax", (VECTOR[:0], 0), "axis 0 of the shape .0,. is empty"),
    ],
)
def test_invalid_operand_is_an_error(name, operands, message):
    with pytest.raises(tensorkiln.Error, match=message):
        run_op(name, *operands)


@pytest.mark.parametrize(("stride", "minimum_length"), [(1, 4), (2, 2)])
@pytest.mark.parametrize("name", ["Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool", "ExtractImagePatches"])
def test_valid_window_on_a_too_short_input(name, stride, minimum_length):
    """With a window of 5, TensorFlow returns an empty result at `minimum_length`, and raises below it."""

    def run_window(length):
        operands = [np.ones((1, length, 1, 1), F32), np.ones((5, 1, 1, 1), F32)][: 1 + ("Conv" in name)]
        sizes = {"ksize": (1, 5, 1, 1), "ksizes": (1, 5, 1, 1)}
        return run_op(name, *operands, strides=(1, stride, stride, 1), padding="VALID", **sizes)

    assert run_window(minimum_length).shape[:2] == (1, 0)
    with pytest.raises(tensorkiln.ModelError, match=f"{minimum_length - 1} steps is too short for a window of 5"):
        run_window(minimum_length - 1)


def test_scatter_into_a_variable_follows_bad_indices_policy(tmp_path):
    graph = Graph()
    variable = graph.VarHandleOp(dtype=F32, shape=Shape((2,)), shared_name="v", name="v")
    operands = variable, graph.input("indices", (2, 1), np.int64), graph.const([1, 2])
    updated = graph.ResourceScatterNdUpdate(*operands, bad_indices_policy="IGNORE")
    graph.ReadVariableOp(variable, f"^{updated}", dtype=F32, name="y")
    signatures = {"serving_default": ({"indices": "indices"}, {"y": "y"})}
    write_saved_model(tmp_path, graph, signatures, {variable: np.zeros(2, F32)})
    assert tensorkiln.load(tmp_path)(np.int64([[0], [WRAPS_TO_ONE]]))["y"].tolist() == [1, 0]


def test_int64_operands_do_not_wrap():
    """TensorFlow's kernels overflow on these, so the expected values follow the ops' definitions."""
    assert run_op("Roll", VECTOR, np.array(WRAPS_TO_ONE), 0).tolist() == np.roll(VECTOR, WRAPS_TO_ONE).tolist()
    band = run_op("MatrixBandPart", np.ones((3, 3), F32), np.array(2 - WRAPS_TO_ONE), np.array(0))
    assert band.tolist() == np.tri(3).tolist()


@pytest.mark.parametrize(
    ("name", "operand", "expected"),
    [("Reshape", [3], [1, 2, 3]), ("BroadcastTo", [3], [1, 2, 3]), ("Transpose", [0], [1, 2, 3]),
     ("Tile", [2], [1, 2, 3] * 2), ("Pad", [[1, 1]], [0, 1, 2, 3, 0]), ("ReverseV2", [0], [3, 2, 1])],
)  # fmt: skip
def test_int64_shape_operand_outside_int32_is_an_error(name, operand, expected):
    assert run_op(name, VECTOR, np.int64(operand)).tolist() == expected
    for offset in (2**32, -(2**32)):
        with pytest.raises(tensorkiln.Error):
            run_op(name, VECTOR, np.int64(operand) + offset)


@pytest.mark.parametrize("sizes", [[1, 4, 5, 1], [1, 5, 7, 1], [2, 5, 5, 1]])
def test_transposed_convolution_with_mismatched_sizes_is_an_error(sizes):
    operands = np.ones((3, 3, 1, 1), F32), np.ones((1, 2, 2, 1), F32)
    attributes = {"strides": (1, 2, 2, 1), "padding": "VALID"}
    assert run_op("Conv2DBackpropInput", [1, 6, 5, 1], *operands, **attributes).shape == (1, 6, 5, 1)
    with pytest.raises(tensorkiln.ModelError, match="batch and spatial dimensions"):
        run_op("Conv2DBackpropInput", sizes, *operands, **attributes)
