"""A model file cannot use the compiler's internal ops and attributes to read unwritten memory."""

import numpy as np
import pytest
from support.tflite import Graph, Spec

import tensorkiln


def test_an_uninitialized_tensor_is_zeros():
    model = tensorkiln.load(b"""func.func @main() -> tensor<20000xf32> {
      %y = "tk.uninitialized"() : () -> tensor<20000xf32>
      return %y : tensor<20000xf32>
    }""")
    np.ones(20000, np.float32)  # freed at once, so the output is likely to reuse its memory
    assert not model()["output_0"].any()


@pytest.mark.parametrize("extents", ["[[0, 0, 7]]", "[[0, 1, 1]]", "[[1, 0, 1]]", "[[0, 0]]", "3"])
def test_invalid_extents_are_rejected(extents):
    text = f"""func.func @main(%x: tensor<4xf32>, %n: tensor<i32>) -> (tensor<4xf32>, tensor<i32>)
        attributes {{tk.extents = {extents}}} {{
      return %x, %n : tensor<4xf32>, tensor<i32>
    }}"""
    with pytest.raises(tensorkiln.ModelError, match=r"tk\.extents must hold"):
        tensorkiln.load(text.encode())


def test_converted_extents_are_accepted():
    graph = Graph()
    content = graph.build([graph.op("WHERE", [graph.input((4,), np.bool_)], Spec(np.int64, shape=(None, 1)))])
    model = tensorkiln.load(tensorkiln.convert(content, format="stablehlo"))
    assert [x.tolist() for x in model(np.array([True, False, True, False])).values()] == [[[0], [2]]]
