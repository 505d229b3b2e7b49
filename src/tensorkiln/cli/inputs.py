"""The inputs of `run` and `bench`: from NumPy's files, or seeded random ones."""

import math
import os
import zipfile
import zlib
from collections.abc import Sequence

import click
import numpy as np

from tensorkiln.cli.options import combine_decorators
from tensorkiln.engine import Engine
from tensorkiln.errors import InputError
from tensorkiln.loader import arguments
from tensorkiln.loader.memory import Array
from tensorkiln.loader.signature import Shape, TensorInfo
from tensorkiln.model import Model

input_options = combine_decorators(
    click.option("--input", "files", metavar="[NAME=]FILE", multiple=True,
                 help="A .npy file for the next or the named input, or a .npz file of named ones."),
    click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For random inputs."),
)  # fmt: skip


def get_inputs(model: Model, files: Sequence[str], seed: int) -> list[Array]:
    if files:
        return _load_inputs(model.inputs, files)
    return generate_random_inputs(model.engine, model.signature, model.inputs, seed)


def generate_random_inputs(engine: Engine, signature: str, infos: Sequence[TensorInfo], seed: int) -> list[Array]:
    default_shapes = engine.get_description(signature)["default_shapes"] or [None] * len(infos)
    shapes = [_choose_shape(info, default) for info, default in zip(infos, default_shapes, strict=True)]
    if engine.get_value_inputs(signature) or any(info.static_shape is None for info in infos):
        _check_sizes(infos, shapes)
    generator = np.random.default_rng(seed)
    return [_generate_random_array(info, shape, generator) for info, shape in zip(infos, shapes, strict=True)]


def _choose_shape(info: TensorInfo, default: Sequence[int] | None) -> Shape:
    if info.shape is None:
        if default is None and info.dtype.kind != "O":
            raise InputError(f"the rank of the input {info.name!r} is unknown; give --shape {info.name}=... or --input")
        return tuple(default or ())
    fallback = default if default is not None and len(default) == len(info.shape) else [1] * len(info.shape)
    return tuple(
        default_extent if extent is None else extent
        for extent, default_extent in zip(info.shape, fallback, strict=True)
    )


def _check_sizes(infos: Sequence[TensorInfo], shapes: Sequence[Shape]) -> None:
    """`load` checks the sizes only if it can compile the model immediately."""
    from tensorkiln.ir.limits import get_memory_limit

    if (
        sum(math.prod(shape) * info.dtype.itemsize for info, shape in zip(infos, shapes, strict=True))
        > get_memory_limit()
    ):
        raise InputError("the inputs do not fit this machine's memory")


def _generate_random_array(info: TensorInfo, shape: Shape, generator: np.random.Generator) -> Array:
    """Wide integers are mostly indices and counts, so they stay small."""
    dtype = info.dtype
    if dtype.kind == "O":
        return np.zeros(shape, dtype)  # so that lowering reports the unsupported type
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return np.asarray(generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    if dtype.kind == "b" or "int" in dtype.name:
        return generator.integers(0, 2, shape, np.uint8).astype(dtype)
    values = np.asarray(generator.random(shape, np.float32) * 2 - 1).astype(dtype, copy=False)
    if dtype.kind == "c":
        values.imag = generator.random(shape, np.float32) * 2 - 1
    return values


def get_input_paths(files: Sequence[str]) -> list[str]:
    return [_split_argument(text)[1] for text in files]


def _split_argument(text: str) -> tuple[str, str]:
    """The name, which may be empty, and the path of `[NAME=]FILE`."""
    name, _, path = ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
    return name, path


def _load_inputs(infos: Sequence[TensorInfo], files: Sequence[str]) -> list[Array]:
    positional, named = [], {}
    for text in files:
        name, path = _split_argument(text)
        for key, array in _load_arrays(path, name):
            if key in named:
                raise InputError(f"the input {key!r} was given twice")
            if key:
                named[key] = array
            else:
                positional.append(array)
    arrays = arguments.bind_arguments(infos, positional, named)
    return [
        arguments.convert_input(_restore_dtype(array, info), info) for array, info in zip(arrays, infos, strict=True)
    ]


def _load_arrays(path: str, name: str) -> list[tuple[str, Array]]:
    """Returns (input name, array) pairs. The name is empty for a positional array, as in `np.savez(file, a, b)`."""
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return [(name, content)]
        with content:
            if name and len(content) > 1 and name not in content:
                raise InputError(f"{path} has no array {name!r}")
            if name:
                return [(name, content[name if name in content else content.files[0]])]
            return [("" if key == f"arr_{number}" else key, content[key]) for number, key in enumerate(content)]
    except ValueError, EOFError, IndexError, zipfile.BadZipFile, zlib.error:
        raise InputError(f"{path} is not a .npy or .npz file of numbers") from None


def _restore_dtype(array: Array, info: TensorInfo) -> Array:
    """NumPy's files store bfloat16 and other extension dtypes as raw bytes."""
    is_raw = array.dtype.kind == info.dtype.kind == "V" and array.itemsize == info.dtype.itemsize
    return array.view(info.dtype) if is_raw else array
