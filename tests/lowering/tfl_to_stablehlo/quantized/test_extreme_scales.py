"""Wherever LiteRT's reference kernels run with tiny, huge, zero or infinite scales, the results are bit-identical."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import numpy as np
import pytest
from support.extreme_scales import CASES, I8, I16, U8, create_case, run_reference
from support.quantized import create_unary_model
from support.tflite import Graph, Spec, check_native, run_evaluator, run_native

from tensorkiln import ModelError


class IsolatedReference:
    """LiteRT in a child process, since it aborts on some scales."""

    def __init__(self):
        self.executor = None

    def run_model(self, content, calls):
        """Return the outputs of `calls`, or None if LiteRT rejects `content` or aborts."""
        self.executor = self.executor or ProcessPoolExecutor(
            1, multiprocessing.get_context("forkserver"), resource.setrlimit, (resource.RLIMIT_CORE, (0, 0))
        )
        try:
            return self.executor.submit(run_reference, content, calls).result()
        except BrokenProcessPool:
            self.close()
        except RuntimeError:
            pass
        return None

    def close(self):
        if self.executor:
            self.executor.shutdown()
        self.executor = None


@pytest.fixture(scope="module")
def reference():
    multiprocessing.set_forkserver_preload(["support.tflite", "ai_edge_litert.interpreter"])
    yield (isolated := IsolatedReference())
    isolated.close()


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_random_scales(name, dtype, rng, reference):
    for run in (run_evaluator, run_native):
        content, arrays = create_case(name, dtype, rng)
        if (expected := reference.run_model(content, [arrays])) is None:
            with suppress(ModelError):
                run_evaluator(content, [arrays])
        else:
            np.testing.assert_array_equal(run(content, [arrays]), expected, strict=True)


@pytest.mark.parametrize("result_scale", [3e-35, 1e-13, 0.0])
def test_mul_with_a_near_zero_result_scale(result_scale):
    graph, all_values = Graph(), np.arange(256, dtype=U8)
    operands = [graph.input((256, 1), U8, scale=0.0235), graph.input((256,), U8, scale=0.0039, zero_point=9)]
    check_native(graph.build([graph.op("MUL", operands, Spec(U8, result_scale, 3))]), [all_values[:, None], all_values])


def test_int16_softmax_of_masked_logits():
    content = create_unary_model("SOFTMAX", None, I16, {"scale": 1 / 32768}, {"scale": 1.04e34}, (8, 40), beta=1.0)
    check_native(content)


@pytest.mark.parametrize("scale", [3.0, 1e6])
def test_comparison_that_broadcasts(scale):
    graph = Graph()
    operands = [graph.input(shape, I8, scale=scale) for shape in ((9, 61), (61,))]
    check_native(graph.build([graph.op("LESS", operands, Spec(bool))]))


@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize("shift", [15, 18, 35, 67])
def test_add_and_sub_with_distant_power_of_two_scales(name, shift):
    graph = Graph()
    operands = [graph.input((61,), I16, scale=scale) for scale in (2.0**-shift, 1.0)]
    check_native(graph.build([graph.op(name, operands, Spec(I16, 1.0), pot_scale_int16=True)]))


def test_comparison_with_a_scale_of_one():
    graph = Graph()
    operands = [graph.input((3,), I8, scale=scale) for scale in (1.0, 2.0)]
    content = graph.build([graph.op("LESS", operands, Spec(bool))])
    assert run_evaluator(content, [[I8([5, 6, 7]), I8([3, 3, 3])]])[0][0].tolist() == [True, False, False]


def test_outliers_saturate_with_a_typical_scale():
    graph, outliers = Graph(), np.float32([-np.inf, -1e30, 1e30, np.inf])
    content = graph.build([graph.op("QUANTIZE", [graph.input((4,))], Spec(I8, 0.1, -5))])
    assert run_evaluator(content, [[outliers]])[0][0].tolist() == [-128, -128, 127, 127]
