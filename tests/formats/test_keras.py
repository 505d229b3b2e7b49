import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln
from tensorkiln.loader.source import Source

needs_keras = pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs the keras extra")
SAVE_MODELS_SCRIPT = """
import keras, numpy as np
keras.utils.set_random_seed(0)
image, tokens = keras.Input((8, 8, 3), name="image"), keras.Input((None,), dtype="int32", name="tokens")
feature_maps = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3, activation="relu")(image))
image_features = keras.layers.Flatten()(feature_maps)
token_features = keras.layers.GRU(5)(keras.layers.Embedding(10, 4)(tokens))
features = keras.layers.Concatenate()([image_features, token_features])
scores = keras.layers.Dense(3, activation="softmax", name="scores")(features)
model = keras.Model([image, tokens], scores)
keras.Model({"z": image, "a": tokens}, {"y": image_features, "b": token_features}).save("dicts.keras")
model.save("model.keras")
model.save("model.h5")
inputs = {"image": np.random.rand(2, 8, 8, 3).astype("f"), "tokens": np.random.randint(0, 10, (2, 6), "i")}
np.savez("call.npz", scores=model(list(inputs.values())), **inputs)
keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x + 1)]).save("code.keras")
"""


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keras")
    subprocess.run(
        [sys.executable, "-c", SAVE_MODELS_SCRIPT],
        cwd=directory,
        env={**os.environ, "KERAS_BACKEND": "jax"},
        check=True,
    )
    return directory


@needs_keras
@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_file_runs_with_its_names_and_dynamic_shapes(model_directory, name):
    model, call = tensorkiln.load(model_directory / name), dict(np.load(model_directory / "call.npz"))
    assert [(x.name, x.shape) for x in model.inputs] == [("image", (None, 8, 8, 3)), ("tokens", (None, None))]
    expected = call.pop("scores")
    np.testing.assert_allclose(model(call)["scores"], expected, atol=1e-5)


@needs_keras
@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_file_passed_as_bytes(model_directory, name):
    call = dict(np.load(model_directory / "call.npz"))
    expected = call.pop("scores")
    np.testing.assert_allclose(
        tensorkiln.load((model_directory / name).read_bytes())(call)["scores"], expected, atol=1e-5
    )


@needs_keras
def test_a_keras_file_overwritten_after_hashing_is_not_read_again(model_directory, tmp_path):
    (path := tmp_path / "best.keras").write_bytes((model_directory / "model.keras").read_bytes())
    source = Source(path)
    path.write_bytes((model_directory / "dicts.keras").read_bytes())
    assert [info.name for info in tensorkiln.Model(source).outputs] == ["scores"]


@needs_keras
def test_dict_keys_name_inputs_and_outputs(model_directory):
    model = tensorkiln.load(model_directory / "dicts.keras")
    assert repr(model.inputs + model.outputs) == (
        "(a: int32[?,?], z: float32[?,8,8,3], b: float32[?,5], y: float32[?,144])"
    )


@needs_keras
def test_a_keras_2_file(tmp_path):
    import h5py

    def create_layer_config(kind, name, *calls, **options):
        return {"class_name": kind, "name": name, "config": {"name": name, **options}, "inbound_nodes": list(calls)}

    def create_model_config(name, last, *layers, calls=()):
        layers = [create_layer_config("InputLayer", "x", batch_input_shape=[None, 3, 2], dtype="float32"), *layers]
        return create_layer_config(
            "Functional", name, *calls, layers=layers, input_layers=[["x", 0, 0]], output_layers=[last]
        )

    scaling = create_layer_config(
        "DepthwiseConv1D", "scale", [["x", 0, 0, {}]], kernel_size=[1], use_bias=False, groups=1
    )
    inner = create_model_config(
        "inner", ["scale", 0, 0], scaling, calls=[[["x", 0, 0, {}]], [["inner", 1, 0, {"training": False}]]]
    )
    outer = create_model_config(
        "outer", ["sum", 0, 0], inner, create_layer_config("Add", "sum", [["inner", 1, 0, {}], ["inner", 2, 0, {}]])
    )
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs.update(keras_version="2.4.0", model_config=json.dumps(outer))
        file["model_weights/inner/kernel"] = np.float32([[[2], [3]]])
        file["model_weights"].attrs["layer_names"] = ["inner"]
        file["model_weights/inner"].attrs["weight_names"] = ["kernel"]
    x = np.arange(6, dtype=np.float32).reshape(1, 3, 2)
    np.testing.assert_array_equal(tensorkiln.load(tmp_path / "old.h5")(x)["sum"], x * [2 + 4, 3 + 9])


@needs_keras
def test_python_code_in_a_file_is_rejected(model_directory):
    with pytest.raises(tensorkiln.ModelError, match="Lambda"):
        tensorkiln.load(model_directory / "code.keras")


def test_without_the_extra_the_error_has_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "model.keras").write_bytes(b"PK\x03\x04")
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(tensorkiln.UnsupportedError, match=r'pip install "\.\[keras\]"'):
        tensorkiln.load(tmp_path / "model.keras")
