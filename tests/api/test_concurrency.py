"""Threads, fork, pickling, Ctrl-C, and memory over many calls and models."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.models import ACCUMULATE, COUNT, SUBTRACT, create_dense_model

import tensorkiln

RANDOM = np.random.default_rng(0)
WEIGHTS, X = RANDOM.standard_normal((256, 256), np.float32), RANDOM.standard_normal((96, 256), np.float32)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")


def count_threads():
    return len(os.listdir("/proc/self/task"))


def test_results_do_not_depend_on_the_thread_count():
    expected = tensorkiln.load(create_dense_model(WEIGHTS), threads=1)(X)["y"]
    np.testing.assert_allclose(expected, X @ WEIGHTS.T, atol=1e-3)
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(tensorkiln.load(create_dense_model(WEIGHTS), threads=threads)(X)["y"], expected)


def test_sixteen_threads_on_one_model():
    model = tensorkiln.load(create_dense_model(WEIGHTS), threads=3)

    def check_calls(index):
        x = X[: 96 >> index % 2] * index
        first = model(x)["y"]
        np.testing.assert_allclose(first, x @ WEIGHTS.T, atol=1e-2)
        return all(np.array_equal(model(x)["y"], first) for _ in range(30))

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(check_calls, range(16)))


def test_a_stateful_model_serializes_concurrent_calls():
    model = tensorkiln.load(ACCUMULATE)
    with ThreadPoolExecutor(8) as pool:
        totals = pool.map(lambda index: int(model([1, 0][: 1 + index % 2])["total"]), range(2000))
        assert sorted(totals) == list(range(11, 2011))


def test_a_pickle_preserves_options_signature_and_state():
    model = tensorkiln.load(ACCUMULATE, shapes={"x": [1]}, threads=2)
    model([5])
    restored, peek = pickle.loads(pickle.dumps((model, model.with_signature("peek"))))
    assert (restored.inputs, restored([1])["total"], peek()["total"], model([2])["total"]) == (model.inputs, 16, 15, 17)
    restored.reset()
    assert restored([1])["total"] == 11


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_new_workers():
    model, stateful = tensorkiln.load(create_dense_model(WEIGHTS), threads=3), tensorkiln.load(ACCUMULATE)
    expected = model(X)["y"]
    stateful([1])
    with stateful.engine.shared.state_lock:  # as if another thread were in a call
        if not (child := os.fork()):
            is_correct = False
            try:
                signal.alarm(30)
                is_correct = np.array_equal(model(X)["y"], expected) and stateful([1])["total"] == 12
                is_correct = is_correct and count_threads() == 3
                del model
            finally:
                os._exit(not is_correct)
    assert os.waitpid(child, 0)[1] == 0


@linux_only
def test_a_deleted_model_releases_its_threads_and_code(cache):
    gc.collect()
    initial_thread_count = count_threads()
    model = tensorkiln.load(create_dense_model(WEIGHTS), threads=4)
    model(X), model(X[:48])
    assert count_threads() >= initial_thread_count + 3
    assert str(cache) in Path("/proc/self/maps").read_text()
    loaded_thread_count = count_threads()
    del model
    assert str(cache) not in Path("/proc/self/maps").read_text()
    deadline = time.monotonic() + 10  # a joined thread leaves /proc a moment later
    while count_threads() > loaded_thread_count - 3:
        assert time.monotonic() < deadline


def test_calls_do_not_leak_memory():
    model, arrays = tensorkiln.load(SUBTRACT), (np.ones((2, 3), np.float32), np.ones(3, np.int32))
    model(*arrays)
    tracemalloc.start()
    for _ in range(20_000):
        model(*arrays)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 20_000


def test_a_loop_runs_outside_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(tensorkiln.load(COUNT)(10)["output_0"]))
    thread.start()
    thread.join()
    assert results == [10]


@linux_only
def test_sigint_interrupts_an_infinite_loop():
    """The timer's thread runs only because the call has released the GIL."""
    script = f"""
import os, signal, threading, tensorkiln
signal.signal(signal.SIGINT, signal.default_int_handler)
model = tensorkiln.load({COUNT!r})
for attempt in (lambda: model(1), signal.pause):
    try:
        model(2)
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        attempt()
    except KeyboardInterrupt:
        print(model(6)["output_0"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60).split() == [b"6", b"6"]


def test_a_model_in_a_reference_cycle_stops_its_workers_before_unloading_its_code():
    content = create_dense_model(WEIGHTS)
    for _ in range(20):
        cycle = [tensorkiln.load(content, threads=4)]
        cycle.append(cycle)
        assert cycle[0](X)["y"].shape == X.shape
        del cycle
        gc.collect(1)
