"""Checkpoint reader: a sorted table maps tensor names to byte ranges in shard files."""

import struct
from collections.abc import Callable, Iterator

import google_crc32c
import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow import attributes, schema
from tensorkiln.ir.types import Array

FileReader = Callable[[str], bytes]  # takes a path relative to the SavedModel directory

TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
FOOTER_BYTES = 48
CHECKSUM_OFFSET = 0xA282EAD8


def compute_checksum(content: bytes | Array) -> int:
    """Returns the masked CRC-32C: rotated and offset, so that it is robust for data with embedded checksums."""
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + CHECKSUM_OFFSET) & 0xFFFFFFFF


class Checkpoint:
    def __init__(self, prefix: str, read_file: FileReader) -> None:
        self._prefix, self._read_file = prefix, read_file
        self._shards: dict[str, Array] = {}
        index = f"{prefix}.index"
        try:
            self._entries = dict(_read_table(read_file(index)))
            self._header = schema.parse_binary("BundleHeaderProto", self._entries[b""])
        except (ValueError, LookupError, struct.error) as error:
            raise ModelError(f"{index} is corrupt: {error}") from None
        if self._header.endianness:
            raise UnsupportedError("a big-endian checkpoint is not supported")

    def read_tensor(self, name: bytes) -> Array:
        """Returns a view of the shard or, for a partitioned tensor, a copy assembled from its slices."""
        entry = self._get_entry(name)
        if not entry.slices:
            return self._read_entry(name, entry)
        shape = attributes.decode_static_shape(entry.shape, entry.dtype)
        extents = [[(e.start, e.length if e.HasField("length") else -1) for e in part.extent] for part in entry.slices]
        parts = [self._read_entry(name, self._get_entry(_encode_slice_key(name, extent))) for extent in extents]
        if sum(part.size for part in parts) == np.prod(shape):
            full_tensor, covered = np.zeros(shape, parts[0].dtype), np.zeros(shape, bool)
            for extent, part in zip(extents, parts, strict=True):
                region = tuple(slice(start, None if length < 0 else start + length) for start, length in extent)
                if len(region) == len(shape) and full_tensor[region].shape == part.shape:
                    full_tensor[region], covered[region] = part, True
            if covered.all():
                return full_tensor
        raise ModelError(f"the checkpoint's slices of {_format_name(name)} do not cover its shape {shape[:8]}")

    def _get_entry(self, key: bytes) -> schema.Message:
        if key not in self._entries:
            raise ModelError(f"the checkpoint has no entry {_format_name(key)}")
        return schema.parse_binary("BundleEntryProto", self._entries[key])

    def _read_entry(self, name: bytes, entry: schema.Message) -> Array:
        file = f"{self._prefix}.data-{entry.shard_id:05}-of-{self._header.num_shards:05}"
        if file not in self._shards:
            self._shards[file] = np.frombuffer(self._read_file(file), np.uint8)
        content = self._shards[file][entry.offset : entry.offset + entry.size]
        shape = attributes.decode_static_shape(entry.shape, entry.dtype)
        if len(content) != entry.size:
            raise ModelError(f"{file} is truncated: {_format_name(name)} needs {entry.size} bytes, got {len(content)}")
        array = attributes.decode_array(content, entry.dtype, shape)
        if compute_checksum(content) != entry.crc32c:
            raise ModelError(f"{file} is corrupt: checksum mismatch for {_format_name(name)}")
        return array


def _format_name(name: bytes) -> str:
    return repr(name[:200].decode(errors="replace"))


def _read_table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the key-value pairs of a LevelDB table. The footer locates the index block, which locates data blocks."""
    if len(data) < FOOTER_BYTES or not data.endswith(TABLE_MAGIC):
        raise ValueError("the table footer is missing")
    (_, _, offset, size), _ = _read_varints(data, len(data) - FOOTER_BYTES, 4)
    end = 0
    for _, handle in _read_block(data, offset, size):
        (offset, size), _ = _read_varints(handle, 0, 2)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        yield from _read_block(data, offset, size)


def _read_block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's key-value pairs. A key is stored as a shared prefix length and a suffix."""
    block = data[offset : offset + size]
    compression, crc = struct.unpack("<BI", data[offset + size : offset + size + 5])
    if compute_checksum(block + bytes([compression])) != crc:
        raise ValueError(f"checksum mismatch in the block at offset {offset}")
    if compression:
        block = _decompress_snappy(block)
    (restarts,) = struct.unpack("<I", block[-4:])
    position, key = 0, b""
    while position < len(block) - 4 * (restarts + 1):
        (shared, unshared, length), position = _read_varints(block, position, 3)
        key = key[:shared] + block[position : position + unshared]
        position += unshared + length
        yield key, block[position - length : position]


def _decompress_snappy(data: bytes) -> bytes:
    """Decodes Snappy: the output length, then literals and back-references, distinguished by two tag bits."""
    (total,), position = _read_varints(data, 0, 1)
    output = bytearray()
    while position < len(data):
        kind, high = data[position] & 3, data[position] >> 2
        width = (max(high - 59, 0), 1, 2, 4)[kind]
        number = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            length = (number if width else high) + 1
            output += data[position : position + length]
            position += length
        else:
            length, distance = (4 + (high & 7), high >> 3 << 8 | number) if kind == 1 else (high + 1, number)
            for _ in range(length):  # a copy may overlap its own output
                output.append(output[-distance])
    if len(output) != total:
        raise ValueError(f"a compressed block has the wrong length: expected {total} bytes, got {len(output)}")
    return bytes(output)


def _read_varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """Returns `count` base-128 integers and the position after them."""
    numbers = []
    for _ in range(count):
        number = 0
        for shift in range(0, 64, 7):
            number |= (data[position] & 0x7F) << shift
            position += 1
            if data[position - 1] < 0x80:
                break
        numbers.append(number)
    return numbers, position


def _encode_slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Returns the table key of one slice, in an order-preserving encoding of `name` and `extents`."""
    rank = bytes([1, len(extents) & 0xFF]) if extents else b"\0"
    return (
        b"\0"
        + name
        + b"\0\1"
        + rank
        + b"".join(_encode_ordered_integer(number) for extent in extents for number in extent)
    )


def _encode_ordered_integer(number: int) -> bytes:
    """Two's complement, with as many leading bits flipped as there are bytes."""
    length = max(number, ~number).bit_length() // 7 + 1
    return ((number % (1 << 8 * length)) ^ ((1 << length) - 1) << 7 * length).to_bytes(length, "big")
