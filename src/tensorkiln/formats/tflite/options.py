"""Converts an operator's code and options to an op name and attributes."""

from typing import Any, NamedTuple

from tensorkiln.formats.tflite.decoding import Record, get_table_defaults
from tensorkiln.formats.tflite.schema import BUILTINS, Builtin
from tensorkiln.formats.tflite.tensors import File, get_entry
from tensorkiln.ir import OPS
from tensorkiln.ir.types import F32

_LAYOUTS = {
    "input": ("batch", "feature"),
    "kernel": ("output_feature", "input_feature"),
    "output": ("batch", "feature"),
}


class Description(NamedTuple):
    name: str
    attributes: dict[str, Any]
    subgraphs: list[int]


def get_builtin(file: File, operator: Record) -> tuple[Builtin, Record]:
    code = get_entry(file.model["operator_codes"], operator["opcode_index"], "operator code")
    number = max(code["builtin_code"], code["deprecated_builtin_code"])
    return BUILTINS.get(number) or Builtin(number, f"tfl.builtin_{number}", None), code


def describe_operator(file: File, operator: Record) -> Description:
    builtin, code = get_builtin(file, operator)
    if builtin.op == "tfl.custom":
        byte_range = operator["large_custom_options_offset"], operator["large_custom_options_size"]
        option = bytes(file.resolve_data(operator["custom_options"], *byte_range))
        return Description(builtin.op, {"custom_code": code["custom_code"], "custom_option": option}, [])

    stored = operator["builtin_options"] or operator["builtin_options_2"]
    fields = stored if stored and stored["table"] == builtin.options else get_table_defaults(builtin.options or "")
    name = "tfl.basic_lstm" if fields.get("kernel_type") == "BASIC" else builtin.op
    subgraphs = [index for key, index in fields.items() if key.endswith("_subgraph_index")]
    subgraphs += fields.get("branch_subgraph_indices", ())
    if name.startswith("stablehlo."):
        return Description(name, _get_stablehlo_attributes(name, fields), subgraphs)
    retained = ("new_shape", *OPS[name].attributes) if name in OPS else ()
    attributes = {key: fields[key] for key in retained if key in fields}
    if attributes.get("quantized_bias_type") is F32:  # FLOAT32 is the schema's default and means unset
        del attributes["quantized_bias_type"]
    if spec := bytes(attributes.pop("quant_spec", b"")):
        attributes["quant_spec"] = spec
    return Description(name, attributes, subgraphs)


def _get_stablehlo_attributes(name: str, fields: Record) -> dict[str, Any]:
    declared = OPS[name].attributes if name in OPS else {}
    attributes = {key: fields[key] for key in declared if key in fields}
    if name == "stablehlo.composite":
        attributes["version"] = fields["version"]
        attributes["tfl.composite_attributes"] = bytes(attributes.pop("composite_attributes"))  # a flexbuffer
    if name == "stablehlo.convolution":
        for tensor_name, roles in _LAYOUTS.items():
            role_axes = [fields[f"{tensor_name}_{role}_dimension"] for role in roles]
            attributes[f"{tensor_name}_layout"] = (*role_axes, *fields[f"{tensor_name}_spatial_dimensions"])
    if "padding" in attributes:
        attributes["padding"] = tuple(zip(fields["padding"][::2], fields["padding"][1::2], strict=False))
    return {key: value for key, value in attributes.items() if value not in ((), None) or declared.get(key) is not None}
