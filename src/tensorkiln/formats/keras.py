"""Imports Keras files by having Keras export them as StableHLO.

Keras selects its backend once per process, so the export runs in a subprocess that executes this module.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorkiln.dialects import func
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.keras_legacy import upgrade_model_file
from tensorkiln.formats.mlir.parser import parse_module
from tensorkiln.ir import Operation

_SUBPROCESS_ENVIRONMENT = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
_MAX_ERROR_LENGTH = 400  # characters of a Keras error message


def read_model(content: bytes, name: str) -> Operation:
    if not all(map(importlib.util.find_spec, ("jax", "keras"))):
        raise UnsupportedError('reading a Keras file needs Keras and JAX: pip install ".[keras]"')
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result")
        path = Path(
            directory, "input.h5" if content.startswith(b"\x89HDF") else "input.keras"
        )  # Keras needs the suffix
        path.write_bytes(content)
        command = [sys.executable, "-P", "-m", __name__, str(path), str(result_path)]
        environment = {**os.environ, **_SUBPROCESS_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise ModelError(f"Keras ended with status {process.returncode}: {process.stderr[-_MAX_ERROR_LENGTH:]}")
        header, _, text = result_path.read_text("utf-8").partition("\n")
    metadata = json.loads(header)
    if "error" in metadata:
        raise ModelError(f"Keras cannot export the model: {metadata['error'].replace(str(path), name)}")
    module = parse_module(text, f"{name} as StableHLO")
    func.get_functions(module)["main"].attributes.update({f"tk.{key}": tuple(names) for key, names in metadata.items()})
    return module


def _get_tensor_names(structure: Any, layer_names: Iterable[str]) -> list[str]:
    """Returns the sorted keys of a flat dict (Keras's flattening order), and otherwise `layer_names`."""
    is_flat = isinstance(structure, dict) and all(hasattr(member, "shape") for member in structure.values())
    return [str(key) for key in sorted(structure)] if is_flat else list(layer_names)


def _export_model(path: str) -> tuple[dict[str, Any], str]:
    import jax
    import keras

    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if stateful := [layer.name for layer in model._flatten_layers() if getattr(layer, "stateful", False)]:
        raise ValueError(f"stateful layers are not supported: {', '.join(stateful)}")
    try:
        inputs = model.inputs
    except AttributeError:
        raise ValueError("it must be a functional or a built sequential model") from None
    structure, results = (model.input, model.output) if isinstance(model, keras.Function) else (inputs[0], None)

    def run_model(*arrays: Any) -> list[Any]:
        return list(keras.tree.flatten(model(keras.tree.pack_sequence_as(structure, arrays), training=False)))

    def export_with_batch(batch: str) -> Any:
        """Exports with `batch` as every input's dynamic batch size. Other dynamic dimensions are independent."""
        scope, specs = jax.export.SymbolicScope(), []
        for input_index, x in enumerate(inputs):
            extents = [str(n or (f"open_{input_index}_{axis}" if axis else batch)) for axis, n in enumerate(x.shape)]
            specs.append(jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(extents), scope=scope), x.dtype))
        return jax.export.export(jax.jit(run_model, keep_unused=True))(*specs)

    jax.config.update("jax_enable_x64", any(x.dtype in ("int64", "float64") for x in inputs))
    try:
        exported = export_with_batch("batch")
    except TypeError, ValueError:  # a layer requires a static batch size
        exported = export_with_batch("1")
    names = {"inputs": _get_tensor_names(structure, (x.name for x in inputs))}
    if len(outputs := _get_tensor_names(results, getattr(model, "output_names", ()))) == len(exported.out_avals):
        names["outputs"] = outputs
    return names, exported.mlir_module()


def _format_error(error: BaseException) -> str:
    """Returns the message of `error` without the layer configuration dump and ANSI colors that Keras adds."""
    text = re.sub(r"\x1b\[\d+m| ?(using )?config=\{.*\}|Arguments received(?s:.*)", "", str(error))
    text = text.replace("'_DimExpr' object", "a dynamic dimension of an input")
    return " ".join(text.split())[:_MAX_ERROR_LENGTH]


def _run_export(path: str, result_path: str) -> None:
    try:
        metadata, text = _export_model(upgrade_model_file(path, Path(result_path).parent))
    except Exception as error:  # Keras has no dedicated exception type for an invalid file
        metadata, text = {"error": _format_error(error)}, ""
    Path(result_path).write_text(f"{json.dumps(metadata)}\n{text}", "utf-8")


if __name__ == "__main__":
    _run_export(*sys.argv[1:])
