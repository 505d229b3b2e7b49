"""The types with which `machines` describes a relocation: a formula, and the bit field that receives its value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from tensorkiln.errors import UnsupportedError

ByteOrder = Literal["little", "big"]


@dataclass(slots=True)
class Site:
    """One relocation, after address assignment."""

    data: bytearray  # the contents of the relocated section
    offset: int
    byte_order: ByteOrder
    address: int
    target: int  # the address of the symbol, of its stub or of its slot in the GOT, plus the addend
    toc: int
    symbol_other: int
    through_stub: bool
    applied_values: Mapping[int, int]  # the values of the relocations applied so far, by address

    def read(self, size: int, skip: int = 0) -> int:
        return int.from_bytes(self.data[self.offset + skip : self.offset + skip + size], self.byte_order)

    def write(self, size: int, value: int, skip: int = 0) -> None:
        self.data[self.offset + skip : self.offset + skip + size] = value.to_bytes(size, self.byte_order)


@dataclass(frozen=True)
class Field:
    size: int  # in bytes
    bit_ranges: tuple[tuple[int, int, int], ...]  # (lowest bit in the value, width, lowest bit in the field)
    range_bits: int | None = None  # the signed width that the value must fit; None disables the overflow check
    alignment: int = 1

    def insert(self, site: Site, value: int) -> None:
        if value % self.alignment or (
            self.range_bits and not -(1 << self.range_bits - 1) <= value < 1 << self.range_bits - 1
        ):
            raise UnsupportedError(f"cannot link: the distance {value:#x} does not fit the field at {site.address:#x}")
        word = site.read(self.size)
        for source, width, destination in self.bit_ranges:
            mask = (1 << width) - 1
            word = word & ~(mask << destination) | (value >> source & mask) << destination
        site.write(self.size, word)

    def extract(self, site: Site) -> int:
        """Returns the field's current value, sign-extended."""
        word = site.read(self.size)
        value = sum(
            (word >> destination & (1 << width) - 1) << source for source, width, destination in self.bit_ranges
        )
        sign = 1 << max(source + width for source, width, _ in self.bit_ranges) - 1
        return (value ^ sign) - sign


def create_data_field(size: int, shift: int = 0, checked: bool = True) -> Field:
    """Returns a field that spans all `size` bytes, in units of 2**shift."""
    return Field(size, ((shift, 8 * size, 0),), 8 * size + shift if checked else None, 1 << shift)


@dataclass(frozen=True)
class Rule:
    name: str
    formula: Callable[[Site], int]
    field: Field
    indirection: Literal["symbol", "stub", "got"] = "symbol"  # a stub is used only for an imported symbol
    fixup: Callable[[Site], None] | None = None  # patches the code around the field


def compute_absolute(site: Site) -> int:
    return site.target


def compute_relative(site: Site) -> int:
    return site.target - site.address


@dataclass(frozen=True)
class Machine:
    family: str
    rules: Mapping[int, Rule]
    pointer: int  # the relocation type for an absolute address, which only the dynamic loader can apply
    dynamic_relative: int  # the dynamic relocation type for the load address plus an addend
    dynamic_import: int  # the dynamic relocation type for the address of an imported symbol
    stub: bytes  # code that jumps to the address in a GOT slot
    stub_relocations: tuple[tuple[int, int, int], ...]  # the stub's (offset, type, addend) references to that slot
    page_size: int = 0x1000  # the maximum page size of the machine's kernels
    flags: int = 0  # e_flags bits that a library has in addition to its object's
    record: Literal["rel", "rela"] = "rela"
    ignored: frozenset[int] = frozenset()  # hints for linker relaxation
    deferred: frozenset[int] = frozenset()  # these read the values of others, so they are applied last
