"""Describes a file's tensors, ops and signatures by index, as serializable data that can be cached."""

from typing import Any

from tensorkiln.dialects.tfl import STRING
from tensorkiln.formats.tflite.decoding import Record
from tensorkiln.formats.tflite.options import get_builtin
from tensorkiln.formats.tflite.reader import get_entry_signatures, get_returned_tensors, get_state_name
from tensorkiln.formats.tflite.tensors import File, get_entry
from tensorkiln.ir.types import Scalar, Type


def build_model_metadata(file: File, exposes_all: bool) -> dict[str, Any]:
    """Returns the metadata needed to run the model: each function's tensor indices and input/output details."""
    functions = {}
    for key, signature in get_entry_signatures(file.model).items():
        index = signature["subgraph_index"]
        graph = file.get_subgraph(index)
        outputs = get_returned_tensors(graph, signature)
        indices_by_name = {
            direction: {item["name"]: item["tensor_index"] for item in signature[direction]}
            for direction in ("inputs", "outputs")
        }
        functions[key] = {
            "subgraph": index,
            "signature": indices_by_name if "signature_key" in signature else None,
            "inputs": graph["inputs"],
            "outputs": graph["outputs"],
            "results": outputs + (get_computed_tensors(file) if exposes_all and not index else []),
            "variables": [
                [i, get_state_name(index, i)] for i, tensor in enumerate(graph["tensors"]) if tensor["is_variable"]
            ],
            "tensors": [get_tensor_details(file, index, i) for i in {*graph["inputs"], *outputs}],
        }
    return {"functions": functions, "tensor_counts": [len(graph["tensors"]) for graph in file.model["subgraphs"]]}


def get_computed_tensors(file: File) -> list[int]:
    """Returns the indices of the numeric tensors that the first subgraph's ops write."""
    graph = file.get_subgraph(0)
    written = dict.fromkeys(index for operator in graph["operators"] for index in operator["outputs"])
    return [index for index in written if isinstance(get_entry(graph["tensors"], index, "tensor")["type"], Scalar)]


def _get_dtype_name(element: Type) -> str:
    if not isinstance(element, Scalar):
        return "bytes" if element == STRING else "object"
    if element.is_integer and element.bits < 8:
        return "int8" if element.kind == "i" else "uint8"
    return str(element.dtype.name)


def get_tensor_details(file: File, subgraph: int, index: int) -> dict[str, Any]:
    graph = file.get_subgraph(subgraph)
    tensor = get_entry(graph["tensors"], index, "tensor")
    parameters = tensor["quantization"] or {}
    details = {
        "name": tensor["name"],
        "index": index,
        "shape": tensor["shape"],
        "shape_signature": tensor["shape_signature"],
        "dtype": _get_dtype_name(tensor["type"]),
        "scales": parameters.get("scale", ()),
        "zero_points": parameters.get("zero_point", ()) if parameters.get("scale") else (),
        "quantized_dimension": parameters.get("quantized_dimension", 0) if parameters.get("scale") else 0,
        "block_size": 0,
        "sparsity": _describe_sparsity(tensor["sparsity"]) if tensor["sparsity"] else {},
    }
    if (scheme := parameters.get("details")) and "block_size" in scheme:
        scales = file.get_array(get_entry(graph["tensors"], scheme["scales"], "tensor"))
        details.update(block_size=scheme["block_size"], scales=() if scales is None else scales.ravel().tolist())
    return details


def _describe_sparsity(sparsity: Record) -> dict[str, Any]:
    def describe_level(metadata: Record) -> dict[str, Any]:
        if metadata["format"] == "DENSE":
            return {"format": 0, "dense_size": metadata["dense_size"]}
        return {"format": 1} | {
            key: (metadata[key] or {}).get("values", ()) for key in ("array_segments", "array_indices")
        }

    lists = {key: sparsity[key] for key in ("traversal_order", "block_map")}
    return lists | {"dim_metadata": list(map(describe_level, sparsity["dim_metadata"]))}


def get_operator_details(file: File) -> list[dict[str, Any]]:
    rows = []
    for index, operator in enumerate(file.get_subgraph(0)["operators"]):
        builtin, code = get_builtin(file, operator)
        name = code["custom_code"] or builtin.op.removeprefix("tfl.").replace(".", "_").upper()
        rows.append({"index": index, "op_name": name, "inputs": operator["inputs"], "outputs": operator["outputs"]})
    return rows
