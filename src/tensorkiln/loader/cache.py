"""The disk cache.

An entry is one file: a payload, metadata, the metadata's length, and a checksum of these and of the entry's name.
A library is the payload of its entry, so the dynamic loader opens the file directly. Entries are created by an atomic
rename, so readers need no locks. A read failure is a miss, and a write failure is ignored.
"""

import contextlib
import marshal
import os
import re
import stat
import struct
import sys
import time
import warnings
import zlib
from _blake2 import blake2b
from collections.abc import Iterable, Iterator
from typing import Any

from tensorkiln.loader.files import TEMPORARY_SUFFIX, Bytes, write_file_atomically
from tensorkiln.loader.memory import Array, allocate_aligned

DEFAULT_MEGABYTES, MAX_ENTRIES = 4096, 4096
_FORMAT_VERSION = 1  # data entries are content-addressed, so other versions of tensorkiln read them too
_TRAILER = struct.Struct("<II")
_ABANDONED_SECONDS = 3600
_LOCK_TIMEOUT_SECONDS = 60  # for another process to build an entry
_MARSHAL_VERSION = 2  # in later versions, the encoding of equal values depends on their reference counts
_MIN_OPENSSL_BYTES = 8 << 20
_ENTRY_NAME_PATTERN = (
    r"[0-9a-f]{32}\.(so|o|data|meta|note)|tensorkiln-[0-9a-f]{16}" + TEMPORARY_SUFFIX
)  # older versions wrote .note


def compute_digest(content: Bytes) -> str:
    if len(content) < _MIN_OPENSSL_BYTES:  # importing hashlib costs more than hashing most models
        return blake2b(content, digest_size=16).hexdigest()
    import hashlib

    return hashlib.sha256(content).hexdigest()[:32]


def get_cache_directory() -> str:
    if configured := os.environ.get("TENSORKILN_CACHE"):
        return os.path.abspath(configured)
    if sys.platform == "linux":  # importing platformdirs would be a tenth of a warm start
        base = os.environ.get("XDG_CACHE_HOME", "")
        return os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "tensorkiln")
    import platformdirs

    return platformdirs.user_cache_dir("tensorkiln", appauthor=False)


def _is_private(status: os.stat_result) -> bool:
    """Write access to the cache allows code execution in every process that uses it."""
    if os.name != "posix":
        return True
    foreign_write_bits = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid != os.getegid() else 0)
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & foreign_write_bits


def _get_size_limit() -> int:
    megabytes = os.environ.get("TENSORKILN_CACHE_MB", "")
    return (int(megabytes) if megabytes.isdecimal() else DEFAULT_MEGABYTES) << 20


class Cache:
    """Disk cache. If `directory` is None, every lookup misses and nothing is stored."""

    def __init__(self, directory: str | None) -> None:
        self.directory = None
        if directory is None or not os.path.isabs(directory):
            return
        with contextlib.suppress(OSError):
            os.makedirs(directory, 0o700, exist_ok=True)
            if _is_private(os.stat(directory)):
                self.directory = directory
            else:
                warnings.warn(f"{directory} is not used as a cache, since other users can write to it", stacklevel=1)

    def get_entry_path(self, name: str) -> str:
        return os.path.join(self.directory or "", name)

    def fetch_entry(self, name: str) -> tuple[Array, Any] | None:
        """Returns the entry's payload, as aligned bytes, and its metadata; None on a miss."""
        if self.directory is None:
            return None
        try:
            with open(self.get_entry_path(name), "rb") as file:
                status = os.fstat(file.fileno())
                if not _is_private(status) or status.st_size < _TRAILER.size:
                    return None
                content = allocate_aligned(status.st_size)
                file.readinto(content.data)
        except OSError:
            return None
        body = content[: -_TRAILER.size]
        metadata_size, checksum = _TRAILER.unpack(content[len(body) :].data)
        if checksum != _compute_checksum(name, [body.data], metadata_size):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.get_entry_path(name))
        return body[:-metadata_size], marshal.loads(body[-metadata_size:].data)

    def store_entry(self, name: str, payload: list[Bytes], metadata: Any = None) -> bool:
        if self.directory is None:
            return False
        import json  # the round trip leaves only built-in types, which `marshal` reads with no import

        serialized = marshal.dumps(json.loads(json.dumps(metadata)), _MARSHAL_VERSION)
        if (available_bytes := _get_size_limit() - sum(map(len, payload)) - len(serialized) - _TRAILER.size) < 0:
            return False
        try:
            self._evict_entries(self.directory, available_bytes)
            trailer = _TRAILER.pack(len(serialized), _compute_checksum(name, [*payload, serialized], len(serialized)))
            write_file_atomically(self.get_entry_path(name), *payload, serialized, trailer, mode=0o600)
        except OSError:
            return False
        return True

    def fetch_digest(self, stamp: Any) -> str | None:
        """Returns the digest of the files that have `stamp`. Hashing them would dominate a warm start."""
        entry = self.fetch_entry(_get_stamp_entry_name(stamp))
        return entry[1] if entry else None

    def store_digest(self, stamp: Any, content_digest: str) -> None:
        self.store_entry(_get_stamp_entry_name(stamp), [], content_digest)

    @contextlib.contextmanager
    def lock_entry(self, name: str) -> Iterator[None]:
        """Waits for any other process that is building the entry `name`, so that concurrent workers compile once."""
        with contextlib.ExitStack() as cleanup:
            if self.directory is not None:
                from filelock import FileLock

                lock_path = self.get_entry_path(f"tensorkiln-{name[:16]}{TEMPORARY_SUFFIX}")
                with contextlib.suppress(OSError):  # a timeout or a read-only cache, which cost only a compilation
                    cleanup.enter_context(FileLock(lock_path, _LOCK_TIMEOUT_SECONDS, mode=0o600))
                    cleanup.callback(_remove_file, lock_path)
            yield

    @staticmethod
    def _evict_entries(directory: str, available_bytes: int) -> None:
        """Evicts least recently used entries down to `available_bytes`, and removes abandoned partial files."""
        entries, pattern = [], re.compile(_ENTRY_NAME_PATTERN)
        for entry in os.scandir(directory):
            with contextlib.suppress(OSError):
                if pattern.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        for count, (last_used, size, entry_path) in enumerate(sorted(entries, reverse=True), 1):
            available_bytes -= size
            is_abandoned = entry_path.endswith(TEMPORARY_SUFFIX) and last_used < time.time() - _ABANDONED_SECONDS
            if available_bytes < 0 or count >= MAX_ENTRIES or is_abandoned:
                _remove_file(entry_path)


def _get_stamp_entry_name(stamp: Any) -> str:
    return compute_digest(marshal.dumps(stamp, _MARSHAL_VERSION)) + ".meta"


def _remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _compute_checksum(name: str, chunks: Iterable[Bytes], metadata_size: int) -> int:
    value = zlib.crc32(f"{_FORMAT_VERSION} {name} {metadata_size}".encode())
    for chunk in chunks:
        value = zlib.crc32(chunk, value)
    return value
