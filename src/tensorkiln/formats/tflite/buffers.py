"""The buffer table of a .tflite file that is being written."""

import zlib

import numpy as np

from tensorkiln.formats.tflite.decoding import Record
from tensorkiln.ir.types import Array, get_scalar_type


class Buffers:
    """Deduplicates buffers by content. Buffer 0 is the empty sentinel for tensors without data."""

    def __init__(self) -> None:
        self.records: list[Record] = [{}]
        self._by_checksum: dict[int, list[int]] = {}

    def intern_array(self, array: Array) -> int:
        stored = _pack_array(array)
        if not stored.size:
            return 0
        content = _view_as_bytes(stored)
        candidates = self._by_checksum.setdefault(zlib.crc32(content.data), [])
        for index in candidates:
            if np.array_equal(_view_as_bytes(self.records[index]["data"]), content):
                return index
        candidates.append(len(self.records))
        self.records.append({"data": stored})
        return candidates[-1]


def _view_as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _pack_array(array: Array) -> Array:
    if array.dtype == object:  # strings: the count, count + 1 offsets, then the characters
        offsets = np.cumsum([4 * (array.size + 2), *map(len, array.flat)])
        return np.frombuffer(np.array([array.size, *offsets], "<i4").tobytes() + b"".join(array.flat), np.uint8)
    element = get_scalar_type(array.dtype)
    if element.is_integer and element.bits < 8:
        shifts = np.arange(0, 8, element.bits, dtype=np.uint8)
        fields = np.pad(_view_as_bytes(array) & (1 << element.bits) - 1, (0, -array.size % len(shifts)))
        packed: Array = np.bitwise_or.reduce(fields.reshape(-1, len(shifts)) << shifts, axis=1)
        return packed
    return array
