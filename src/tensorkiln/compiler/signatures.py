"""A module's inputs and outputs, in the terms of `loader`."""

from collections.abc import Iterable

import numpy as np

from tensorkiln.compiler.lowering import find_value_inputs
from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.compiler.pass_table import build_tf_import_pipeline
from tensorkiln.compiler.sources import get_default_signature, keep_signature
from tensorkiln.dialects import func
from tensorkiln.dialects.func.inlining import drop_unused_functions
from tensorkiln.errors import InputError
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Quantized, Tensor, Type, get_storage_type
from tensorkiln.loader.requests import Description
from tensorkiln.loader.signature import Signature, TensorInfo


def _describe_tensor(name: str, value: Value, element: Type) -> TensorInfo:
    """A non-numeric type, such as a string, gets the object dtype; lowering rejects it."""
    stored = get_storage_type(value.element)
    info = TensorInfo(name, stored.dtype if stored else np.dtype(object), value.partial_shape)
    if not isinstance(element, Quantized):
        return info
    scales, zero_points = (tuple(array.ravel().tolist()) for array in (element.scales, element.zero_points))
    return info._replace(scales=scales, zero_points=zero_points, axis=element.axis)


def _describe_tensors(
    names: Iterable[str], values: Iterable[Value], elements: Iterable[Type]
) -> tuple[TensorInfo, ...]:
    """Results that only hold another result's extent have no name and no recorded element type."""
    name_iterator, element_iterator = iter(names), iter(elements)
    return tuple(
        _describe_tensor(next(name_iterator, f"extent_{n}"), value, next(element_iterator, value.element))
        for n, value in enumerate(values)
    )


def get_signature(function: Operation) -> Signature:
    body, attributes = function.body, function.attributes
    inputs = _describe_tensors(func.get_input_names(function), body.arguments, attributes.get("tk.input_elements", ()))
    outputs = _describe_tensors(
        func.get_output_names(function), body.terminator.operands, attributes.get("tk.output_elements", ())
    )
    declared_types = dict(zip(func.get_output_names(function), attributes.get("tk.output_types", ()), strict=False))
    return Signature(inputs, tuple(_complete_shape(info, declared_types.get(info.name)) for info in outputs))


def _complete_shape(info: TensorInfo, declared_type: Type | None) -> TensorInfo:
    """A graph's shapes are inferred only once its inputs are static. Until then, `declared_type`'s is used."""
    return (
        info._replace(shape=declared_type.shape) if info.shape is None and isinstance(declared_type, Tensor) else info
    )


def _check_non_numeric_inputs(module: Operation, key: str) -> None:
    """A graph with string inputs never reaches lowering, so its unsupported ops are reported here."""
    if not all(get_storage_type(argument.element) for argument in func.get_entry_points(module)[key].body.arguments):
        keep_signature(copy := module.clone({}), key)
        drop_unused_functions(copy)
        run_pipeline(copy, build_tf_import_pipeline())


def describe_model(module: Operation, keys: list[str], key: str | None) -> Description:
    """Describes the signature `key`, or else the default one."""
    if key is None:
        try:
            key = get_default_signature(module)
        except InputError:  # the user must choose one
            return {"keys": keys, "key": None, "signature": (), "default_shapes": None, "value_inputs": []}
    _check_non_numeric_inputs(module, key)
    function, names = func.get_entry_points(module)[key], find_value_inputs(module, key)
    return {
        "keys": keys,
        "key": key,
        "signature": get_signature(function).to_metadata(),
        "default_shapes": function.attributes.get("tk.default_shapes"),
        "value_inputs": [index for index, name in enumerate(func.get_input_names(function)) if name in names],
    }
