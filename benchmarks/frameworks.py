"""Times Keras's MobileNetV2 against TensorFlow, XLA and IREE, on one core. Linux only.

    pip install ".[bench,keras]" tensorflow-cpu "numpy<2.6" iree-base-compiler iree-base-runtime
    python benchmarks/frameworks.py [SAVED_MODEL=EQUIVALENT.tflite ...]

Each additional SavedModel is timed against TensorFlow and its equivalent .tflite file, at that file's shapes.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import measure_median_milliseconds

IMAGE = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
ZEROS = f"numpy.zeros({IMAGE.shape}, 'float32')"
PROCESSES = {
    "first result": {
        "tensorkiln": f"import numpy, tensorkiln; tensorkiln.load(MODEL)({ZEROS})",
        "tensorflow": f"import numpy, tensorflow as tf; model = tf.saved_model.load(MODEL); model.serve({ZEROS})",
    },
    "conversion": {
        "tensorkiln": "import tensorkiln; tensorkiln.convert(MODEL)",
        "tensorflow": "import tensorflow as tf; tf.lite.TFLiteConverter.from_saved_model(MODEL).convert()",
    },
}


def print_timings(title, calls):
    print(
        f"{title}:",
        ", ".join(f"{name} {ms:.3f} ms" for name, ms in measure_median_milliseconds(calls).items()),
        flush=True,
    )


def benchmark_stablehlo():
    os.environ["KERAS_BACKEND"] = "jax"
    import jax
    import keras
    from iree import compiler, runtime

    import tensorkiln

    network = keras.applications.MobileNetV2(weights=None)
    jitted = jax.jit(lambda x: network(x, training=False))
    text = jax.export.export(jitted)(IMAGE).mlir_module()
    model = tensorkiln.load(text.encode(), threads=1)
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3"]
    code = compiler.compile_str(text, target_backends=["llvm-cpu"], input_type="stablehlo", extra_args=flags)
    module = runtime.load_vm_flatbuffer(code, driver="local-sync")
    calls = {"tensorkiln": lambda: model(IMAGE), "xla": lambda: jitted(IMAGE).block_until_ready()}
    print_timings("StableHLO", calls | {"iree": lambda: module.main(IMAGE)})


def export_model(directory):
    import keras

    keras.applications.MobileNetV2(weights=None).export(directory, verbose=False)


def benchmark_saved_model(directory, tflite_path):
    import tensorflow as tf

    import tensorkiln

    model, tflite_model = (tensorkiln.load(path, threads=1) for path in (directory, tflite_path))
    x = np.random.default_rng(0).uniform(-1, 1, tflite_model.inputs[0].shape).astype(np.float32)
    loaded, tensor = tf.saved_model.load(directory), tf.constant(x)
    calls = {
        "tensorkiln": lambda: model(x),
        "tflite": lambda: tflite_model(x),
        "tensorflow": lambda: loaded.serve(tensor),
    }
    print_timings(Path(directory).name, calls)


def measure_process(script, model):
    """Returns the time and peak memory of the fastest of three runs, each with an empty cache."""
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            command, start = [sys.executable, "-c", f"MODEL = {model!r}; {script}"], time.perf_counter()
            child = subprocess.Popen(command, env=os.environ | {"TENSORKILN_CACHE": cache}, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0, script
            runs.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
    return "{:.1f} s and {:.0f} MiB".format(*min(runs))


def run_in_subprocess(function, *arguments):
    """Keras selects its backend once per process."""
    process = multiprocessing.Process(target=function, args=arguments)
    process.start()
    process.join()


def main():
    with tempfile.TemporaryDirectory() as directory:
        run_in_subprocess(export_model, directory)
        for title, scripts in PROCESSES.items():
            print(
                f"{title}:",
                ", ".join(f"{name} {measure_process(s, directory)}" for name, s in scripts.items()),
                flush=True,
            )
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    run_in_subprocess(benchmark_stablehlo)
    for pair in sys.argv[1:]:
        run_in_subprocess(benchmark_saved_model, *pair.split("="))


if __name__ == "__main__":
    main()
