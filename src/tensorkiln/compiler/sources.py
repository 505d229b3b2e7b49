"""Choosing the reader for a model."""

import functools
from collections.abc import Iterable

from tensorkiln.compiler.garbage_collection import raise_gc_threshold
from tensorkiln.dialects import func
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.detection import convert_to_utf8, detect_format, reject_lfs_pointer
from tensorkiln.ir import Operation
from tensorkiln.ir.limits import get_memory_limit
from tensorkiln.loader.files import Bytes, PathLike
from tensorkiln.loader.source import Source

DEFAULT_SIGNATURES = ("serving_default", "main")


def read_model(
    source: Source | PathLike | Bytes,
    signature: str | None = None,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
) -> Operation:
    """If a signature is chosen, it is the module's only public function."""
    source = source if isinstance(source, Source) else Source(source, signature, inputs, outputs)
    module, _ = read_signatures(source, source.signature, shares_state=False)
    if source.signature is not None:
        keep_signature(module, source.signature)
    return module


@raise_gc_threshold()
def read_signatures(source: Source, key: str | None, shares_state: bool = True) -> tuple[Operation, list[str]]:
    """A module that defines the signature `key`, or else the default one, and the keys of all the model's signatures.

    A SavedModel's module defines only that signature. With `shares_state`, the others may run between its calls.
    """
    with source.annotate_errors():
        content = convert_to_utf8(source.content)
        if (format := detect_format(content, source.name)) == "tensorflow":
            from tensorkiln.formats import tensorflow

            read_file = functools.partial(_read_checkpoint_file, source) if source.is_saved_model else None
            return tensorflow.read_signature(content, key, source.inputs, source.outputs, read_file, shares_state)
        if source.inputs or source.outputs:
            raise InputError("`inputs` and `outputs` select a subgraph, and only a GraphDef supports that")
        if format == "tflite" and (shares_state or key is not None):
            from tensorkiln.formats.tflite import reader as tflite

            module, keys = tflite.read_signature(content, key)
        else:
            module = _read_file(format, content, source.name or "<model>")
            keys = list(func.get_entry_points(module))
        if key is not None and key not in keys:
            raise InputError(f"there is no signature {key!r}; the model has {', '.join(keys) or 'none'}")
        return module, keys


def _read_file(format: str, content: bytes, name: str) -> Operation:
    if format == "tflite":
        from tensorkiln.formats.tflite import reader as tflite

        return tflite.read_model(content)
    if format == "mlir":
        from tensorkiln.compiler.pass_manager import run_pipeline
        from tensorkiln.compiler.pass_table import FLATTEN_TUPLES
        from tensorkiln.formats.mlir import reader as mlir

        module = mlir.read_model(content, name)
        run_pipeline(module, [FLATTEN_TUPLES])  # so that each input and output is one tensor
        return module
    from tensorkiln.formats import keras

    return keras.read_model(content, name)


def _read_checkpoint_file(source: Source, name: str) -> bytes:
    if (file := source.files.get(name)) is None:
        raise ModelError(f"the variables cannot be read: {name} is missing")
    if file.size > get_memory_limit():
        raise UnsupportedError(f"{name} has {file.size / 2**30:.1f} GiB, which exceeds the memory limit")
    reject_lfs_pointer(content := file.read(), name)
    return content


def keep_signature(module: Operation, key: str) -> None:
    for name, function in func.get_entry_points(module).items():
        if name != key:
            function.attributes["sym_visibility"] = "private"


def get_default_signature(module: Operation) -> str:
    """A .tflite file's first signature; otherwise one in DEFAULT_SIGNATURES, or the only one."""
    entries = func.get_entry_points(module)
    if not entries:
        raise ModelError("the model has no public function")
    first = next(iter(entries))
    if len(entries) == 1 or "tfl.subgraph" in entries[first].attributes:
        return first
    if conventional := [key for key in DEFAULT_SIGNATURES if key in entries]:
        return conventional[0]
    raise InputError(f"choose a signature: the model has {', '.join(entries)}")
