"""Converts Keras 2 model configurations (most .h5 files), which Keras 3 only partly supports, to Keras 3's format."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TENSORFLOW_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_DEFAULTS = {"time_major": False, "softmax_robust_masking": False, "score_mode": "dot"}
_RECURRENT = r"LSTM|GRU|RNN|Bidirectional"
_GRAPH_CLASSES = ("Functional", "Model")
_IGNORED_OPTIONS = {
    r"(Depthwise|Separable)Conv\dD": "groups kernel_initializer kernel_regularizer kernel_constraint",
    r"Conv\dDTranspose": "groups",
    r"MultiHeadAttention": "query_shape key_shape value_shape",
}


def upgrade_model_file(path: str, output_directory: Path) -> str:
    """Returns `path` if it needs no upgrade, and otherwise the path of an upgraded copy in `output_directory`."""
    import h5py

    if not h5py.is_hdf5(path):
        return path
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise ValueError("the file holds weights, but no model; write it with `model.save`")
        if not re.match(r"(b')?2\.", str(file.attrs.get("keras_version"))):
            return path
    with h5py.File(copy := shutil.copyfile(path, output_directory / "model.h5"), "r+") as file:
        file.attrs["model_config"] = json.dumps(json.loads(file.attrs["model_config"], object_hook=_upgrade_layer))
    return str(copy)


def _upgrade_layer(entry: dict[str, Any]) -> dict[str, Any]:
    kind, options = entry.get("class_name"), entry.get("config")
    if not (isinstance(kind, str) and isinstance(options, dict)):
        return entry
    if kind in _TENSORFLOW_LAYERS:
        raise ValueError("it has TensorFlow's ops among its layers; save it as a SavedModel with Keras 2 (tf_keras)")
    entry.pop("module", None)  # refers to a Keras 2 module
    for wrapped in filter(None, map(options.get, ("layer", "backward_layer", "cell"))):
        wrapped["module"] = "keras.layers"
    dropped = [name for kinds, names in _IGNORED_OPTIONS.items() if re.fullmatch(kinds, kind) for name in names.split()]
    for name in dropped + [name for name, default in _DEFAULTS.items() if options.get(name) == default]:
        options.pop(name, None)
    if kind == "BatchNormalization" and "axis" in options:
        options["axis"] = _unwrap_singleton(options["axis"])
    if kind.startswith("SpatialDropout"):  # equivalent at inference time
        entry["class_name"] = "Dropout"
    if kind in _GRAPH_CLASSES:
        _upgrade_graph(options)
    return entry


def _upgrade_graph(options: dict[str, Any]) -> None:
    """Rebases call indices. Keras 2 indexes a nested model's calls from 1 if it declares inputs. Keras 3 indexes
    from 0, except in `output_layers`, where a functional model's calls start at 1."""
    layers, results = options["layers"], list(_find_references(options["output_layers"]))
    references = [*_find_references([layer["inbound_nodes"] for layer in layers]), *results]
    first_call_indices: dict[str, int] = {}
    for name, call, *_ in references:
        first_call_indices[name] = min(call, first_call_indices.get(name, call))
    for reference in references:
        reference[1] -= first_call_indices[reference[0]]
    graphs = {layer["name"] for layer in layers if layer["class_name"] in _GRAPH_CLASSES}
    for reference in results:
        reference[1] += reference[0] in graphs
    for layer in layers:
        layer["inbound_nodes"] = [_upgrade_call(node, layer["class_name"]) for node in layer["inbound_nodes"]]
    options.update({key: _unwrap_singleton(options[key]) for key in ("input_layers", "output_layers")})


def _find_references(value: Any) -> Iterator[list[Any]]:
    if _is_tensor(value):
        yield value
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _find_references(inner)


def _unwrap_singleton(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _upgrade_call(node: Any, kind: str) -> dict[str, Any]:
    """Converts Keras 2's [layer, call, result, keywords] lists. Keras 3 does not resolve those inside keywords."""
    first_reference, tensors = next(_find_references(node)), _upgrade_tensors(node)
    keywords = _upgrade_tensors(first_reference[3]) if len(first_reference) > 3 else {}
    if re.search(_RECURRENT, kind) and len(tensors) > 1:
        tensors, keywords = tensors[:1], keywords | {"initial_state": tensors[1:]}
    return {"args": [_unwrap_singleton(tensors)], "kwargs": keywords}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, list) and [type(part) for part in value[:3]] == [str, int, int]


def _upgrade_tensors(value: Any) -> Any:
    if _is_tensor(value):  # the shape and dtype come from the referenced result
        return {"class_name": "__keras_tensor__", "config": {"shape": [], "dtype": None, "keras_history": value[:3]}}
    if isinstance(value, dict):
        return {key: _upgrade_tensors(inner) for key, inner in value.items()}
    return list(map(_upgrade_tensors, value)) if isinstance(value, list) else value
