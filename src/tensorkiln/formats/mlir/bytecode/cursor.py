"""The primitive encodings of MLIR bytecode: variable-width integers, lists and sections."""

from collections.abc import Callable, Sequence

from tensorkiln.errors import ModelError

MAGIC = b"ML\xefR"
_IS_ALIGNED = 0x80  # in a section's identifier


class Cursor:
    """Reads `data[position:end]`. Positions count from the start of the file, as alignments do."""

    def __init__(self, data: memoryview, position: int, end: int) -> None:
        self.data, self.position, self.end = data, position, end

    @property
    def at_end(self) -> bool:
        return self.position == self.end

    def make_error(self, message: str) -> ModelError:
        return ModelError(f"corrupt MLIR bytecode at byte {self.position}: {message}")

    def read_bytes(self, size: int) -> memoryview:
        if size > self.end - self.position:
            raise self.make_error(f"expected {size} bytes, but {self.end - self.position} remain")
        self.position += size
        return self.data[self.position - size : self.position]

    def read_byte(self) -> int:
        return self.read_bytes(1)[0]

    def read_unsigned(self) -> int:
        """Reads a prefix varint: the first byte's trailing zero count is the number of bytes that follow."""
        first = self.read_byte()
        if first & 1:
            return first >> 1
        if not first:
            return int.from_bytes(self.read_bytes(8), "little")
        size = (first & -first).bit_length()
        return (int.from_bytes(self.read_bytes(size - 1), "little") << 8 | first) >> size

    def read_signed(self) -> int:
        magnitude, is_negative = self.read_flagged()
        return ~magnitude if is_negative else magnitude

    def read_flagged(self) -> tuple[int, bool]:
        """Returns an integer and the flag stored in its lowest bit."""
        number = self.read_unsigned()
        return number >> 1, bool(number & 1)

    def read_list[T](self, read_item: Callable[[], T]) -> tuple[T, ...]:
        return tuple([read_item() for _ in range(self.read_unsigned())])

    def read_entry[T](self, table: Sequence[T], index: int | None = None) -> T:
        """Returns `table[index]`. If `index` is None, it is read from the stream."""
        index = self.read_unsigned() if index is None else index
        if index >= len(table):
            raise self.make_error(f"index {index} is outside a table of {len(table)} entries")
        return table[index]

    def read_span(self, size: int) -> Cursor:
        self.read_bytes(size)
        return Cursor(self.data, self.position - size, self.position)

    def read_section(self) -> tuple[int, Cursor]:
        """Returns the section's identifier and a cursor over its content."""
        identifier, size = self.read_byte(), self.read_unsigned()
        if identifier & _IS_ALIGNED:
            alignment = self.read_unsigned()
            self.read_bytes(-self.position % max(alignment, 1))
        return identifier & ~_IS_ALIGNED, self.read_span(size)


def decode_text(data: memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")
