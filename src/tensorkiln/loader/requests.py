"""The requests to the compiler on a cache miss, and their responses. A request is also its cache key.

A `signature` of None is the model's default one.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from tensorkiln.loader.abi import LibraryMetadata, SignatureData
from tensorkiln.loader.files import Bytes
from tensorkiln.loader.lengths import Lengths
from tensorkiln.loader.memory import Array
from tensorkiln.loader.signature import Shape


class Description(TypedDict):
    """A model as it is declared, and one of its signatures."""

    keys: list[str]  # of all its signatures
    key: str | None  # of this one; None if there is no default
    signature: SignatureData
    default_shapes: Sequence[Shape | None] | None  # the file's placeholders for dynamic dimensions
    value_inputs: list[int]  # the indices of the inputs whose values determine a shape


class CompileRequest(NamedTuple):
    signature: str | None
    shapes: tuple[Shape, ...]
    values: tuple[tuple[int, bytes], ...] = ()  # by index, the contents of the value inputs
    lengths: Lengths = ()  # the dimensions whose size in `shapes` is only a capacity
    profile: bool = False
    suffix: str = ".o"  # ".so" for the system's dynamic loader, or ".o" for LLVM's JIT


class CompiledLibrary(NamedTuple):
    code: list[Bytes]
    metadata: LibraryMetadata
    weights: Array
    state: Array  # as after a reset
