"""The compilation cache, tested through Model."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from support.models import DIGITS_MODEL, SUBTRACT, create_dense_model

import tensorkiln
from tensorkiln.compiler.model_compiler import ModelCompiler
from tensorkiln.loader import fingerprint, host
from tensorkiln.loader.cache import Cache

IMAGE = np.arange(64, dtype=np.float32).reshape(1, 8, 8, 1) % 16
SCRIPT = f"""
import sys, numpy, tensorkiln
print(*tensorkiln.load({str(DIGITS_MODEL)!r})(numpy.ones((1, 8, 8, 1), "f"))["probabilities"].ravel())
"""


@pytest.fixture
def builds(monkeypatch):
    """A list with one item per compilation."""
    calls, build = [], ModelCompiler.compile_request
    monkeypatch.setattr(ModelCompiler, "compile_request", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


def classify_image():
    results = tensorkiln.load(DIGITS_MODEL)(IMAGE)["probabilities"].tolist()
    gc.collect()
    return results


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM loads the code")
def test_a_warm_start_imports_no_compiler():
    classify_image()
    modules = subprocess.check_output([sys.executable, "-c", f"{SCRIPT}print(*sys.modules)"], text=True).split()
    assert not {"llvmlite", "tensorkiln.ir", "ml_dtypes", "hashlib", "click", "flatbuffers"} & set(modules)


def test_the_key_covers_model_shapes_host_and_compiler(builds, monkeypatch):
    def does_load_compile(content=SUBTRACT, rows=1, **options):
        before = len(builds)
        tensorkiln.load(content, shapes={"a": (rows, 3)}, **options)
        return len(builds) > before

    assert (does_load_compile(), does_load_compile(), does_load_compile(threads=3)) == (True, False, False)
    assert does_load_compile(rows=2)
    assert does_load_compile(SUBTRACT.replace(b"tfl.sub", b"tfl.add"))
    monkeypatch.setattr(host, "get_processor_identity", lambda: "another")
    assert does_load_compile()
    monkeypatch.setattr(fingerprint, "get_compiler_digest", lambda cache: "newer")
    assert does_load_compile()


def test_corrupt_entries_are_rebuilt(cache, builds):
    fingerprint.get_compiler_digest(Cache(None))  # read once per process, so its entry would not be rewritten
    expected = classify_image()
    for path in sorted(cache.iterdir()):
        content = bytearray(original := path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        assert classify_image() == expected
        assert path.read_bytes() == original
    builds.clear()
    assert (classify_image(), builds) == (expected, [])


def test_an_unusable_cache_is_bypassed(tmp_path, monkeypatch):
    expected = classify_image()
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "file" / "cache"))
    assert classify_image() == expected
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("TENSORKILN_CACHE_MB", "0")
    assert (classify_image(), list((tmp_path / "small").iterdir())) == (expected, [])


def test_object_files_are_cached_without_the_native_linker(cache, monkeypatch, builds):
    monkeypatch.setattr("tensorkiln.engine.LINKS_NATIVELY", False)
    assert (classify_image(), len(builds)) == (classify_image(), 1)
    assert len(list(cache.glob("*.o"))) == 1


def test_many_batch_sizes_share_the_weights(cache):
    weights = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    model = tensorkiln.load(create_dense_model(weights))
    for batch in range(84, 600, 84):
        x = np.ones((batch, 256), np.float32)
        np.testing.assert_allclose(model(x)["y"], x @ weights.T, atol=1e-3)
    assert sum(path.stat().st_size for path in cache.iterdir()) < 3 * weights.nbytes


def test_concurrent_processes_share_a_cold_cache(cache):
    processes = [subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) for _ in range(8)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0] * 8
    assert not list(cache.glob("*.partial"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM loads the code")
def test_a_cache_on_a_noexec_mount_is_warm(cache):
    script = """
import ctypes, os, sys, tensorkiln

def open_library(path, open_library=ctypes.CDLL, **options):
    if str(path).startswith(os.environ["TENSORKILN_CACHE"]):
        raise OSError("failed to map segment from shared object")
    return open_library(path, **options)

ctypes.CDLL = open_library
models = [tensorkiln.load(text.encode()) for text in sys.argv[1:]]
print(*(model([[5, 5, 5]], [1, 1, 1])["difference"][0, 0] for model in models * 2), "llvmlite" in sys.modules)
"""
    models = [SUBTRACT, SUBTRACT.replace(b"tfl.sub", b"tfl.add")]
    for content in models:
        tensorkiln.load(content)([[5, 5, 5]], [1, 1, 1])
    output = subprocess.check_output([sys.executable, "-c", script, *models], text=True)
    assert output == "4.0 6.0 4.0 6.0 False\n"
