"""The intermediate representation of all stages, from the source dialects down to kernels."""

from tensorkiln.ir.arrays import compact_array, get_splat_value
from tensorkiln.ir.builder import (
    build_region,
    build_value,
    create_op,
    inline_block,
    insert_before,
    insert_into,
    insert_op,
)
from tensorkiln.ir.core import Block, Operation, Region, Symbol, Value
from tensorkiln.ir.location import UNKNOWN, Location, fuse_locations
from tensorkiln.ir.table import OPS, REQUIRED, OpDef, Trait, make_declarer
from tensorkiln.ir.verify import verify

__all__ = [
    "OPS",
    "REQUIRED",
    "UNKNOWN",
    "Block",
    "Location",
    "OpDef",
    "Operation",
    "Region",
    "Symbol",
    "Trait",
    "Value",
    "build_region",
    "build_value",
    "compact_array",
    "create_op",
    "fuse_locations",
    "get_splat_value",
    "inline_block",
    "insert_before",
    "insert_into",
    "insert_op",
    "make_declarer",
    "verify",
]  # fmt: skip
