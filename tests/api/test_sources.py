"""Model files that change after they are loaded, and the signatures within a model."""

import contextlib
import os
import shutil

import pytest
from support.graphs import F32, I32, Graph, Shape
from support.models import ACCUMULATE, SUBTRACT
from support.saved_models import write_accumulator

import tensorkiln
from tensorkiln import InputError, ModelError, UnsupportedError
from tensorkiln.compiler.model_compiler import ModelCompiler
from tensorkiln.formats.tensorflow.nodes import Nodes, Port
from tensorkiln.formats.tensorflow.writes import find_written_variables
from tensorkiln.loader import files, source_file

SHARD = "variables/variables.data-00000-of-00001"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs ctime")


@pytest.fixture(params=[False, True], ids=["small", "large"])
def is_large(request, monkeypatch):
    """Treats every file as old enough to be identified by its `stat` metadata."""
    monkeypatch.setattr(files, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    monkeypatch.setattr(source_file, "_LARGE_FILE_BYTES", 0 if request.param else 1 << 20)
    monkeypatch.setattr(source_file, "_CHUNK_BYTES", 100)
    return request.param


def change_file(path, change):
    """Repeats `change` until the file system's clock has advanced."""
    ctime = path.stat().st_ctime_ns
    change(path)
    while path.exists() and path.stat().st_ctime_ns == ctime:
        change(path)


def overwrite_file(path, content):
    """Keeps the inode and the mtime."""
    status = path.stat()
    change_file(path, lambda _: (path.write_bytes(content), os.utime(path, ns=(0, status.st_mtime_ns))))


def replace_file(path):
    (other := path.with_name("other")).write_bytes(b"other")
    other.replace(path)


@posix_only
def test_a_file_is_hashed_again_only_if_it_has_changed(tmp_path, monkeypatch, is_large):
    calls, hash_chunks = [], source_file._hash_chunks
    monkeypatch.setattr(source_file, "_hash_chunks", lambda chunks: calls.append(1) or hash_chunks(chunks))
    (path := tmp_path / "m.mlir").write_bytes(SUBTRACT)
    assert tensorkiln.load(path)([[5, 5, 5]], [1, 1, 1])["difference"][0, 0] == 4
    old = tensorkiln.load(path)
    assert len(calls) == 1

    overwrite_file(path, SUBTRACT.replace(b"tfl.sub", b"tfl.add"))
    assert tensorkiln.load(path)([[5, 5, 5]], [1, 1, 1])["difference"][0, 0] == 6
    with pytest.raises(ModelError, match="has changed") if is_large else contextlib.nullcontext():
        assert old([[5, 5, 5]] * 2, [1, 1, 1])["difference"][0, 0] == 4
    assert tensorkiln.load(SUBTRACT)([[5, 5, 5]] * 2, [1, 1, 1])["difference"][0, 0] == 4


@posix_only
@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.chmod(0o400),
        lambda path: os.utime(path, (0, 0)),
        lambda path: path.rename(path.with_name("renamed")),
        lambda path: path.write_bytes(path.read_bytes()),
        lambda path: path.unlink(),
        replace_file,
    ],
    ids=["chmod", "touch", "rename", "rewrite", "delete", "replace"],
)
def test_a_loaded_model_is_unaffected_by_content_preserving_changes(tmp_path, is_large, change):
    directory = write_accumulator(tmp_path / "saved")
    tensorkiln.load(directory)
    model = tensorkiln.load(directory)  # a cache hit, so nothing is parsed
    for name in ("saved_model.pb", "variables/variables.index", SHARD):
        change_file(directory / name, change)
    assert model([1])["y"] == [12]


@posix_only
def test_overwritten_variables_affect_neither_the_model_nor_the_cache(tmp_path, is_large):
    directory, other = write_accumulator(tmp_path / "saved"), write_accumulator(tmp_path / "other", scale=3)
    original = shutil.copytree(directory, tmp_path / "original")
    parsed, unparsed = tensorkiln.load(directory), tensorkiln.load(directory)
    for name in ("variables/variables.index", SHARD):
        overwrite_file(directory / name, (other / name).read_bytes())
    assert parsed([1])["y"] == [12]
    with pytest.raises(ModelError, match="has changed") if is_large else contextlib.nullcontext():
        assert unparsed([1, 1])["y"].tolist() == [12, 12]
    assert [tensorkiln.load(path)([1, 1])["y"][0] for path in (original, directory)] == [12, 13]


def test_a_copy_of_a_saved_model_hits_the_cache(tmp_path, monkeypatch):
    tensorkiln.load(write_accumulator(tmp_path / "saved"))([1])
    copy = shutil.copytree(tmp_path / "saved", tmp_path / "copy")
    os.utime(copy / SHARD, (0, 0))
    monkeypatch.setattr(ModelCompiler, "read_module", lambda *_: pytest.fail("the cache missed"))
    assert tensorkiln.load(copy)([1])["y"] == [12]


def test_a_saved_model_without_a_schema_version(tmp_path):
    path = write_accumulator(tmp_path / "saved") / "saved_model.pb"
    path.write_bytes(path.read_bytes().removeprefix(b"\x08\x01"))
    assert tensorkiln.load(path.parent)([1])["y"] == [12]


def test_a_graph_whose_library_precedes_its_nodes():
    g = Graph()
    negate = g.add_function("negate", [F32], [F32], lambda f, x: [f.Neg(x) + ":y:0"])
    g.PartitionedCall(g.input("x", [1]), f=negate, Tout=[F32], name="y")
    library = type(g.proto)(library=g.proto.library).SerializeToString()
    g.proto.ClearField("library")
    assert tensorkiln.load(library + g.to_bytes())([3])["y"] == [-3]


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", SHARD])
def test_an_lfs_pointer_in_a_saved_model_is_named(tmp_path, name):
    (write_accumulator(tmp_path / "saved") / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        tensorkiln.load(tmp_path / "saved")


@pytest.mark.parametrize("signature", [None, "add", "serving_default"])
def test_the_signatures_of_a_saved_model_share_state(tmp_path, signature):
    directory = write_accumulator(tmp_path / "saved")
    for _ in ("cold", "warm"):
        model = tensorkiln.load(directory, signature)
        assert model.signatures == ("add", "serving_default", "unsupported")
        add, serve = model.with_signature("add"), model.with_signature("serving_default")
        assert [serve([1])["y"], add([1, 2])["total"], serve([1])["y"]] == [12, 16, 18]
        serve.reset()
        assert add([1])["total"] == 12
    with pytest.raises(UnsupportedError, match="VendorOp"):
        model.with_signature("unsupported")([1])
    with pytest.raises(InputError, match="no signature 'other'; the model has add, serving_default, unsupported"):
        model.with_signature("other")


def test_written_variables_are_found_through_functions():
    g = Graph()
    first, second, third = (g.VarHandleOp(name=name, dtype=F32, shape=Shape([])) for name in "abc")
    inner = g.add_function("inner", [F32, F32], [F32], lambda f, x, y: [f.AssignVariableOp(f.Identity(y), x)])
    outer = g.add_function("outer", [F32, F32], [F32], lambda f, x, y: [f.StatefulPartitionedCall(y, x, f=inner)])
    result = g.If(g.const(1, I32), first, second, then_branch=outer, else_branch=outer)
    g.AssignVariableOp(third, result)
    library = {function.signature.name: function for function in g.proto.library.function}
    assert find_written_variables(Nodes(g.nodes), [Port(result)], library) == {"a"}


def test_an_unsupported_signature_does_not_block_the_others():
    unsupported = b"""
    func.func @decode(%x: tensor<!tf_type.string>) -> tensor<f32> {
      %y = "tf.VendorOp"(%x) : (tensor<!tf_type.string>) -> tensor<f32>
      return %y : tensor<f32>
    }"""
    peek = tensorkiln.load(ACCUMULATE + unsupported, signature="peek")
    assert (peek.signature, peek.signatures) == ("peek", ("main", "peek", "decode"))
    assert (peek.with_signature("main")([5])["total"], peek()["total"]) == (15, 15)
    with pytest.raises(UnsupportedError, match="VendorOp"):
        tensorkiln.load(ACCUMULATE + unsupported, signature="decode")
