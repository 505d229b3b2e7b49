"""What code generation produces. `loader.abi` defines its calling convention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorkiln.codegen.backend import Backend
from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import POINTER
from tensorkiln.ir import Location, Operation
from tensorkiln.ir.types import INDEX, Array
from tensorkiln.loader.abi import ALIGNMENT, align_size

CONSTANTS = "constants"  # the symbol at which the linker places `Program.constants`
KERNEL_PARAMETERS = (POINTER, INDEX, INDEX, POINTER)


@dataclass(slots=True)
class Blob:
    """Arrays at aligned offsets, with zeros between them."""

    arrays: list[tuple[int, Array]] = field(default_factory=list)
    size: int = 0

    def add_array(self, array: Array) -> int:
        offset = self.size
        self.arrays.append((offset, array))
        self.size = align_size(offset + array.nbytes)
        return offset

    def iterate_chunks(self, target: Target) -> Iterator[memoryview]:
        """Yields the `size` bytes in chunks, in the target's byte order."""
        for _, array in self.arrays:
            words = np.ascontiguousarray(array).reshape(-1)
            words = words.view(f"u{words.itemsize // (2 if words.dtype.kind == 'c' else 1)}")
            yield (words.byteswap() if target.family.big_endian else words).view(np.uint8).data
            yield memoryview(bytes(-array.nbytes % ALIGNMENT))


class Entry(NamedTuple):
    name: str
    symbol: str
    input_count: int


class Launch(NamedTuple):
    """One call site of a kernel."""

    kernel: str
    description: str
    location: Location
    multiplies: int
    bytes: int  # that it must read or write
    multiplies_per_cycle: int  # at best, in its element type
    sources: tuple[int, ...] = ()  # the indices of the earlier launches that wrote what it reads


class Allocation(NamedTuple):
    """A buffer's range of the arena, and the indices of the first and last step that access it."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(slots=True)
class Program:
    backend: Backend
    code: Operation  # a module of `k.func`s, none of them exported
    entries: list[Entry] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    weights: Blob = field(default_factory=Blob)  # the large constants, which mostly do not depend on input shapes
    constants: Blob = field(default_factory=Blob)
    state: Blob = field(default_factory=Blob)  # as after a reset, in the order of the names
    state_names: list[str] = field(default_factory=list)
    arena_bytes: int = 0
    scratch_bytes: int = 0

    @property
    def target(self) -> Target:
        return self.backend.target

    def get_variables(self) -> list[tuple[str, int, int]]:
        """Returns the name, offset and size in bytes of each variable in `state`."""
        variables = zip(self.state_names, self.state.arrays, strict=False)  # padding follows them
        return [(name, offset, array.nbytes) for name, (offset, array) in variables]

    def store_attributes(self) -> None:
        """Records everything but the backend in the module, so that the module is a complete, printable program."""
        self.code.attributes = {
            **{f"k.{name}": getattr(self, name) for name in _VERBATIM_FIELDS},
            **{f"k.{name}": [record._asdict() for record in getattr(self, name)] for name in _RECORD_FIELDS},
            **{f"k.{name}": [array for _, array in getattr(self, name).arrays] for name in _BLOB_FIELDS},
        }

    @staticmethod
    def from_module(module: Operation, backend: Backend) -> Program:
        """Inverts `store_attributes`."""
        program = Program(backend, module, **{name: module[f"k.{name}"] for name in _VERBATIM_FIELDS})
        for name, record_type in _RECORD_FIELDS.items():
            getattr(program, name).extend(record_type(**record) for record in module[f"k.{name}"])
        for name in _BLOB_FIELDS:
            for array in module[f"k.{name}"]:
                getattr(program, name).add_array(array)
        return program


_VERBATIM_FIELDS = ("errors", "state_names", "arena_bytes", "scratch_bytes")
_RECORD_FIELDS: dict[str, Callable[..., object]] = {"entries": Entry, "launches": Launch, "allocations": Allocation}
_BLOB_FIELDS = ("weights", "constants", "state")
