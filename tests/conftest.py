import os

import pytest

pytest_plugins = ["support.cpus"]

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # the replica tests need two devices, and jax reads this once


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Configures an empty cache directory for each test."""
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
