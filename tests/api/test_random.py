"""Unseeded random ops get new entropy and independent streams. Seeded ones are reproducible."""

import os
import pickle

import numpy as np
import pytest
from support.c_programs import TOOLCHAINS, run_c
from support.graphs import F32, I32, Graph

import tensorkiln
from tensorkiln.lite import Interpreter


def build_graph(**seeds):
    """Three random vectors, two of them from one function."""
    graph = Graph()

    def build_body(body):
        return [body.RandomUniform(f"{body.const([4], I32)}:output:0", dtype=F32, **seeds) + ":output:0"]

    function = graph.add_function("draw_noise", [], [F32], build_body)
    vectors = [graph.StatefulPartitionedCall(f=function, Tout=[F32]) for _ in range(2)]
    vectors.append(graph.RandomUniform(graph.const([4], I32), dtype=F32, **seeds))
    graph.Pack(*vectors, name="y")
    return graph.to_bytes()


def assert_distinct_rows(*arrays):
    rows = np.concatenate(arrays)
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_ops_calls_loads_resets_and_copies_are_independent():
    model = tensorkiln.load(build_graph())
    samples = [model()["y"] for _ in range(5)]
    pickled = pickle.dumps(model)
    samples += [other()["y"] for other in (model, pickle.loads(pickled), pickle.loads(pickled))]
    samples.append(tensorkiln.load(build_graph())()["y"])
    model.reset()
    assert_distinct_rows(*samples, model()["y"])


def test_seeded_ops_restart_on_reset_and_continue_in_a_copy():
    model = tensorkiln.load(build_graph(seed=1, seed2=2))
    first = model()["y"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))()["y"], model()["y"])
    model.reset()
    np.testing.assert_array_equal(model()["y"], first)


def test_each_call_site_of_a_seeded_op_has_a_separate_counter():
    """As in TensorFlow, equal seeds then produce equal sequences."""
    model = tensorkiln.load(build_graph(seed=1, seed2=2))
    for vectors in (model()["y"], model()["y"]):
        np.testing.assert_array_equal(vectors, [vectors[2]] * 3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_has_an_independent_stream():
    model = tensorkiln.load(build_graph())
    model()
    read_descriptor, write_descriptor = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(write_descriptor, model()["y"].tobytes())
        finally:
            os._exit(0)
    os.close(write_descriptor)
    os.waitpid(child, 0)
    with open(read_descriptor, "rb") as pipe:
        assert_distinct_rows(model()["y"], np.frombuffer(pipe.read(), F32).reshape(3, 4))


def test_converted_model_differs_between_interpreters():
    content = tensorkiln.convert(build_graph())
    runners = [Interpreter(model_content=content).get_signature_runner() for _ in range(2)]
    assert_distinct_rows(*(runner()["y"] for runner in runners))


def test_unseeded_multinomial_follows_its_logits():
    graph = Graph()
    graph.Multinomial(graph.input("logits", (1, 3)), graph.const(4000, I32), name="y")
    samples = tensorkiln.load(graph.to_bytes())(np.float32([[0, -np.inf, np.log(3)]]))["y"]
    np.testing.assert_allclose(np.bincount(samples[0]) / 4000, [0.25, 0, 0.75], atol=0.05)  # 7 standard deviations


CALLER = r"""
#include <stdio.h>
#include "noise.h"
static char memory[NOISE_MEMORY_BYTES] __attribute__((aligned(NOISE_MEMORY_ALIGNMENT)));

static void write_sample(noise_context *context) {
  float sample[12];
  void *outputs[] = {sample};
  if (!noise_run(context, 0, outputs)) for (int i = 0; i < 12; i++) printf("%.9g ", sample[i]);
}

int main(void) {
  noise_context *context = noise_create(1);
  write_sample(context);
  for (int i = 0; i < 2; i++) noise_reset(context), write_sample(context);
  for (int i = 0; i < 2; i++) write_sample(noise_init(memory));
  noise_seed(context, 7), write_sample(context);
  noise_seed(context, 7 + (1ull << 40)), write_sample(context);
  noise_seed(context, 7), write_sample(context);
  noise_destroy(context);
}
"""


@pytest.mark.parametrize("target", [name for name in TOOLCHAINS if name.startswith(("x86", "arm", "s390"))])
def test_c_contexts_are_independent_unless_seeded(tmp_path, target):
    library = tensorkiln.compile(build_graph(), tmp_path / "noise.so", target)
    samples = np.array(run_c(tmp_path, CALLER, [library], target).split(), F32).reshape(8, 3, 4)
    assert_distinct_rows(*samples[:7])
    np.testing.assert_array_equal(samples[5], samples[7])


@pytest.mark.parametrize(
    ("target", "expected_imports"),
    [("x86_64-linux", {b"getentropy"}), ("x86_64-windows", {b"rand_s"}), ("thumbv7em-none", set())],
)
def test_compiled_output_is_reproducible(tmp_path, target, expected_imports):
    first, second = (tensorkiln.compile(build_graph(), tmp_path / "noise.o", target).read_bytes() for _ in range(2))
    assert first == second
    assert {name for name in (b"getentropy", b"rand_s") if name in first} == expected_imports
