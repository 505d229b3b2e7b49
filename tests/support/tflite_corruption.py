"""Seeded corruption of .tflite files. Each corrupt file must compile or be rejected with an `Error`.

For a longer run: PYTHONPATH=tests python -m support.tflite_corruption --count 500 MODEL.tflite ...
"""

import argparse
import contextlib
import random
import traceback
from pathlib import Path

import flatbuffers
import numpy as np

from support.oracles import litert_schema as litert
from tensorkiln import Error
from tensorkiln.backends.cpu import targets
from tensorkiln.compiler import code_generation
from tensorkiln.compiler.lowering import find_value_inputs, lower_module
from tensorkiln.dialects import func
from tensorkiln.formats.tflite import catalog
from tensorkiln.formats.tflite.reader import read_model
from tensorkiln.formats.tflite.tensors import File
from tensorkiln.ir import verify

NUMBERS = (0, 1, 2, 3, 4, 5, 6, 7, 9, 17, 100, -1, -2, 1 << 20, (1 << 31) - 1, -(1 << 31))
FLOATS = (0.0, -1.0, 1e-40, 1e-12, 1e12, 3e38, float("inf"), float("nan"))


def corrupt_bytes(content, rng):
    corrupted = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        corrupted[rng.choice((1, -1)) * rng.randrange(min(len(content), 4096))] = rng.choice(
            (0, 1, 128, 255, rng.randrange(256))
        )
    return bytes(corrupted)


def _iterate_fields(table):
    """Yields every (table, field name) pair under `table`, a LiteRT schema object."""
    for name, value in vars(table).items():
        children = [child for child in (value if isinstance(value, list) else [value]) if hasattr(child, "Pack")]
        if value is not None and not isinstance(value, bytes | str) and not children:
            yield table, name
        for child in children:
            yield from _iterate_fields(child)


def _mutate_value(value, rng):
    if not isinstance(value, list | np.ndarray):
        return rng.choice(FLOATS if isinstance(value, float) else (*NUMBERS, rng.randrange(210)))
    items = np.asarray(value).tolist()
    index, edit = rng.randrange(len(items) or 1), rng.randrange(5)
    items[index : index + (edit > 0)] = [] if edit == 1 else [_mutate_value(items[0] if items else 0, rng)]
    return items


def corrupt_fields(content, rng):
    """Returns a well-formed flatbuffer, which exercises later compiler stages than corrupt bytes do."""
    while True:
        model = litert.ModelT.InitFromPackedBuf(content, 0)
        fields = [(table, name) for table, name in _iterate_fields(model) if name != "data" or len(table.data) <= 64]
        for table, name in rng.sample(fields, rng.choice((1, 1, 2))):
            setattr(table, name, _mutate_value(getattr(table, name), rng))
        builder = flatbuffers.Builder()
        with contextlib.suppress(TypeError, OverflowError, AttributeError):  # the number does not fit the field
            builder.Finish(model.Pack(builder), b"TFL3")
            return bytes(builder.Output())


def can_compile(content):
    try:
        catalog.build_model_metadata(File(content), True)
        module = read_model(content)
        key, function = next(iter(func.get_entry_points(module).items()))
        shapes = dict(zip(func.get_input_names(function), function["tk.default_shapes"], strict=True))
        lower_module(module, [key], shapes, {name: np.ones(shapes[name]) for name in find_value_inputs(module, key)})
    except Error:
        return False
    verify(module)
    with contextlib.suppress(Error):
        code_generation.generate_program(module, targets.detect_host_target())
    return True


def corrupt_model(content, seed):
    return (corrupt_fields if seed % 4 else corrupt_bytes)(content, random.Random(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=100, help="corrupt copies per model")
    options = parser.parse_args()
    for path in options.models:
        for seed in range(options.count):
            try:
                can_compile(corrupt_model(path.read_bytes(), seed))
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                print(f"{path.name}, seed {seed}: {error!r} at {frame.filename}:{frame.lineno}", flush=True)


if __name__ == "__main__":
    main()
