"""Cache entries and atomic file writes."""

import os
import signal
import subprocess
import sys

import pytest

from tensorkiln.loader.cache import Cache, get_cache_directory
from tensorkiln.loader.files import write_file_atomically, write_files_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and limits")


def get_entry_name(index):
    return f"{index:032x}.data"


def test_a_fetched_entry_is_aligned_and_private(tmp_path):
    cache = Cache(str(tmp_path / "cache"))
    assert cache.fetch_entry(get_entry_name(0)) is None
    assert cache.store_entry(get_entry_name(0), [b"pay", b"load"], {"a": [1]})
    payload, metadata = cache.fetch_entry(get_entry_name(0))
    assert (payload.tobytes(), metadata, payload.ctypes.data % 64) == (b"payload", {"a": [1]}, 0)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "cache", tmp_path / "cache" / get_entry_name(0))] == [
        0o700,
        0o600,
    ]


def test_any_corruption_is_a_miss(tmp_path):
    cache, path = Cache(str(tmp_path)), tmp_path / get_entry_name(0)
    cache.store_entry(get_entry_name(0), [b"payload"], "metadata")
    original = path.read_bytes()
    for offset in range(len(original)):
        for content in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :],
            bytes(offset),
        ):
            path.write_bytes(content)
            assert cache.fetch_entry(get_entry_name(0)) is None
    (tmp_path / get_entry_name(1)).write_bytes(original)
    assert cache.fetch_entry(get_entry_name(1)) is None


def test_world_writable_entries_and_directories_are_not_trusted(tmp_path):
    cache = Cache(str(tmp_path))
    cache.store_entry(get_entry_name(0), [b"payload"])
    (tmp_path / get_entry_name(0)).chmod(0o666)
    assert cache.fetch_entry(get_entry_name(0)) is None
    tmp_path.chmod(0o777)
    with pytest.warns(UserWarning, match="other users"):
        assert not Cache(str(tmp_path)).store_entry(get_entry_name(1), [])


def test_eviction_is_lru_and_ignores_unrelated_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_MB", "1")
    cache = Cache(str(tmp_path))
    (tmp_path / "mine.so").write_bytes(bytes(2 << 20))
    for index in range(3):
        cache.store_entry(get_entry_name(index), [bytes(300_000)])
        os.utime(tmp_path / get_entry_name(index), (index, index))
    cache.fetch_entry(get_entry_name(0))
    cache.store_entry(get_entry_name(3), [bytes(300_000)])
    assert not cache.store_entry(get_entry_name(4), [bytes(2 << 20)])
    assert sorted(os.listdir(tmp_path)) == [get_entry_name(0), get_entry_name(2), get_entry_name(3), "mine.so"]


def store_in_child(directory, preamble):
    store = f"print(Cache({str(directory)!r}).store_entry({get_entry_name(0)!r}, [bytes(9999)]))"
    script = f"{preamble}\nfrom tensorkiln.loader.cache import Cache\n{store}"
    return subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)


def test_a_full_disk_leaves_no_file(tmp_path):
    process = store_in_child(tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))")
    assert (process.stdout, os.listdir(tmp_path)) == ("False\n", [])


def test_a_killed_write_leaves_no_entry_and_its_partial_file_is_removed(tmp_path):
    process = store_in_child(tmp_path, "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)")
    (partial,) = tmp_path.iterdir()
    assert (process.returncode, Cache(str(tmp_path)).fetch_entry(get_entry_name(0))) == (-signal.SIGKILL, None)
    os.utime(partial, (0, 0))
    Cache(str(tmp_path)).store_entry(get_entry_name(0), [])
    assert os.listdir(tmp_path) == [get_entry_name(0)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fast path")
@pytest.mark.parametrize("home", ["", "/somewhere"])
def test_the_default_directory_matches_platformdirs(monkeypatch, home):
    import platformdirs

    monkeypatch.delenv("TENSORKILN_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", home)
    assert get_cache_directory() == platformdirs.user_cache_dir("tensorkiln")


def test_a_multi_file_write_is_atomic(tmp_path):
    write_file_atomically(tmp_path / "a", b"old")
    with pytest.raises(FileNotFoundError, match="missing/b"):
        write_files_atomically({tmp_path / "a": [b"new"], tmp_path / "missing" / "b": [b"new"]})
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_a_replaced_file_preserves_its_mode_unless_one_is_specified(tmp_path):
    (path := tmp_path / "a").touch()
    for mode in (0o600, 0o775, 0o444):
        path.chmod(mode)
        write_file_atomically(path, b"new")
        assert (path.stat().st_mode & 0o777, path.read_bytes()) == (mode, b"new")
    write_file_atomically(path, b"entry", mode=0o600)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_lock_timeout_only_ends_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkiln.loader.cache._LOCK_TIMEOUT_SECONDS", 0)
    cache = Cache(str(tmp_path))
    with cache.lock_entry(get_entry_name(0)), cache.lock_entry(get_entry_name(0)):
        assert cache.store_entry(get_entry_name(0), [])
    assert os.listdir(tmp_path) == [get_entry_name(0)]
