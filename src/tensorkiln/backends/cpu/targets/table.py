"""The supported processors and systems. LLVM aborts on an unknown name, so only these names are passed to it."""

import platform

from tensorkiln.backends.cpu.targets.description import MIXED_QUADS, SIGNED_QUADS, Cpu, CpuTarget, Family, Vectors
from tensorkiln.errors import InputError

_V2 = "sse2 sse3 ssse3 sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ICELAKE = f"{_V4} avx512vnni avx512vbmi avx512vbmi2 avx512bitalg avx512vpopcntdq gfni"
_Z13 = "vector load-store-on-cond-2 miscellaneous-extensions"
_NO_VECTORS = Vectors("", 4, 16, multiplies_per_cycle=1)


def _create_cpu_table(*rows: tuple[str, dict[str, int]]) -> dict[str, Cpu]:
    """Each row has features, then the CPUs with those features, by name, with the KiB of L2 cache per core."""
    return {
        name: Cpu(frozenset(features.split()), l2_kib << 10)
        for features, sizes in rows
        for names, l2_kib in sizes.items()
        for name in names.split()
    }


X86_64 = Family(
    name="x86_64",
    cpus=_create_cpu_table(
        (_V3, {"x86-64-v3 znver1 znver2 znver3": 512, "haswell skylake": 256}),
        ("sse2", {"x86-64": 256}),
        (_V2, {"x86-64-v2 nehalem": 256}),
        (f"{_V3} avxvnni gfni", {"alderlake": 1280}),
        (_V4, {"x86-64-v4 skylake-avx512": 1024}),
        (f"{_V4} avx512vnni", {"cascadelake": 1024}),
        (_ICELAKE, {"icelake-server": 1280, "sapphirerapids": 2048, "znver4 znver5": 1024}),
    ),
    vectors=(
        Vectors("avx512bw avx512dq avx512vl avx512vnni", 64, 32, MIXED_QUADS),
        Vectors("avx512bw avx512dq avx512vl", 64, 32),
        Vectors("avx2 avxvnni", 32, 16, MIXED_QUADS),
        Vectors("avx2", 32, 16),
        Vectors("", 16, 16),
    ),
    fma="fma",
    rounding="sse4.1",
    baseline="x86-64",
    rules="x86.rules",
)
AARCH64 = Family(
    name="aarch64",
    cpus=_create_cpu_table(
        ("neon", {"generic": 512, "cortex-a53 cortex-a57 cortex-a72 cortex-a73": 256}),
        (
            "neon lse dotprod",
            {
                "cortex-a76 cortex-a78": 512,
                "cortex-a55 cortex-a75": 256,
                "cortex-x1 neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2": 1024,
                "neoverse-v3 apple-m1 apple-m2": 2048,
            },
        ),
    ),
    vectors=(Vectors("dotprod", 16, 32, SIGNED_QUADS), Vectors("", 16, 32)),
    fma="",
    rounding="",
    baseline="generic",
    rules="aarch64.rules",
)
ARMV7 = Family(
    name="armv7",
    cpus=_create_cpu_table(
        ("neon vfp4 hwdiv-arm", {"cortex-a7": 256, "cortex-a15": 512}), ("neon", {"cortex-a8 cortex-a9": 256})
    ),
    vectors=(Vectors("neon", 16, 16, multiplies_per_cycle=1),),
    fma="vfp4",
    rounding="fp-armv8",
    implied_features="fp16 hwdiv hwdiv-arm mp",
    pointer_bytes=4,
)
CORTEX_M = Family(
    name="thumbv7em",
    cpus=_create_cpu_table(("", {"cortex-m4 cortex-m7": 256})),
    vectors=(_NO_VECTORS,),
    fma="vfp4",
    rounding="fp-armv8",
    implied_features="fp64 fp-armv8d16sp",  # double precision is optional on Cortex-M7
    pointer_bytes=4,
)
PPC64LE = Family(
    name="ppc64le",
    cpus=_create_cpu_table(
        ("vsx", {"pwr8": 512}), ("vsx isa-v30-instructions power9-altivec power9-vector", {"pwr9": 256})
    ),
    vectors=(Vectors("", 16, 32),),
    fma="",
    rounding="",
    baseline="pwr8",
    code_model="medium",
)
RISCV64 = Family(
    name="riscv64",
    cpus=_create_cpu_table(("m a f d c", {"generic-rv64": 512})),
    vectors=(_NO_VECTORS,),
    fma="",
    rounding="zfa",
    baseline="generic-rv64",
    abi="lp64d",
)
S390X = Family(
    name="s390x",
    cpus=_create_cpu_table(
        (_Z13, {"z13": 2048}),
        (f"{_Z13} vector-enhancements-1", {"z14": 2048}),
        (f"{_Z13} vector-enhancements-1 vector-enhancements-2", {"z15 z16": 2048}),
        ("", {"z196 zEC12": 1024}),
    ),
    vectors=(Vectors("vector", 16, 32), _NO_VECTORS),
    fma="",
    rounding="",
    baseline="z196",
    big_endian=True,
)
LOONGARCH64 = Family(
    name="loongarch64",
    cpus=_create_cpu_table(("d lsx", {"la464": 256})),
    vectors=(Vectors("", 16, 32),),
    fma="",
    rounding="lsx",
    baseline="generic-la64",
    abi="lp64d",
)

TARGETS = {
    "x86_64-linux": ("x86_64-unknown-linux-gnu", X86_64),
    "aarch64-linux": ("aarch64-unknown-linux-gnu", AARCH64),
    "armv7-linux": ("armv7-unknown-linux-gnueabihf", ARMV7),
    "ppc64le-linux": ("powerpc64le-unknown-linux-gnu", PPC64LE),
    "riscv64-linux": ("riscv64-unknown-linux-gnu", RISCV64),
    "s390x-linux": ("s390x-unknown-linux-gnu", S390X),
    "loongarch64-linux": ("loongarch64-unknown-linux-gnu", LOONGARCH64),
    "x86_64-macos": ("x86_64-apple-macosx11.0", X86_64),
    "aarch64-macos": ("arm64-apple-macosx11.0", AARCH64),
    "x86_64-windows": ("x86_64-pc-windows-msvc", X86_64),
    "aarch64-windows": ("aarch64-pc-windows-msvc", AARCH64),
    "thumbv7em-none": ("thumbv7em-none-eabihf", CORTEX_M),
}
_HOST_NAMES = {"amd64": "x86_64", "arm64": "aarch64", "armv7l": "armv7", "darwin": "macos"}


def get_host_target_name() -> str:
    return "-".join(_HOST_NAMES.get(word.lower(), word.lower()) for word in (platform.machine(), platform.system()))


def get_target(name: str | None = None, cpu: str | None = None) -> CpuTarget:
    """Looks up a target. `name` defaults to the host's system, and `cpu` to the family's default CPU."""
    name = name or get_host_target_name()
    if name not in TARGETS:
        raise InputError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    cpus = TARGETS[name][1].cpus
    cpu = cpu or next(iter(cpus))
    if cpu not in cpus:
        raise InputError(f"{name} has no CPU {cpu!r}; choose from {', '.join(cpus)}")
    return create_target(name, cpu, *cpus[cpu])


def create_target(name: str, cpu: str, features: frozenset[str], l2_bytes: int) -> CpuTarget:
    triple, family = TARGETS[name]
    vectors = next(unit for unit in family.vectors if features.issuperset(unit.required_features.split()))
    return CpuTarget(name, triple, family, cpu, features, vectors, l2_bytes)
