"""One description and one rules file per processor family."""

from tensorkiln.backends.cpu.targets.description import CpuTarget
from tensorkiln.backends.cpu.targets.detection import detect_host_target, find_best_cpu
from tensorkiln.backends.cpu.targets.table import TARGETS, get_target

__all__ = ["TARGETS", "CpuTarget", "detect_host_target", "find_best_cpu", "get_target"]
