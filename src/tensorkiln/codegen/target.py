"""The target properties that LLVM emission, the runtime and the linker use. Each backend extends them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Architecture:
    name: str
    fma: str  # the feature that provides a fused multiply-add; empty if every CPU has it
    # A CPU name implies features that are not detected, so LLVM targets `baseline` and only tunes for the CPU name.
    # 32-bit Arm has no separate tuning option: there LLVM targets the CPU name, with `implied_features` disabled.
    baseline: str | None = None
    implied_features: str = ""
    pointer_bytes: int = 8
    big_endian: bool = False
    abi: str = ""
    code_model: str = "small"


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    triple: str
    family: Architecture
    cpu: str
    features: frozenset[str]

    @property
    def system(self) -> str:
        return self.name.partition("-")[2]

    def has_features(self, features: str) -> bool:
        return self.features.issuperset(features.split())
