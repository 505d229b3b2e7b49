"""Pickles of a Model. Those in `pickles_v1` were written by commit 43540ae, each with a total of 15."""

import io
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.graphs import Graph
from support.models import ACCUMULATE
from support.saved_models import write_accumulator

import tensorkiln
from tensorkiln import pickling

VERSION_1_DIRECTORY = Path(__file__).with_name("pickles_v1")


def load_version_1(name):
    return pickle.loads((VERSION_1_DIRECTORY / f"{name}.pickle").read_bytes())


def test_a_pickle_names_only_one_function():
    names = []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.append(f"{module}.{name}")
            return super().find_class(module, name)

    model = tensorkiln.load(ACCUMULATE, np.str_("main"), shapes={"x": np.array([1])}, threads=np.int32(2))
    model([5])
    assert Unpickler(io.BytesIO(pickle.dumps(model))).load()([1])["total"] == 16
    assert names == ["tensorkiln.model._restore"]


def test_a_pickled_saved_model_does_not_need_its_directory(tmp_path):
    model = tensorkiln.load(write_accumulator(tmp_path / "saved")).with_signature("add", {"x": [1]})
    model([1])
    content = pickle.dumps(model)
    shutil.rmtree(tmp_path / "saved")
    restored = pickle.loads(content)
    assert (restored([1])["total"], restored.with_signature("serving_default")([1, 1])["y"][0]) == (14, 16)


def test_a_pickle_preserves_the_subgraph():
    g = Graph()
    g.Square(g.Neg(g.Square(g.input("x", [1]), name="a"), name="b"))
    model = tensorkiln.load(g.to_bytes(), inputs=["a"], outputs=["b"], shapes={"a": [1]})
    assert pickle.loads(pickle.dumps(model))([3])["b"] == [-3]


def test_a_later_version_is_rejected():
    with pytest.raises(tensorkiln.ModelError, match="format version 99"):
        pickling.restore_source({"version": 99})


def test_version_1_preserves_state_signature_and_options():
    assert load_version_1("bytes")([1, 2, 3])["total"] == 21
    peek = load_version_1("with_signature")
    assert (peek.signature, peek()["total"]) == ("peek", 15)
    model = pickle.loads(pickle.dumps(load_version_1("path_and_options")))
    assert (model.inputs[0].shape, model.engine.shared.threads, model([1, 1])["total"]) == ((2,), 3, 17)
    model.reset()
    assert model([1, 1])["total"] == 12


def test_version_1_of_a_saved_model_needs_the_unchanged_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in Path(shutil.copytree(VERSION_1_DIRECTORY / "saved_model", "saved_model")).glob("variables/*"):
        os.utime(path, (0, 0))
    assert load_version_1("saved_model")([1])["total"] == 17
    write_accumulator(Path("saved_model"), scale=3)
    with pytest.raises(tensorkiln.ModelError, match="changed since it was pickled"):
        load_version_1("saved_model")
