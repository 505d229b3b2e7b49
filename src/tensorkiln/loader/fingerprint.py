"""The digest of the compiler's source files, which is part of every cache key."""

import os
from collections.abc import Iterable, Iterator

from tensorkiln.loader.cache import Cache, compute_digest
from tensorkiln.loader.files import get_stamp, is_stamp_reliable

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_digests: dict[str, str] = {}  # by package directory


def get_compiler_digest(cache: Cache, package_directory: str = _PACKAGE_DIRECTORY) -> str:
    """Depends on the files' relative paths and content alone, so a cache stays valid in a copied installation."""
    if package_directory not in _digests:
        statuses = dict(sorted(_list_sources(package_directory)))
        stamp = package_directory, list(statuses), list(map(get_stamp, statuses.values()))
        if (result := cache.fetch_digest(stamp)) is None:
            is_reliable = all(map(is_stamp_reliable, statuses.values()))
            result = _hash_sources(package_directory, statuses)
            if is_reliable:
                cache.store_digest(stamp, result)
        _digests[package_directory] = result
    return _digests[package_directory]


def _hash_sources(directory: str, names: Iterable[str]) -> str:
    digests = []
    for name in names:
        with open(os.path.join(directory, name), "rb", buffering=0) as file:
            digests.append((name, compute_digest(file.read())))
    return compute_digest(repr(digests).encode())


def _list_sources(directory: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    for entry in os.scandir(directory):
        if entry.name.endswith((".py", ".rules")):
            yield prefix + entry.name, entry.stat()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _list_sources(entry.path, f"{prefix}{entry.name}/")
