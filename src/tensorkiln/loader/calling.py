"""Calling a library as a built-in function of Python, which costs a fifth of a call through ctypes.

The library's `python_method` takes a frame's address as its `self`, runs the model without the GIL, and returns the
status. It calls the Python API through a table of pointers, and so imports no symbol.
"""

import ctypes
from collections.abc import Callable

from tensorkiln.loader.abi import PYTHON_API
from tensorkiln.loader.library import Library

_NO_ARGUMENTS = 4  # METH_NOARGS
_TABLE = (ctypes.c_void_p * len(PYTHON_API))(
    *(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in PYTHON_API)
)
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Self(int):
    """A frame's address. The built-in function references its `self`, which keeps `dependencies` alive."""

    dependencies: object


def create_builtin_function(library: Library, frame: int) -> Callable[[], int]:
    library.get_function("set_python_api", None)(_TABLE)
    definition, self_argument = (
        _MethodDef(b"run", library.addresses["python_method"], _NO_ARGUMENTS, None),
        _Self(frame),
    )
    self_argument.dependencies = library, definition
    function: Callable[[], int] = _new_function(ctypes.addressof(definition), self_argument, None)
    return function
