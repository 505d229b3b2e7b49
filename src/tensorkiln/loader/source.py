"""A model's source files, and its identity in the cache."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

from tensorkiln.errors import Error, InputError, InternalError, ModelError, report_internal_errors
from tensorkiln.loader.cache import Cache
from tensorkiln.loader.files import Bytes, PathLike
from tensorkiln.loader.memory import OutOfMemoryError
from tensorkiln.loader.source_file import SourceFile, report_read_errors

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
SINGLE_FILE = ""  # the key of a model that is one file


class Source:
    """A snapshot of a model's files. No reader opens a path, so the compiled content is the hashed content."""

    def __init__(
        self,
        origin: PathLike | Bytes,
        signature: str | None = None,
        inputs: Iterable[str] | None = None,
        outputs: Iterable[str] | None = None,
    ) -> None:
        self.signature = signature
        self.inputs, self.outputs = _normalize_names(inputs), _normalize_names(outputs)
        self.name = ""
        self.files: Mapping[str, SourceFile]  # for a SavedModel, keyed by relative path, the graph file first
        if isinstance(origin, Bytes):
            self.files = {SINGLE_FILE: SourceFile(bytes(origin))}
        elif isinstance(origin, str | os.PathLike):
            self.name = os.fspath(origin)
            with self.annotate_errors():
                self.files = _open_files(os.path.abspath(self.name))
        else:
            raise InputError(f"a model is given as a path or as bytes, not as a {type(origin).__name__}")

    @property
    def is_saved_model(self) -> bool:
        """Whether the model was read from a SavedModel's directory."""
        return SINGLE_FILE not in self.files

    @property
    def content(self) -> bytes:
        with self.annotate_errors():
            return next(iter(self.files.values())).read()

    def get_identity(self, cache: Cache) -> str:
        """Changes with the model's content and with the subgraph that is extracted from it."""
        with self.annotate_errors():
            digests = {name: file.get_digest(cache) for name, file in self.files.items()}
        subgraph = (self.signature, self.inputs, self.outputs) if self.inputs or self.outputs else None
        return repr((digests, subgraph))

    @contextlib.contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """The boundary of the compiler: adds the file name to errors, and reports bugs as InternalError."""
        prefix = f"{self.name}: " if self.name else ""
        try:
            with report_internal_errors():
                yield
        except (Error, InternalError) as error:
            if not str(error).startswith(prefix.rstrip()):
                error.args = (f"{prefix}{error}",)
            raise
        except MemoryError as error:  # NumPy's message includes the size and the shape
            raise OutOfMemoryError(f"{prefix}there is not enough memory. {error}".removesuffix(". ")) from None


def get_saved_model_directory(path: PathLike) -> str | None:
    """The directory of the SavedModel that `path` names, as a directory or by its graph file."""
    if os.path.isdir(path):
        return os.fspath(path)
    return os.path.dirname(os.path.abspath(path)) if os.path.basename(path) in SAVED_MODEL_FILES else None


def _open_files(path: str) -> dict[str, SourceFile]:
    if (directory := get_saved_model_directory(path)) is None:
        return {SINGLE_FILE: SourceFile.open(path)}
    if path == directory:
        path = next(filter(os.path.isfile, (os.path.join(directory, name) for name in SAVED_MODEL_FILES)), "")
        if not path:
            raise ModelError("the directory is not a SavedModel: it has no saved_model.pb")
    files, variables = {os.path.basename(path): SourceFile.open(path)}, os.path.join(directory, "variables")
    with report_read_errors():
        names = sorted(os.listdir(variables)) if os.path.isdir(variables) else []
    for name in names:
        is_shard, path = name.startswith("variables.data-"), os.path.join(variables, name)
        if (is_shard or name == "variables.index") and os.path.isfile(path):
            try:
                files[f"variables/{name}"] = SourceFile.open(path, has_size_limit=not is_shard)
            except ModelError as error:
                raise type(error)(f"variables/{name}: {error}") from None
    return files


def _normalize_names(names: Iterable[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)
