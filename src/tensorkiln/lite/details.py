"""The dictionaries in which LiteRT describes a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import get_dtype


def describe_tensor(tensor: dict[str, Any], shape: Sequence[int] | None = None) -> dict[str, Any]:
    """`tensor` is the catalog's entry for the tensor, and `shape` is its current shape, if known."""
    extents = tensor["shape"] if shape is None else shape
    scales, zero_points = tensor["scales"], tensor["zero_points"]
    return {
        "name": tensor["name"],
        "index": tensor["index"],
        "shape": np.array(extents, np.int32),
        "shape_signature": np.array(tensor["shape_signature"] or extents, np.int32),
        "dtype": get_dtype(tensor["dtype"]).type,
        "quantization": (scales[0], zero_points[0]) if len(scales) == len(zero_points) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(scales, np.float16 if tensor["block_size"] else np.float32),
            "zero_points": np.array(zero_points, np.int64).astype(np.int32),
            "quantized_dimension": tensor["quantized_dimension"],
            "block_size": tensor["block_size"],
        },
        "sparsity_parameters": convert_lists_to_arrays(tensor["sparsity"]),
    }


def convert_lists_to_arrays(value: Any) -> Any:
    """Converts each list of integers in nested dictionaries and lists into an array."""
    if isinstance(value, dict):
        return {key: convert_lists_to_arrays(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (
            list(map(convert_lists_to_arrays, value))
            if value and isinstance(value[0], dict)
            else np.array(value, np.int32)
        )
    return value
