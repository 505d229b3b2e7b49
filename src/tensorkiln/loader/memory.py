"""Buffers that native code can use."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.loader.abi import ALIGNMENT

if TYPE_CHECKING:
    Array = np.ndarray[Any, np.dtype[Any]]
else:
    Array = np.ndarray


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed. It is not a ModelError, since the same call may succeed later."""


def get_address(array: Array) -> int:
    return array.ctypes.data


def allocate_aligned(size: int) -> Array:
    """Returns `size` zeroed bytes. The pages of a large buffer are committed only when written."""
    padded = np.zeros(size + ALIGNMENT, np.uint8)
    start = -get_address(padded) % ALIGNMENT
    return padded[start : start + size]
