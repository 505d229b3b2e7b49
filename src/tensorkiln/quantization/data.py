"""Normalizes calibration data in any supported format to lists of calls that match a function's inputs."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.errors import InputError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Array

Call = list[Array]  # one array per argument
Calibration = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]


def read_calls(data: Calibration, functions: Mapping[str, Operation]) -> dict[str, list[Call]]:
    """Returns the calls per entry point. With several entry points, each item is a (signature, inputs) pair."""
    calls: dict[str, list[Call]] = {name: [] for name in functions}
    is_stack = isinstance(data, np.ndarray | Mapping) or (isinstance(data, str | os.PathLike) and os.path.isfile(data))
    for label, item in _iter_items(data):
        try:
            signature, inputs = _resolve_signature(item, functions)
            calls[signature] += _split_into_calls(inputs, functions[signature], is_stack)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
    for name, signature_calls in calls.items():
        if not signature_calls:
            raise InputError("the calibration data is empty" + (f" for the signature {name}" if len(calls) > 1 else ""))
    return calls


def _iter_items(data: Calibration) -> Iterator[tuple[str, Any]]:
    """Yields (label, item) pairs; the label identifies the item in error messages."""
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        files = sorted(file for file in path.iterdir() if file.suffix in (".npy", ".npz")) if path.is_dir() else [path]
        yield from ((str(file), _load_file(file)) for file in files)
    elif isinstance(data, np.ndarray | Mapping):
        yield "the calibration data", data
    elif isinstance(data, Iterable):
        yield from ((f"calibration item {index}", item) for index, item in enumerate(data))
    elif callable(data):
        yield from _iter_items(data())
    else:
        raise InputError(f"calibration data must be a path, an array or an iterable, not {type(data).__name__}")


def _load_file(file: Path) -> Array | dict[str, Array]:
    try:
        content: Array | np.lib.npyio.NpzFile = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror or error}") from None
    except ValueError, EOFError, MemoryError, zipfile.BadZipFile:
        raise InputError(f"{file}: not a .npy or .npz file of numbers") from None


def _resolve_signature(item: Any, functions: Mapping[str, Operation]) -> tuple[str, Any]:
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        if item[0] in functions:
            return item[0], item[1]
        if len(functions) == 1 and item[0] == "serving_default":
            return next(iter(functions)), item[1]
        raise InputError(f"there is no signature {item[0]!r}, only {', '.join(functions)}")
    if len(functions) > 1:
        raise InputError(f"choose one signature of {', '.join(functions)}, or pass (signature, inputs) pairs")
    return next(iter(functions)), item


def _split_into_calls(item: Any, function: Operation, is_stack: bool) -> list[Call]:
    """An `item` that matches the input shapes is one call, unless `is_stack` and it splits evenly into samples."""
    names, arguments = func.get_input_names(function), function.body.arguments
    arrays = [_convert_input(*entry) for entry in zip(names, arguments, _order_inputs(item, names), strict=True)]
    columns = [_split_samples(*entry) for entry in zip(names, arguments, arrays, strict=True)]
    is_uneven = len({len(column) for column in columns}) > 1
    is_call = all(
        x.partial_shape is None or _matches_shape(a.shape, x.partial_shape)
        for a, x in zip(arrays, arguments, strict=True)
    )
    if is_call and (is_uneven or not is_stack):
        return [arrays]
    if is_uneven:
        counts = ", ".join(f"{len(column)} for {name}" for name, column in zip(names, columns, strict=True))
        raise InputError(f"the inputs have different numbers of samples: {counts}")
    return [list(call) for call in zip(*columns, strict=True)]


def _order_inputs(item: Any, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(item, Mapping):
        if len(item) == len(names) == 1:
            return list(item.values())
        if missing := [name for name in names if name not in item]:
            raise InputError(f"missing inputs {', '.join(missing)}; got {', '.join(map(str, item))}")
        return [item[name] for name in names]
    is_list = isinstance(item, list | tuple) and not (len(names) == 1 and len(item) > 1 and np.isscalar(item[0]))
    arrays = item if is_list else [item]
    if len(arrays) != len(names):
        raise InputError(f"expected {len(names)} arrays ({', '.join(names)}), not {len(arrays)}")
    return list(arrays)


def _split_samples(name: str, argument: Value, array: Array) -> list[Array]:
    """Splits `array` into per-call samples. It is one sample or a stack of them, with or without a batch axis."""
    if (expected_shape := argument.partial_shape) is None:
        return [array]
    has_batch = bool(expected_shape) and expected_shape[0] in (1, None)
    if has_batch and array.ndim and _matches_shape(array.shape[1:], expected_shape[1:]):
        return list(array[:, None])
    if _matches_shape(array.shape, expected_shape):
        return [array]
    if has_batch and _matches_shape(array.shape, expected_shape[1:]):
        return [array[None]]
    if array.ndim and _matches_shape(array.shape[1:], expected_shape):
        return [array[row, ...] for row in range(len(array))]
    if (
        expected_shape
        and (batch := expected_shape[0])
        and array.ndim
        and len(array) > batch
        and _matches_shape(array.shape[1:], expected_shape[1:])
    ):
        return [array[start : start + batch] for start in range(0, len(array) - batch + 1, batch)]
    extents = ", ".join("?" if extent is None else str(extent) for extent in expected_shape)
    raise InputError(f"{name} has the shape ({extents}), which {array.shape} does not fit")


def _convert_input(name: str, argument: Value, provided: Any) -> Array:
    try:
        array = np.asarray(provided)
    except ValueError:
        raise InputError(f"{name} is not a rectangular array") from None
    dtype = argument.scalar.dtype
    if array.dtype.kind not in "biufc" or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise InputError(f"{name} must hold {dtype} numbers, not {array.dtype}")
    if not array.size:
        raise InputError(f"{name} is empty")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=not isinstance(provided, np.memmap))  # a generator may reuse its buffer
    if not np.isfinite(converted).all():
        raise InputError(f"{name} contains NaN or infinity")
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise InputError(f"{name} contains values outside the range of {dtype}")
    return converted


def _matches_shape(shape: Sequence[int], expected_shape: Sequence[int | None]) -> bool:
    return len(shape) == len(expected_shape) and all(
        expected in (None, actual) for actual, expected in zip(shape, expected_shape, strict=True)
    )
