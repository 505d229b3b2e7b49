"""The processor properties that the kernel generators use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.codegen.target import Architecture, Target
from tensorkiln.ir.types import I8, I16, U8, Scalar


class Dot(NamedTuple):
    """The operands of the fastest exact integer multiply-add into 32-bit lanes."""

    activations: Scalar
    weights: Scalar

    @property
    def group(self) -> int:
        return 4 // self.weights.size


PAIRS, SIGNED_QUADS, MIXED_QUADS = Dot(I16, I16), Dot(I8, I8), Dot(U8, I8)


@dataclass(frozen=True, slots=True)
class Vectors:
    """A vector unit. A width of 4 bytes means no SIMD: tiles consist of scalars."""

    required_features: str  # space-separated LLVM feature names
    bytes: int
    registers: int
    dot: Dot = PAIRS
    multiplies_per_cycle: int = 2  # the issue width for vector multiply-adds


class Cpu(NamedTuple):
    features: frozenset[str]  # all that code may use beyond the family's baseline, by LLVM's names
    l2_bytes: int  # per core


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Family(Architecture):
    cpus: Mapping[str, Cpu]  # by LLVM's name; the first is the default
    vectors: tuple[Vectors, ...]  # the best first
    rounding: str  # the feature that provides floor, ceil and round to even; empty if every CPU has it
    rules: str | None = None  # the name of its file of instruction selection rules

    @property
    def features(self) -> frozenset[str]:
        return frozenset().union(*(cpu.features for cpu in self.cpus.values()))


@dataclass(frozen=True, slots=True)
class CpuTarget(Target):
    family: Family
    vectors: Vectors
    l2_bytes: int

    def get_lane_count(self, element: Scalar) -> int:
        return max(1, self.vectors.bytes // element.size)
