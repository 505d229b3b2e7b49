"""Loads native code into this process. A library is unloaded when it is garbage-collected."""

import _ctypes
import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tensorkiln.loader.files import Bytes

LINKS_NATIVELY = sys.platform == "linux"
_MFD_CLOEXEC = 1


class Library:
    def __init__(self, addresses: dict[str, int], unload: Callable[[], object]) -> None:
        self.addresses = addresses
        weakref.finalize(self, unload).atexit = False  # daemon threads may still be executing it

    def get_function(self, name: str, result: Any = ctypes.c_int) -> Callable[..., Any]:
        """Calls release the GIL. Arguments must be ctypes values, which avoids a conversion on each call."""
        return ctypes.CFUNCTYPE(result)(self.addresses[name])


def open_shared(path: str, exports: list[str]) -> Library:
    handle, close = ctypes.CDLL(path), _ctypes.dlclose
    addresses = {name: ctypes.cast(handle[name], ctypes.c_void_p).value or 0 for name in exports}
    return Library(addresses, lambda: close(handle._handle))


def open_shared_from_memory(chunks: Iterable[Bytes], exports: list[str]) -> Library:
    """Loads a shared library from an anonymous file, which no `noexec` mount option applies to."""
    # Portable builds of CPython lack `os.memfd_create`.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"tensorkiln", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    with open(descriptor, "wb") as file:
        file.writelines(chunks)
        file.flush()
        # dlopen returns any loaded library of the same path, and descriptors are reused. So the path encodes the inode.
        encoded_inode = f"{os.fstat(file.fileno()).st_ino:b}".replace("0", "/").replace("1", "./")
        return open_shared(f"/proc/self/fd/{encoded_inode}{file.fileno()}", exports)


def open_object(code: bytes, exports: list[str]) -> Library:
    """Links an object file with LLVM's JIT, which needs neither ELF nor a file on disk."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    jit = binding.create_lljit_compiler(suppress_errors=True)
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    tracker = builder.link(jit, "model")
    return Library({name: tracker[name] for name in exports}, lambda: (tracker.close(), jit.close()))
