"""The digest of the compiler's source files."""

import os
import shutil

import pytest

from tensorkiln.loader import files, fingerprint
from tensorkiln.loader.cache import Cache


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    (tmp_path / "package" / "passes").mkdir(parents=True)
    (tmp_path / "package" / "model.py").write_text("x = 1")
    (tmp_path / "package" / "passes" / "fold.rules").write_text("(a) => (b)")
    return tmp_path / "package"


def get_digest_as_new_process(cache_directory, package):
    fingerprint._digests.pop(str(package), None)
    return fingerprint.get_compiler_digest(Cache(cache_directory and str(cache_directory)), str(package))


def test_digest_ignores_location_and_metadata(cache, package, tmp_path):
    expected = get_digest_as_new_process(cache, package)
    os.utime(shutil.copytree(package, tmp_path / "copy") / "model.py", (0, 0))
    assert get_digest_as_new_process(cache, tmp_path / "copy") == expected
    assert get_digest_as_new_process(None, tmp_path / "copy") == expected


def test_digest_detects_an_edit_that_preserves_size_and_mtime(cache, package):
    original, path = get_digest_as_new_process(cache, package), package / "passes" / "fold.rules"
    status = path.stat()
    while path.read_text() != "(a) => (c)" or (os.name == "posix" and path.stat().st_ctime_ns == status.st_ctime_ns):
        path.write_text("(a) => (c)")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_digest_as_new_process(cache, package) != original


@pytest.mark.skipif(os.name != "posix", reason="needs ctime")
def test_unchanged_sources_are_not_hashed_again(cache, package, monkeypatch):
    expected = get_digest_as_new_process(cache, package)
    monkeypatch.setattr(fingerprint, "compute_digest", pytest.fail)
    assert get_digest_as_new_process(cache, package) == expected
