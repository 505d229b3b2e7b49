"""Converts StableHLO attributes between flat Python values and MLIR's typed arrays, enumerations and structures."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.formats.mlir.attribute_parser import LAYOUT_LETTERS
from tensorkiln.formats.mlir.attributes import Fields, Float, Integer, Keyword, Numbers, Verbatim
from tensorkiln.ir import OPS, Operation, Symbol

MAX_LIST_LENGTH = 64  # in a list of axes or extents


class Kind(NamedTuple):
    description: str
    read: Callable[[Any], Any]  # raises TypeError or ValueError for a value of another kind
    to_mlir: Callable[[Any], Any] = lambda value: value


class Structure(NamedTuple):
    attribute: str
    name: str
    fields: tuple[str, ...]


def _read_integer(value: Any) -> int:
    if not isinstance(value, int | np.integer | np.bool_) or abs(int(value)) >> 63:
        raise TypeError
    return int(value)


def _make_list_reader(item: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def read_list(values: Any) -> tuple[Any, ...]:
        values = np.atleast_1d(values) if isinstance(values, np.ndarray) else values
        if not isinstance(values, tuple | list | np.ndarray) or len(values) > MAX_LIST_LENGTH:
            raise TypeError
        return tuple(map(item, values))

    return read_list


def _read_pair(value: Any) -> tuple[int, int]:
    low, high = _make_list_reader(_read_integer)(value)
    return low, high


def _make_instance_reader(kind: type) -> Callable[[Any], Any]:
    def read_instance(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return value

    return read_instance


def _make_enum_kind(name: str, cases: str) -> Kind:
    options = cases.split()
    return Kind(
        f"one of {', '.join(options)}",
        lambda case: options[options.index(_make_instance_reader(str)(case))],
        lambda case: Keyword(case).with_format(f"#stablehlo<{name} {{}}>"),
    )


def _make_array_converter(element: str, item: Callable[[Any], Any]) -> Callable[[Any], Numbers]:
    return lambda values: Numbers(map(item, values)).with_format(f"array<{element}: {{}}>")


_PRECISION = _make_enum_kind("precision", "DEFAULT HIGH HIGHEST")
_KINDS = {
    """broadcast_dimensions broadcast_sizes permutation dimensions start_indices limit_indices strides slice_sizes
    edge_padding_low edge_padding_high interior_padding fft_length window_dimensions window_strides base_dilations
    window_dilations lhs_dilation rhs_dilation known_expanding_dimensions known_nonexpanding_dimensions
    offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims start_index_map
    update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims
    scatter_dims_to_operand_dims lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions
    rhs_contracting_dimensions input_layout kernel_layout output_layout""":
        Kind("a list of integers", _make_list_reader(_read_integer), _make_array_converter("i64", int)),
    "dimension iota_dimension index_vector_dim feature_group_count batch_group_count feature_index k dim batch_dims":
        Kind("an integer", _read_integer, int),
    "exponent_bits mantissa_bits index version":
        Kind("an integer", _read_integer, lambda number: Integer(number).with_format("{} : i32")),
    "is_stable lower left_side unit_diagonal": Kind("true or false", _make_instance_reader(bool), bool),
    "window_reversal": Kind(
        "a list of flags", _make_list_reader(lambda flag: bool(_read_integer(flag))), _make_array_converter("i1", bool)
    ),
    "padding":
        Kind("a list of pairs", _make_list_reader(_read_pair), lambda pairs: np.array(pairs, np.int64).reshape(-1, 2)),
    "decomposition": Kind("a function", _make_instance_reader(Symbol)),
    "composite_attributes": Kind("a dictionary", _make_instance_reader(dict)),
    "comparison_direction": _make_enum_kind("comparison_direction", "EQ NE GE GT LE LT"),
    "compare_type": _make_enum_kind("comparison_type", "NOTYPE FLOAT TOTALORDER SIGNED UNSIGNED"),
    "transpose_a": _make_enum_kind("transpose", "NO_TRANSPOSE TRANSPOSE ADJOINT"),
    "rng_algorithm": _make_enum_kind("rng_algorithm", "DEFAULT THREE_FRY PHILOX"),
    "rng_distribution": _make_enum_kind("rng_distribution", "UNIFORM NORMAL"),
    "epsilon":
        Kind("a float", lambda x: float(_make_instance_reader(float)(x)), lambda x: Float(x).with_format("{} : f32")),
    "call_target_name": Kind("a string", _make_instance_reader(str)),
    "fft_type": _make_enum_kind("fft_type", "FFT IFFT RFFT IRFFT"),
    "precision_config": Kind(
        "a list of precisions", _make_list_reader(_PRECISION.read), lambda cases: tuple(map(_PRECISION.to_mlir, cases))
    ),
}  # fmt: skip
KINDS = {name: kind for names, kind in _KINDS.items() for name in names.split()}

_GATHER = Structure("dimension_numbers", "gather", (
    "offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims", "start_index_map",
    "index_vector_dim"))  # fmt: skip
_CONVOLUTION = Structure("dimension_numbers", "conv", tuple(LAYOUT_LETTERS))
STRUCTURES = {
    "stablehlo.gather": _GATHER,
    "stablehlo.dynamic_gather": _GATHER,
    "stablehlo.convolution": _CONVOLUTION,
    "stablehlo.dynamic_conv": _CONVOLUTION,
    "stablehlo.scatter": Structure("scatter_dimension_numbers", "scatter", (
        "update_window_dims", "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims", "index_vector_dim")),
    "stablehlo.dot_general": Structure("dot_dimension_numbers", "dot", (
        "lhs_batching_dimensions", "rhs_batching_dimensions", "lhs_contracting_dimensions",
        "rhs_contracting_dimensions")),
}  # fmt: skip
_EXPLICIT_DEFAULTS = ("feature_group_count", "batch_group_count")  # MLIR has no default for these


def flatten_attributes(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns `attributes` as the flat values that passes use. Raises ValueError for one of the wrong kind."""
    flat = dict(attributes)
    if (structure := STRUCTURES.get(name)) and structure.attribute in flat:
        fields = flat.pop(structure.attribute)
        if isinstance(fields, Fields) and "input_batch_dimension" in fields:
            fields = _convert_raw_layouts(fields)
        if not isinstance(fields, dict) or fields.keys() - structure.fields:
            raise ValueError(f"{structure.attribute} must be a #stablehlo.{structure.name}")
        flat.update(fields)
    for key in flat.keys() & KINDS.keys():
        try:
            flat[key] = KINDS[key].read(flat[key])
        except TypeError, ValueError:
            raise ValueError(f"{key} must be {KINDS[key].description}") from None
    return flat


def _convert_raw_layouts(fields: Fields) -> dict[str, Any] | None:
    roles = {
        "input": ("batch", "feature"),
        "kernel": ("output_feature", "input_feature"),
        "output": ("batch", "feature"),
    }
    try:
        return {
            f"{tensor_name}_layout": (
                *(fields[f"{tensor_name}_{role}_dimension"] for role in pair),
                *fields[f"{tensor_name}_spatial_dimensions"],
            )
            for tensor_name, pair in roles.items()
        }
    except KeyError, TypeError:
        return None


def to_mlir_attributes(op: Operation) -> dict[str, Any]:
    """Returns the attributes of `op` in MLIR's typed representation; the inverse of `flatten_attributes`."""
    flat = {key: value for key, value in op.attributes.items() if value is not None}
    if op.name == "stablehlo.convolution":
        flat = {key: OPS[op.name].attributes[key] for key in _EXPLICIT_DEFAULTS} | flat
    if structure := STRUCTURES.get(op.name):
        fields = {key: value for key in structure.fields if (value := flat.pop(key, ())) != ()}
        flat[structure.attribute] = (
            Verbatim(f"#stablehlo.conv<{format_layouts(fields)}>")
            if structure is _CONVOLUTION and len(fields) == len(LAYOUT_LETTERS)
            else Fields(_normalize_fields(fields)).with_format(f"#stablehlo.{structure.name}<{{}}>")
        )
    return {key: KINDS[key].to_mlir(value) if key in KINDS else value for key, value in flat.items()}


def _normalize_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: KINDS[key].read(value) for key, value in fields.items()}


def format_layouts(layouts: dict[str, Any]) -> str:
    def format_labels(name: str) -> str:
        ordered = [*LAYOUT_LETTERS[name], *map(str, range(len(layouts[name]) - 2))]
        return ", ".join(label for _, label in sorted(zip(layouts[name], ordered, strict=False)))

    return "[{}]x[{}]->[{}]".format(*map(format_labels, LAYOUT_LETTERS))
