"""The host's part of a cache key, and its default thread count."""

import contextlib
import functools
import os
import platform
import sys

from tensorkiln.loader.cgroups import read_cpu_quota

MAX_DEFAULT_THREADS = 8
_CPU_FIELDS = (
    "vendor_id",
    "cpu family",
    "model",
    "model name",
    "flags",
    "Features",
    "features",
    "CPU part",
    "cpu",
    "isa",
)


def _read_first_block(path: str) -> str:
    """The kernel generates /proc/cpuinfo on demand, so reading all of it is slow on a large machine."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(8192).partition(b"\n\n")[0].decode(errors="replace")
    return ""


def _count_cpus(mask_path: str) -> int:
    return int(_read_first_block(mask_path).strip().replace(",", "") or "1", 16).bit_count()


@functools.cache
def read_l2_bytes(cpu_directory: str = "/sys/devices/system/cpu/cpu0") -> int:
    """The size of the L2 cache divided by the number of cores that share it, or 0 if the system does not report it."""
    cache = f"{cpu_directory}/cache/index2"  # after the two L1 caches
    size_kib = _read_first_block(f"{cache}/size").strip().removesuffix("K")
    if not size_kib.isdecimal() or _read_first_block(f"{cache}/level").strip() != "2":
        return 0
    threads_per_core = _count_cpus(f"{cpu_directory}/topology/thread_siblings")
    return (int(size_kib) << 10) // max(1, _count_cpus(f"{cache}/shared_cpu_map") // max(1, threads_per_core))


@functools.cache
def get_processor_identity() -> str:
    """Returns a string that differs between processors for which different code is generated."""
    lines = _read_first_block("/proc/cpuinfo").splitlines()
    if fields := [line for line in lines if line.partition(":")[0].strip() in _CPU_FIELDS]:
        return "\n".join([sys.platform, platform.machine(), *fields, f"L2 {read_l2_bytes()}"])
    from llvmlite import binding

    return repr((binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features()))


def get_default_thread_count() -> int:
    """One thread per available core, limited by the cgroup quota and by a scheduler's OMP_NUM_THREADS."""
    count = int(min(os.process_cpu_count() or 1, read_cpu_quota()))
    if (thread_limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # Ray sets it to a worker's CPUs
        count = min(count, int(thread_limit))
    return max(1, min(count, MAX_DEFAULT_THREADS))
