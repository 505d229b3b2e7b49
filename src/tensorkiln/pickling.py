"""The pickle format of a `Model`: a call of `tensorkiln.model._restore` on a dict of built-in types.

Stored pickles depend on that function's name and the dict's keys, and on nothing else.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.loader.memory import Array
from tensorkiln.loader.source import SINGLE_FILE, Source
from tensorkiln.loader.source_file import SourceFile

VERSION = 2


def serialize_model(
    source: Source, signature: str, options: Mapping[str, Any], state: dict[tuple[str, int], Array]
) -> dict[str, Any]:
    with source.annotate_errors():
        files = {name: file.read() for name, file in source.files.items()}
    return {
        "version": VERSION,
        "name": source.name,
        "files": files,
        "loaded_signature": source.signature and str(source.signature),
        "inputs": source.inputs and list(map(str, source.inputs)),
        "outputs": source.outputs and list(map(str, source.outputs)),
        "signature": str(signature),
        "shapes": dict(options["shapes"]),
        "threads": options["threads"] and int(options["threads"]),
        "device": str(options["device"]),
        "replicas": int(options["replicas"]),
        "state": _serialize_state(state),
    }


def restore_source(data: dict[str, Any]) -> Source:
    if data["version"] != VERSION:
        raise ModelError(f"the pickle has format version {data['version']}, and this tensorkiln reads up to {VERSION}")
    source = Source(b"", data["loaded_signature"], data["inputs"], data["outputs"])
    source.name, source.files = data["name"], {name: SourceFile(content) for name, content in data["files"].items()}
    return source


def restore_state(data: dict[str, Any]) -> dict[tuple[str, int], Array]:
    return {(name, len(value)): np.frombuffer(value, np.uint8) for name, value in data["state"]}


def _serialize_state(variables: dict[tuple[str, int], Array]) -> list[tuple[str, bytes]]:
    return [(name, value.tobytes()) for (name, _), value in variables.items()]


def migrate_version_1(
    arguments: tuple[Any, ...], signature: str, variables: dict[tuple[str, int], Array]
) -> dict[str, Any]:
    """Version 1 passed these three arguments. Its `loader.source.Source` only carries old attributes."""
    source, shapes, threads, device, replicas = arguments
    old = vars(source)
    files = (
        _read_version_1_directory(old["path"], old["_digest"]) if old["is_folder"] else {SINGLE_FILE: old["_content"]}
    )
    data = {key: old[key] for key in ("name", "inputs", "outputs")}
    data |= {"version": 2, "files": files, "loaded_signature": old["signature"], "signature": signature}
    data |= {"shapes": shapes, "threads": threads, "device": device, "replicas": replicas}
    return data | {"state": _serialize_state(variables)}


def _read_version_1_directory(directory: str, expected_digest: str) -> dict[str, bytes]:
    """Version 1 stores a SavedModel's path, and a digest of its graph, its index and its files' sizes and mtimes."""

    def hash_bytes(content: bytes) -> str:
        is_small = len(content) < 8 << 20
        return (hashlib.blake2b(content, digest_size=16) if is_small else hashlib.sha256(content)).hexdigest()[:32]

    with (source := Source(directory)).annotate_errors():
        files = {name: file.read() for name, file in source.files.items()}
        paths = [Path(directory, name) for name in ("saved_model.pb", "saved_model.pbtxt", "variables/variables.index")]
        components: list[object] = [hash_bytes(path.read_bytes()) for path in paths if path.is_file()]
        for path in sorted(Path(directory).glob("variables/*")):
            components.append((path.name, path.stat().st_size, path.stat().st_mtime_ns))
        if hash_bytes(repr(components).encode()) != expected_digest:
            raise ModelError("the SavedModel's files or their modification times have changed since it was pickled")
    return files
