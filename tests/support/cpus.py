"""A pytest plugin: tests that take the `cpu` fixture cover every vector level that this machine can run.

A test with a `seed` parameter or an `rng` fixture runs on one level per seed, round-robin. Other tests run on all.
"""

import re
import zlib

import pytest

from tensorkiln.backends.cpu import targets

SEED_PARAMETERS = ("seed", "rng")


def find_runnable_cpus():
    """Returns the first CPU in the table for each feature set that the host supports."""
    host, names = targets.detect_host_target(), {}
    for name, description in host.family.cpus.items():
        if description.features <= host.features:
            names.setdefault(description.features, name)
    return list(names.values())


RUNNABLE_CPUS = find_runnable_cpus()


def pytest_generate_tests(metafunc):
    if "cpu_name" in metafunc.fixturenames and not any(name in metafunc.fixturenames for name in SEED_PARAMETERS):
        metafunc.parametrize("cpu_name", RUNNABLE_CPUS)


@pytest.fixture
def cpu_name(request):
    """The first level depends on the test's name, so that the suite covers every level even with a low seed count."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    offset = zlib.crc32(re.sub(r"\d", "", request.node.name).encode())
    seed = sum(parameters.get(name, 0) for name in SEED_PARAMETERS)
    return RUNNABLE_CPUS[(offset + seed) % len(RUNNABLE_CPUS)]


@pytest.fixture
def cpu(cpu_name, monkeypatch):
    print(f"TENSORKILN_CPU={cpu_name}")  # shown if the test fails
    monkeypatch.setenv("TENSORKILN_CPU", cpu_name)
    monkeypatch.setenv("TENSORKILN_VERIFY", "1")
