"""Rejecting an output path that would overwrite an input."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorkiln.errors import InputError
from tensorkiln.loader.files import Bytes, PathLike
from tensorkiln.loader.source import SAVED_MODEL_FILES, get_saved_model_directory

# Other files in a SavedModel's directory, such as an earlier conversion's result, are not part of the model.
_SAVED_MODEL_PATTERNS = (*SAVED_MODEL_FILES, "fingerprint.pb", "keras_metadata.pb", "variables/**", "assets*/**")


def check_output_path(
    output: PathLike | None, model: PathLike | Bytes, data_paths: Iterable[PathLike | None] = ()
) -> None:
    """`data_paths` are files of arrays, or directories of them. Links to an input count as the input."""
    if output is None or not os.path.isfile(output):  # a new file, a pipe or a device
        return
    for path in _list_input_files(model, data_paths):
        if os.path.isfile(path) and os.path.samefile(output, path):
            raise InputError(f"the output {output} would overwrite the input {path}; choose another output path")


def _list_input_files(model: PathLike | Bytes, data_paths: Iterable[PathLike | None]) -> Iterator[PathLike]:
    if isinstance(model, str | os.PathLike):
        yield model
        if directory := get_saved_model_directory(model):
            for pattern in _SAVED_MODEL_PATTERNS:
                yield from Path(directory).glob(pattern)
    for path in filter(None, data_paths):
        yield from Path(path).glob("*.np[yz]") if os.path.isdir(path) else [path]
