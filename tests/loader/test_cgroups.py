"""CPU quotas, on simulated cgroup file systems."""

import math
import os

import pytest

from tensorkiln.loader import host
from tensorkiln.loader.cgroups import read_cpu_quota

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX paths")

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": f"{quota}\n", f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "file_system", "root", "files", "expected"),
    [
        ("0::/", V2, "/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/a/b", V2, "/", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2),
        ("0::/a/b", V2, "/", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "50000 50000\n"}, 1),
        ("0::/a", V2, "/", {"sibling/cpu.max": "100000 100000\n"}, math.inf),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/", V1, "/", make_v1_files("a", 300000) | make_v1_files("a/b", -1), 3),
        ("2:cpu,cpuacct:/docker/id", V1, "/docker/id", make_v1_files(".", 50000), 0.5),
        ("2:cpu,cpuacct:/docker/id/job", V1, "/docker/id", make_v1_files("job", 200000), 2),
        ("2:cpu,cpuacct:/", V1, "/", make_v1_files(".", -1), math.inf),
    ],
)
def test_quota_is_the_minimum_over_ancestors(tmp_path, membership, file_system, root, files, expected):
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 20 0:26 {root} {tmp_path}/mount\\040point rw shared:4 - {file_system}\n"
    )
    for name, text in files.items():
        (path := tmp_path / "mount point" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert read_cpu_quota(str(tmp_path)) == expected


def test_quota_is_unlimited_without_procfs(tmp_path):
    assert read_cpu_quota(str(tmp_path)) == math.inf


@pytest.mark.parametrize(("quota", "thread_count"), [(0.5, 1), (2.5, 2), (math.inf, 6)])
def test_default_thread_count_respects_the_quota(monkeypatch, quota, thread_count):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 6)
    monkeypatch.setattr(host, "read_cpu_quota", lambda: quota)
    assert host.get_default_thread_count() == thread_count
