"""Detecting changes to files, and writing files atomically."""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Iterable, Mapping

Bytes = bytes | bytearray | memoryview
PathLike = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".partial"
_TIMESTAMP_RESOLUTION_SECONDS = 2  # of the coarsest file systems


def get_stamp(status: os.stat_result) -> tuple[int, ...]:
    """Equal stamps imply equal content, since every write sets `ctime`. Different stamps imply nothing."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_stamp_reliable(status: os.stat_result) -> bool:
    """A file that changed within the current timestamp resolution could change again and keep its stamp."""
    is_old = status.st_ctime < time.time() - _TIMESTAMP_RESOLUTION_SECONDS
    return os.name == "posix" and stat.S_ISREG(status.st_mode) and is_old


def write_file_atomically(path: PathLike, *chunks: Bytes, mode: int | None = None) -> None:
    write_files_atomically({path: chunks}, mode)


def write_files_atomically(files: Mapping[PathLike, Iterable[Bytes]], mode: int | None = None) -> None:
    """Writes temporary files, and renames them once all are complete.

    Without `mode`, a file that is replaced keeps its permissions, and a new one gets the default ones.
    """
    temporary_paths = {}
    path: PathLike = ""
    try:
        for path, chunks in files.items():
            old_status = os.stat(path) if os.path.exists(path) else None
            if old_status and not stat.S_ISREG(old_status.st_mode):  # a rename would replace a pipe or a device
                with open(path, "wb") as file:
                    file.writelines(chunks)
                continue
            final_path = os.path.realpath(path)
            temporary_path = os.path.join(
                os.path.dirname(final_path), f"tensorkiln-{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
            )
            temporary_paths[temporary_path] = final_path
            initial_mode = mode or (0o600 if old_status else 0o666)
            with open(temporary_path, "wb", opener=functools.partial(os.open, mode=initial_mode)) as file:
                if old_status and mode is None:
                    _copy_permissions(old_status, file.fileno())
                file.writelines(chunks)
        for temporary_path, path in temporary_paths.items():
            os.replace(temporary_path, path)
    except OSError as error:
        error.filename, error.filename2 = os.fspath(path), None
        raise
    finally:
        for temporary_path in temporary_paths:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)


def _copy_permissions(status: os.stat_result, descriptor: int) -> None:
    """Only root can set another owner, and some file systems store no permissions."""
    for owner in (-1, status.st_uid) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, status.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, status.st_mode & 0o777)
