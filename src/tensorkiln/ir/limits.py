"""The documented limits on a model's size, checked before anything is allocated."""

import functools
import math
import os
import sys

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.types import Tensor, get_storage_type

MAX_RANK = 32
MAX_NESTING_DEPTH = 200
FRAMES_PER_LEVEL = 16  # Python stack frames per nesting level, in the most deeply recursive passes


def raise_recursion_limit() -> None:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + FRAMES_PER_LEVEL * MAX_NESTING_DEPTH))


@functools.cache
def get_memory_limit() -> int:
    """Returns the physical memory in bytes, or the process's resource limit if that is lower."""
    if os.name != "posix":
        return 1 << 36
    import resource

    rlimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return min(size for size in (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *rlimits) if size > 0)


def check_tensor(type: Tensor) -> None:
    """Empty axes count as 1, so that no stride is out of range either."""
    shape, stored = type.shape or (), get_storage_type(type.element)
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
    if math.prod([abs(extent or 1) for extent in shape]) * (stored.size if stored else 1) > get_memory_limit():
        raise UnsupportedError(f"a {type} does not fit this machine's memory of {get_memory_limit()} bytes")
