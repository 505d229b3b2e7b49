"""Raising the threshold of Python's cycle collector, which otherwise uses a third of the compile time."""

import contextlib
import gc
from collections.abc import Iterator

OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextlib.contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """The IR is many small, long-lived objects. If callers overlap, the first restores the threshold."""
    previous = gc.get_threshold()
    if is_first := 0 < previous[0] < OBJECTS_BETWEEN_COLLECTIONS:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(*previous)
