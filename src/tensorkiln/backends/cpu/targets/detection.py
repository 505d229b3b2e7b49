"""The target that describes this machine."""

import ctypes
import os

from llvmlite import binding

from tensorkiln.backends.cpu.targets.description import CpuTarget, Family
from tensorkiln.backends.cpu.targets.table import TARGETS, X86_64, create_target, get_host_target_name, get_target
from tensorkiln.errors import UnsupportedError
from tensorkiln.loader.host import read_l2_bytes
from tensorkiln.loader.hwcaps import HWCAP_BITS

# Virtual machines report inaccurate cache sizes, and the cost models are not valid outside this range.
_MIN_L2_BYTES, _MAX_L2_BYTES = 256 << 10, 2 << 20


def detect_host_target() -> CpuTarget:
    """Returns the target for the host CPU, or for the CPU that TENSORKILN_CPU names."""
    name = get_host_target_name()
    if name not in TARGETS:
        raise UnsupportedError(f"tensorkiln cannot generate code for this machine ({name})")
    if cpu := os.environ.get("TENSORKILN_CPU"):
        return get_target(name, cpu)
    family, llvm_name = TARGETS[name][1], binding.get_host_cpu_name()
    features = _detect_features(name, family)
    best_cpu = find_best_cpu(family, features, llvm_name)
    l2_bytes = min(max(read_l2_bytes() or family.cpus[best_cpu].l2_bytes, _MIN_L2_BYTES), _MAX_L2_BYTES)
    return create_target(name, llvm_name if family.baseline else best_cpu, features, l2_bytes)


def find_best_cpu(family: Family, features: frozenset[str], preferred_name: str) -> str:
    """Returns the name of the CPU in `family` that uses the largest subset of `features`."""
    runnable = [name for name, cpu in family.cpus.items() if cpu.features <= features]
    if not runnable:
        missing = min((cpu.features - features for cpu in family.cpus.values()), key=len)
        raise UnsupportedError(f"this {family.name} CPU lacks required features: {', '.join(sorted(missing))}")
    return max(runnable, key=lambda name: (len(family.cpus[name].features), name == preferred_name))


def _detect_features(name: str, family: Family) -> frozenset[str]:
    """The features of `family` that the host supports. LLVM's detection is incomplete except on x86-64."""
    if name == "aarch64-macos":
        return family.cpus["apple-m1"].features
    if name.endswith("-linux") and family is not X86_64:
        bits = HWCAP_BITS.get(family.name, {})
        return family.features - {feature for feature, (entry, bit) in bits.items() if not _getauxval(entry) >> bit & 1}
    reported = binding.get_host_cpu_features()
    required = frozenset.intersection(*(cpu.features for cpu in family.cpus.values()))
    return required | {feature for feature in family.features if reported.get(feature)}


def _getauxval(entry: int) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(entry))
