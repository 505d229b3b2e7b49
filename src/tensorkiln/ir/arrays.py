"""Dense constants. An axis with a stride of 0 repeats one slice, so a splat or a broadcast is not materialized."""

import itertools
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import RequirementError
from tensorkiln.ir.types import Array, Shape


def compact_array(array: Array) -> Array:
    """Slices each stride-0 axis of `array` to size 1. Broadcasting the result restores `array`."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def get_splat_value(array: Array | None) -> Any:
    """Returns the value of the elements of `array` if all are equal, or None."""
    if array is None or not array.size:
        return None
    distinct = compact_array(array)
    first = distinct.flat[0]
    if distinct.size > 1 and (distinct.flat[-1] != first or distinct.tobytes() != first.tobytes() * distinct.size):
        return None
    return first.item() if hasattr(first, "item") else first


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """NumPy's broadcasting, without its limit on the element count."""
    result: list[int] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = set(column) - {1}
        if len(sizes) > 1 or min(column) < 0:
            raise RequirementError(f"the shapes {list(shapes)} do not broadcast")
        result.append(sizes.pop() if sizes else 1)
    return tuple(reversed(result))
