import pytest
from support.tflite_graphs import check_graph


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("seed", range(60))
def test_native_code_equals_the_evaluator_and_litert(seed):
    check_graph(seed)
