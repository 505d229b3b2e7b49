"""Decodes the types and contents of a .tflite file's tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.tfl import STRING
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.decoding import Record, decode_model, make_corruption_error
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import BOOL, Array, Scalar, Shape, Tensor, Type, make_quantized_type


def get_entry[T](items: Sequence[T], index: int, description: str) -> T:
    if not 0 <= index < len(items):
        raise make_corruption_error(f"there is no {description} {index}")
    return items[index]


class File:
    """A decoded model, with the file content that backs its buffers."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data)
        self.model = decode_model(data)

    def get_subgraph(self, index: int) -> Record:
        subgraph: Record = get_entry(self.model["subgraphs"], index, "subgraph")
        return subgraph

    def resolve_data(self, inline_data: memoryview, offset: int, size: int) -> memoryview:
        """Returns `inline_data`, or the `size` bytes stored after the flatbuffer at `offset` if `offset` > 1."""
        if offset > 1 and offset + size > len(self.data):
            raise make_corruption_error(f"a buffer of {size} bytes at offset {offset} is out of bounds")
        return self.data[offset : offset + size] if offset > 1 else inline_data

    def get_buffer(self, index: int) -> memoryview:
        if not index and not self.model["buffers"]:
            return self.data[:0]
        buffer = get_entry(self.model["buffers"], index, "buffer")
        return self.resolve_data(buffer["data"], buffer["offset"], buffer["size"])

    def get_type(self, tensor: Record, graph: Record) -> Tensor:
        shape, signature = tensor["shape"], tensor["shape_signature"]
        extents = signature if len(signature) == len(shape) else shape
        dimensions = tuple([None if min(pair) < 0 else pair[0] for pair in zip(shape, extents, strict=True)])
        return Tensor(dimensions, self.get_element_type(tensor, graph))

    def get_element_type(self, tensor: Record, graph: Record) -> Type:
        element: Type = tensor["type"]
        parameters, shape = tensor["quantization"], tensor["shape"]
        if parameters is None or not (isinstance(element, Scalar) and element.is_integer):
            return element
        if parameters["details"]:
            return self._get_blockwise_type(tensor, parameters["details"], graph)
        scales, zero_points = parameters["scale"], parameters["zero_point"] or (0,)
        if not scales or (element.bits > 16 and not any(scales)):  # old converters left zeros on indices and shapes
            return element
        if len(zero_points) not in (1, len(scales)) or not all(scale >= 0 for scale in scales):
            raise make_corruption_error(f"the quantization of {tensor['name']!r} is invalid")
        if len(scales) == 1:
            return make_quantized_type(element, scales[0], zero_points[0])
        axis = parameters["quantized_dimension"] if len(shape) > 1 else 0  # old biases have their filter's axis
        if get_entry(shape, axis, "quantized axis") != len(scales):
            raise make_corruption_error(f"{tensor['name']!r} needs one scale per channel")
        return make_quantized_type(element, scales, zero_points, axis=axis)

    def _get_blockwise_type(self, tensor: Record, scheme: Record, graph: Record) -> Type:
        if scheme["table"] != "BlockwiseQuantization":
            raise UnsupportedError(f"{tensor['name']!r} has a {scheme['table']}, which is not supported")
        shape = tensor["shape"]
        sizes = scheme["block_shape"] or (*[1] * (len(shape) - 1), scheme["block_size"])
        if len(sizes) != len(shape) or any(size < 1 or n % size for n, size in zip(shape, sizes, strict=True)):
            raise make_corruption_error(
                f"the block shape {list(sizes)} of {tensor['name']!r} does not divide {list(shape)}"
            )
        counts = tuple(n // size for n, size in zip(shape, sizes, strict=True))

        def read_block_parameters(index: int) -> Array:
            array = self.get_array(get_entry(graph["tensors"], index, "tensor"))
            if array is None or array.size != math.prod(counts) or array.dtype.kind in "cO":
                raise make_corruption_error(f"{tensor['name']!r} needs one scale and zero point per block")
            return array.reshape(counts)

        zero_points = read_block_parameters(scheme["zero_points"]) if scheme["zero_points"] >= 0 else 0
        return make_quantized_type(
            tensor["type"], read_block_parameters(scheme["scales"]), zero_points, blocks=tuple(enumerate(sizes))
        )

    def get_array(self, tensor: Record) -> Array | None:
        """Returns a constant's elements (a view, unless packed or sparse), or None for a non-constant tensor."""
        data, element, shape = self.get_buffer(tensor["buffer"]), tensor["type"], tensor["shape"]
        if tensor["external_buffer"]:
            raise UnsupportedError(f"{tensor['name']!r} is stored in another file, which is not supported")
        if not data:
            return None
        if element != STRING and not isinstance(element, Scalar):
            raise UnsupportedError(f"{tensor['name']!r} is a constant of {element}, which is not supported")
        check_tensor(Tensor(shape, element))
        try:
            if element == STRING:
                return _decode_strings(data).reshape(shape)
            if tensor["sparsity"]:
                return _decode_sparse(data, element, shape, tensor["sparsity"])
            return _decode_elements(data, element, math.prod(shape)).reshape(shape)
        except ValueError, IndexError, TypeError, ZeroDivisionError:
            raise make_corruption_error(
                f"the data of {tensor['name']!r} does not match its shape {list(shape)}"
            ) from None


def _decode_elements(data: memoryview, element: Scalar, count: int) -> Array:
    if count < 0:
        raise ValueError("an extent is negative")
    if element is BOOL:
        return np.frombuffer(data, np.uint8, count).astype(bool)
    if element.bits >= 8:
        return np.frombuffer(data, element.dtype, count)
    packed = np.frombuffer(data, np.uint8, -(-count * element.bits // 8))
    fields = packed[:, None] >> np.arange(0, 8, element.bits, dtype=np.uint8) & (1 << element.bits) - 1
    return fields.reshape(-1)[:count].view(element.dtype)


def _decode_strings(data: memoryview) -> Array:
    count = int(np.frombuffer(data, np.uint32, 1)[0])
    offsets = np.frombuffer(data, np.uint32, count + 1, 4).tolist()
    if offsets != sorted(offsets):
        raise ValueError("the strings overlap")
    return np.array([bytes(data[start:end]) for start, end in itertools.pairwise(offsets)], object)


def _decode_sparse(data: memoryview, element: Scalar, shape: Shape, sparsity: Record) -> Array:
    """Decodes a sparse tensor. Each storage level traverses one axis or block axis, in dense or CSR format."""
    order, blocked, levels = sparsity["traversal_order"], sparsity["block_map"], sparsity["dim_metadata"]
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))):
        raise ValueError("the levels do not cover the axes")
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for position, axis in enumerate(blocked):
        strides.append(strides[axis])
        strides[axis] *= levels[order.index(rank + position)]["dense_size"]

    flat_indices: Any = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == "DENSE":
            if flat_indices.size * level["dense_size"] > math.prod(shape):
                raise ValueError("a level is too large")
            flat_indices = np.add.outer(flat_indices, np.arange(level["dense_size"]) * strides[axis]).ravel()
        else:
            counts, indices = np.diff(level["array_segments"]["values"]), level["array_indices"]["values"]
            if counts.sum() != len(indices):
                raise ValueError("the segments do not cover the indices")
            flat_indices = np.repeat(flat_indices, counts) + np.array(indices, np.int64) * strides[axis]
    dense = np.zeros(math.prod(shape), element.dtype)
    dense[flat_indices] = _decode_elements(data, element, flat_indices.size)
    return dense.reshape(shape)
