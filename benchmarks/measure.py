"""Measures one model for run.py: measure.py MODEL.tflite THREADS. Prints cumulative results as lines of JSON."""

import json
import resource
import statistics
import sys
import time

import numpy as np

ROUNDS, ROUND_SECONDS = 7, 0.04
DYNAMIC_EXTENT = 1760  # for a dynamic dimension, other than the batch, that the file stores as 1


def prepare_interpreter(interpreter):
    for detail in interpreter.get_input_details():
        pairs = list(zip(detail["shape"], detail["shape_signature"], strict=True))
        if (1, -1) in pairs[1:]:
            rest = [DYNAMIC_EXTENT if pair == (1, -1) else pair[0] for pair in pairs[1:]]
            interpreter.resize_tensor_input(detail["index"], [pairs[0][0], *rest])
    interpreter.allocate_tensors()
    return interpreter


def generate_input(detail, rng):
    """Wide integers are mostly indices, so they stay small."""
    dtype = np.dtype(detail["dtype"])
    if dtype.kind == "f":
        return rng.uniform(-1, 1, detail["shape"]).astype(dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" and dtype.itemsize <= 2 else (0, 2)
    return rng.integers(low, high, detail["shape"]).astype(dtype)


def create_runner(interpreter, arrays):
    inputs = [(detail["index"], array) for detail, array in zip(interpreter.get_input_details(), arrays, strict=True)]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run_inference():
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run_inference


def measure_round(call):
    time.sleep(0.02)  # lets the last runner's workers stop spinning
    call()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        call()
        calls += 1
    return elapsed / calls * 1e3


def measure_median_milliseconds(calls):
    rounds = [{name: measure_round(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def measure_floor_and_memory(path, arrays, threads):
    import tensorkiln
    from tensorkiln.diagnostics import profiling

    model = tensorkiln.load(path, threads=threads)
    report = profiling.build_kernel_report(profiling.profile_model(model, arrays, 0.01), threads)
    floor = sum(max(kernel["arithmetic_floor_us"], kernel["memory_floor_us"]) for kernel in report["kernels"])
    return {"floor": floor / 1e3, "run_mib": (report["arena_bytes"] + report["weight_bytes"]) / 2**20}


def main(path, threads):
    start = time.perf_counter()
    from tensorkiln.lite import Interpreter

    interpreter, rng = prepare_interpreter(Interpreter(path, num_threads=threads)), np.random.default_rng(0)
    arrays = [generate_input(detail, rng) for detail in interpreter.get_input_details()]
    calls = {"tensorkiln": create_runner(interpreter, arrays)}
    calls["tensorkiln"]()
    row = {
        "compile": time.perf_counter() - start,
        "cold_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }

    from ai_edge_litert import interpreter as litert

    calls["litert"] = create_runner(prepare_interpreter(litert.Interpreter(path, num_threads=threads)), arrays)
    row |= measure_median_milliseconds(calls) | measure_floor_and_memory(path, arrays, threads)
    print(json.dumps(row), flush=True)

    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    print(json.dumps(row | measure_median_milliseconds({"openvino": lambda: request.infer(arrays, share_inputs=True)})))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
