"""The CPU quota of this process, from Linux's control groups."""

import contextlib
import math
import os
import re
from collections.abc import Iterator

# By file system type, the files that together hold "QUOTA PERIOD". An unlimited quota is "-1" or "max".
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def read_cpu_quota(process_directory: str = "/proc/self") -> float:
    """The smallest quota, in CPUs, of the process's cgroup and its ancestors; infinity if none has one."""
    quotas = [math.inf]
    for directory, file_names in _list_cgroups(process_directory):
        fields = " ".join(_read_text(os.path.join(directory, name)) for name in file_names).split()
        if len(fields) == 2 and all(map(str.isdecimal, fields)):
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas)


def _list_cgroups(process_directory: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The directory and the quota files of each mounted cgroup that contains the process."""
    paths = {}
    for line in _read_text(f"{process_directory}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = path
    for line in _read_text(f"{process_directory}/mountinfo").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, options = file_system_fields.partition(" ")[0], file_system_fields.rpartition(" ")[2].split(",")
        if file_system in paths and (file_system == "cgroup2" or "cpu" in options):
            root, mount_point = map(_unescape_path, mount_fields.split(" ")[3:5])  # a container mounts only its subtree
            parts = os.path.relpath(paths[file_system], root).split("/")
            for depth in range(1 if parts[0] in (".", "..") else len(parts) + 1):
                yield os.path.join(mount_point, *parts[:depth]), _QUOTA_FILES[file_system]


def _unescape_path(path: str) -> str:
    """mountinfo writes spaces and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path) if "\\" in path else path


def _read_text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return ""
