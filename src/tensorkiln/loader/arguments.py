"""Validating a caller's arguments against a signature. No value is narrowed, and no array changes its dtype."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.loader.memory import Array
from tensorkiln.loader.signature import TensorInfo, format_shape

PartialShapes = Mapping[str, Sequence[int | None]]
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def _format_expected_inputs(inputs: Sequence[TensorInfo]) -> str:
    return "the model takes " + (", ".join(map(repr, inputs)) or "no input")


def check_input_names(names: Mapping[str, object] | None, inputs: Sequence[TensorInfo]) -> None:
    if not isinstance(names, Mapping | None):
        raise InputError(
            f"`shapes` maps each input's name to its extents, got {names!r}; {_format_expected_inputs(inputs)}"
        )
    input_names = {info.name for info in inputs}
    for name in names or ():
        if name not in input_names:
            raise InputError(f"there is no input {name!r}; {_format_expected_inputs(inputs)}")


def bind_arguments(inputs: Sequence[TensorInfo], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    if len(positional) > len(inputs):
        raise InputError(f"{len(positional)} inputs were given; {_format_expected_inputs(inputs)}")
    check_input_names(named, inputs)
    if duplicates := [info.name for info in inputs[: len(positional)] if info.name in named]:
        raise InputError(f"the input {duplicates[0]!r} was given twice")
    if missing := [info.name for info in inputs[len(positional) :] if info.name not in named]:
        raise InputError(f"the input {missing[0]!r} is missing; {_format_expected_inputs(inputs)}")
    return [*positional, *(named[info.name] for info in inputs[len(positional) :])]


def convert_input(value: Any, info: TensorInfo) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"the input {info.name!r} is not an array: {error}") from None
    if isinstance(value, int | float | complex | list | tuple) and not isinstance(value, np.generic):
        array = _convert_python_values(array, info)
    if array.dtype != info.dtype and array.dtype.newbyteorder() != info.dtype:
        message = f"the input {info.name!r} must be {info.dtype}, not {array.dtype}"
        if len(info.scales) == 1 and array.dtype.kind == "f":
            message += f"; quantize it as round(x / {info.scales[0]:.6g}) + {info.zero_points[0]}"
        raise InputError(message)
    if not info.accepts_shape(array.shape):
        raise InputError(
            f"the input {info.name!r} must have the shape {format_shape(info.shape)}, not {format_shape(array.shape)}"
        )
    return array.astype(info.dtype, copy=False)


def _convert_python_values(array: Array, info: TensorInfo) -> Array:
    """Python numbers have no width, so they are converted to `info.dtype` if its kind and range include them."""
    expected_kind = _KIND_ORDER.get(info.dtype.kind, 1 if "int" in info.dtype.name else 2)
    if array.size and _KIND_ORDER.get(array.dtype.kind, expected_kind + 1) > expected_kind:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(info.dtype)
    is_preserved = np.isfinite(converted) == np.isfinite(array) if expected_kind > 1 else converted == array
    if not np.all(is_preserved):
        raise InputError(f"the input {info.name!r} has a value that {info.dtype} cannot hold")
    return converted


def refine_shapes(inputs: Sequence[TensorInfo], shapes: PartialShapes | None) -> tuple[TensorInfo, ...]:
    """Returns `inputs` with their dynamic dimensions replaced by the extents in `shapes`."""
    shapes = shapes or {}
    return tuple(_refine_shape(info, shapes[info.name]) if info.name in shapes else info for info in inputs)


def _refine_shape(info: TensorInfo, extents: Sequence[int | None]) -> TensorInfo:
    try:
        shape = tuple(None if extent is None else operator.index(extent) for extent in extents)
    except TypeError:
        raise InputError(f"the shape of {info.name!r} must hold integers and None, not {extents!r}") from None
    if not info.accepts_shape(shape) or any(extent and extent < 0 for extent in shape):
        raise InputError(
            f"the input {info.name!r} has the shape {format_shape(info.shape)}, so not {format_shape(shape)}"
        )
    declared = shape if info.shape is None else info.shape
    return info._replace(shape=tuple(old if new is None else new for old, new in zip(declared, shape, strict=True)))
