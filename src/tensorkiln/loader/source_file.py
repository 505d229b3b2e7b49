"""One file of a model. Its content always equals what its digest was computed from."""

import contextlib
import os
import stat
import weakref
from collections.abc import Iterable, Iterator

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.loader.cache import Cache, compute_digest
from tensorkiln.loader.files import Bytes, get_stamp, is_stamp_reliable

MAX_FILE_BYTES = 4 << 30
_LARGE_FILE_BYTES = 32 << 20
_CHUNK_BYTES = 16 << 20


class _Descriptor:
    """An open file, which outlives a rename or a deletion. Threads and forks may read it concurrently."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False

    def read_chunks(self, size: int, chunk_size: int) -> Iterator[bytes]:
        offset = 0
        while chunk := os.pread(self.number, min(chunk_size, size - offset), offset):
            offset += len(chunk)
            yield chunk


class SourceFile:
    """A small file is read immediately. A large one is kept open, since a warm start does not need its content."""

    def __init__(self, content: bytes = b"") -> None:
        self.size = len(content)
        self._content = content
        self._descriptor: _Descriptor | None = None  # until the content is read
        self._stamp: tuple[str, tuple[int, ...]] | None = None  # while it is known to identify the content
        self._digest: str | None = None

    @classmethod
    def open(cls, path: str, has_size_limit: bool = True) -> SourceFile:
        with report_read_errors(), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            is_reliable = is_stamp_reliable(status)
            if has_size_limit:
                _check_size(status.st_size)
            if os.name == "posix" and status.st_size > (_LARGE_FILE_BYTES if is_reliable else MAX_FILE_BYTES):
                result = cls()
                result.size, result._descriptor = status.st_size, _Descriptor(os.dup(file.fileno()))
            elif stat.S_ISREG(status.st_mode):
                result = cls(file.read())
            else:  # a pipe or a device has no size
                content = bytearray()
                while chunk := file.read(_CHUNK_BYTES):
                    _check_size(len(content) + len(chunk))
                    content += chunk
                result = cls(bytes(content))
            result._stamp = (path, get_stamp(status)) if is_reliable else None
            result._check_stamp(file.fileno())
        return result

    def read(self) -> bytes:
        if descriptor := self._descriptor:
            with report_read_errors():
                content = b"".join(descriptor.read_chunks(self.size, self.size))
                self._check_stamp(descriptor.number)
            if self._digest and not self._stamp and _hash_content(content) != self._digest:
                raise ModelError("the model has changed on disk since it was loaded; load it again")
            self._content, self._descriptor = content, None
        return self._content

    def get_digest(self, cache: Cache) -> str:
        if self._digest is None and self._stamp:
            self._digest = cache.fetch_digest(self._stamp)
        if self._digest is None:
            if descriptor := self._descriptor:
                with report_read_errors():
                    self._digest = _hash_chunks(descriptor.read_chunks(self.size, _CHUNK_BYTES))
                    self._check_stamp(descriptor.number)
            else:
                self._digest = _hash_content(self._content)
            if self._stamp:
                cache.store_digest(self._stamp, self._digest)
        return self._digest

    def _check_stamp(self, descriptor: int) -> None:
        """Discards the stamp if the file's metadata has changed, after which only the digest identifies the content."""
        if (stamp := self._stamp) and stamp[1] != get_stamp(os.fstat(descriptor)):
            self._stamp = None


@contextlib.contextmanager
def report_read_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # ValueError: a null byte in the path
        raise ModelError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnsupportedError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")


def _hash_chunks(chunks: Iterable[Bytes]) -> str:
    return compute_digest("".join(map(compute_digest, chunks)).encode())


def _hash_content(content: bytes) -> str:
    view = memoryview(content)
    return _hash_chunks(view[start : start + _CHUNK_BYTES] for start in range(0, len(view), _CHUNK_BYTES))
