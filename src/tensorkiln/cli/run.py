"""`tensorkiln run`"""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from tensorkiln.cli.inputs import get_input_paths, get_inputs, input_options
from tensorkiln.cli.options import (
    device_option,
    escape_unprintable,
    json_option,
    model_options,
    report_errors,
    threads_option,
)
from tensorkiln.errors import InputError
from tensorkiln.loader.files import write_file_atomically
from tensorkiln.loader.memory import Array
from tensorkiln.loader.output_paths import check_output_path
from tensorkiln.loader.signature import format_shape
from tensorkiln.model import load

_MAX_PRINTED_ELEMENTS = 64


@click.command()
@model_options
@input_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write a .npz file, or .npy for one output.")
@threads_option
@device_option
@json_option
def command(model: Path, files: tuple[str, ...], seed: int, output: Path | None, as_json: bool, **options: Any) -> None:
    """Run a model once, and print its outputs.

    Without --input, the inputs are random.
    """
    with report_errors(model):
        check_output_path(output, model, get_input_paths(files))
        loaded = load(model, **options)
        results = loaded(*get_inputs(loaded, files, seed))
        if output:
            write_file_atomically(
                output, _serialize_npy(results) if output.suffix == ".npy" else _serialize_npz(results)
            )
        if as_json:
            click.echo(
                json.dumps({name: _describe_array(array, with_values=not output) for name, array in results.items()})
            )
        else:
            click.echo("\n".join(_format_array(name, array) for name, array in results.items()))


def _serialize_npy(results: Mapping[str, Array]) -> bytes:
    if len(results) != 1:
        raise InputError(f"the model has {len(results)} outputs, so write a .npz file")
    np.save(buffer := io.BytesIO(), next(iter(results.values())), allow_pickle=False)
    return buffer.getvalue()


def _serialize_npz(results: Mapping[str, Array]) -> bytes:
    """`np.savez` would treat an output named `file` as its `file` parameter."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{_sanitize_member_name(name)}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()


def _sanitize_member_name(name: str) -> str:
    """Prevents path traversal out of the directory into which the archive is extracted."""
    parts = escape_unprintable(name).replace("\\", "_").split("/")
    return "/".join("_" if part in ("", "..") else part for part in parts)


def _format_array(name: str, array: Array) -> str:
    lines = [f"{escape_unprintable(name)}: {array.dtype}{format_shape(array.shape)}"]
    if array.size > _MAX_PRINTED_ELEMENTS and array.dtype.kind in "iuf":
        max_index = format_shape(tuple(map(int, np.unravel_index(array.argmax(), array.shape))))
        lines[0] += f"  from {array.min():.6g} to {array.max():.6g}, greatest at {max_index}"
    shown = array.ravel() if array.size > _MAX_PRINTED_ELEMENTS else array
    lines.append(
        "  " + np.array2string(shown, 100, precision=5, prefix="  ", threshold=_MAX_PRINTED_ELEMENTS, edgeitems=4)
    )
    return "\n".join(lines)


def _describe_array(array: Array, with_values: bool) -> dict[str, Any]:
    """A complex number becomes a pair, and a non-finite value a string, since JSON has neither."""
    description: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
    if with_values:
        values = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        if not (is_finite := np.isfinite(values)).all():
            values = np.where(is_finite, values.astype(float).astype(object), values.astype(float).astype(str))
        description["values"] = values.tolist()
    return description
