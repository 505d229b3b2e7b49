"""One model's entries in the cache."""

import contextlib
import os
import weakref
from collections.abc import Callable

from tensorkiln.loader import cache, fingerprint, host
from tensorkiln.loader.files import Bytes
from tensorkiln.loader.library import Library, open_object, open_shared, open_shared_from_memory
from tensorkiln.loader.memory import Array
from tensorkiln.loader.requests import CompiledLibrary, CompileRequest
from tensorkiln.loader.source import Source

_BYPASS_VARIABLES = ("TENSORKILN_DUMP", "TENSORKILN_TIME")  # these need the passes to run
_LOADED_DATA: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()  # weights and state, by digest


class ModelCache:
    """Without a `source`, every lookup misses. `variant` names an edit that is applied to the model."""

    def __init__(self, source: Source | None, variant: str = "") -> None:
        is_enabled = source is not None and not any(map(os.environ.get, _BYPASS_VARIABLES))
        self._cache = cache.Cache(cache.get_cache_directory() if is_enabled else None)
        self._identity = ""
        if source and self._cache.directory:
            machine = host.get_processor_identity(), os.environ.get("TENSORKILN_CPU")
            identity = source.get_identity(self._cache), variant, machine, fingerprint.get_compiler_digest(self._cache)
            self._identity = cache.compute_digest(repr(identity).encode())

    def _get_entry_name(self, key: object, suffix: str) -> str:
        return cache.compute_digest(repr((self._identity, key)).encode()) + suffix

    def get_metadata[Metadata](self, key: object, compute: Callable[[], Metadata]) -> Metadata:
        """`compute` is called on a miss, and must return a JSON-serializable value."""
        name = self._get_entry_name(key, ".meta")
        if entry := self._cache.fetch_entry(name):
            return entry[1]  # type: ignore[no-any-return]
        self._cache.store_entry(name, [], metadata := compute())
        return metadata

    def get_library(
        self, request: CompileRequest, compile: Callable[[], CompiledLibrary]
    ) -> tuple[Library | None, CompiledLibrary]:
        """`compile` is called on a miss. The library is None if the system fails to load it."""
        name = self._get_entry_name(request, request.suffix)
        compiled, is_stored = self._fetch_library(name), True
        if compiled is None:
            with self._cache.lock_entry(name):
                if (compiled := self._fetch_library(name)) is None:
                    compiled, is_stored = self._store_library(name, compile())
        exports = compiled.metadata["exports"]
        if request.suffix == ".o":
            return open_object(b"".join(compiled.code), exports), compiled
        return _open_shared(self._cache.get_entry_path(name) if is_stored else None, compiled.code, exports), compiled

    def _fetch_library(self, name: str) -> CompiledLibrary | None:
        if (entry := self._cache.fetch_entry(name)) is None:
            return None
        code, (metadata, *data_names) = entry
        weights, state = map(self._fetch_data, data_names)
        return None if weights is None or state is None else CompiledLibrary([code.data], metadata, weights, state)

    def _fetch_data(self, name: str) -> Array | None:
        if (data := _LOADED_DATA.get(name)) is None and (entry := self._cache.fetch_entry(name)):
            _LOADED_DATA[name] = data = entry[0]
        return data

    def _store_library(self, name: str, compiled: CompiledLibrary) -> tuple[CompiledLibrary, bool]:
        (weights_name, weights), (state_name, state) = map(self._store_data, (compiled.weights, compiled.state))
        is_stored = self._cache.store_entry(name, compiled.code, (compiled.metadata, weights_name, state_name))
        return compiled._replace(weights=weights, state=state), is_stored

    def _store_data(self, data: Array) -> tuple[str, Array]:
        """Returns the entry's name, and the process's one array with these contents."""
        name = cache.compute_digest(data.data) + ".data"
        data = _LOADED_DATA.setdefault(name, data)
        if self._cache.fetch_entry(name) is None:
            self._cache.store_entry(name, [data.data])
        return name, data


def _open_shared(path: str | None, code: list[Bytes], exports: list[str]) -> Library | None:
    """The entry's file is preferred, since processes share its pages and profilers find its symbols."""
    if path:
        with contextlib.suppress(OSError):  # just evicted, or on a `noexec` mount
            return open_shared(path, exports)
    with contextlib.suppress(OSError):  # a sandbox may lack memfd_create or /proc
        return open_shared_from_memory(code, exports)
    return None
