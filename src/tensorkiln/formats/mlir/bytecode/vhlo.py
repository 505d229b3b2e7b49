"""Converts VHLO ops to StableHLO. A VHLO op has a version suffix and stores every attribute, including defaults."""

from typing import Any

from tensorkiln.formats.mlir import hlo_attributes
from tensorkiln.formats.mlir.attributes import Fields
from tensorkiln.ir import Symbol
from tensorkiln.ir.types import NONE

_CONVOLUTION_DIMENSIONS = """input_batch_dimension input_feature_dimension input_spatial_dimensions
    kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions
    output_batch_dimension output_feature_dimension output_spatial_dimensions"""
_CONVOLUTION = f"""{_CONVOLUTION_DIMENSIONS} batch_group_count feature_group_count lhs_dilation rhs_dilation
    window_reversal window_strides precision_config"""
_CUSTOM_CALL = """api_version backend_config call_target_name called_computations has_side_effect operand_layouts
    output_operand_aliases result_layouts"""
_DOT = """lhs_batching_dimensions lhs_contracting_dimensions rhs_batching_dimensions rhs_contracting_dimensions
    precision_config"""
_DOT_ALGORITHM = """accumulation_type allow_imprecise_accumulation lhs_component_count lhs_precision_type
    num_primitive_operations rhs_component_count rhs_precision_type"""
_GATHER = "collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims start_index_map"
_GATHER_BATCHING = "operand_batching_dims start_indices_batching_dims"
_SCATTER = """index_vector_dim indices_are_sorted inserted_window_dims scatter_dims_to_operand_dims unique_indices
    update_window_dims"""

# The attributes of each op that has any. Its properties store them in alphabetical order, without their names.
_ATTRIBUTES = {
    "batch_norm_grad_v1 batch_norm_inference_v1 batch_norm_training_v1": "epsilon feature_index",
    "broadcast_v1": "broadcast_sizes",
    "broadcast_in_dim_v1": "broadcast_dimensions",
    "call_v1": "callee",
    """cbrt_v2 cosine_v2 exp2_v1 exponential_v2 exponential_minus_one_v2 log_v2 log2_v1 log_plus_one_v2 logistic_v2
    rsqrt_v2 sine_v2 sqrt_v2 tan_v2 tanh_v2""": "result_accuracy",
    "cholesky_v1": "lower",
    "compare_v1": "compare_type comparison_direction",
    "composite_v1 composite_v2": "composite_attributes decomposition name version",
    "concatenate_v1 get_dimension_size_v1 set_dimension_size_v1": "dimension",
    "constant_v1": "value",
    "convolution_v1 dynamic_conv_v1": f"{_CONVOLUTION} padding",
    "custom_call_v1": _CUSTOM_CALL,
    "custom_call_v2": f"{_CUSTOM_CALL} result_tilings",
    "dot_v1": "precision_config",
    "dot_general_v1": _DOT,
    "dot_general_v2": f"{_DOT} {_DOT_ALGORITHM}",
    "dot_general_v3": f"{_DOT} {_DOT_ALGORITHM} block_scaling_config sparsity_config",
    "dynamic_broadcast_in_dim_v1": "broadcast_dimensions known_expanding_dimensions known_nonexpanding_dimensions",
    "dynamic_conv_v2": _CONVOLUTION,
    "dynamic_gather_v1": _GATHER,
    "dynamic_gather_v2": f"{_GATHER} {_GATHER_BATCHING}",
    "dynamic_iota_v1 iota_v1": "iota_dimension",
    "dynamic_slice_v1": "slice_sizes",
    "fft_v1": "fft_length fft_type",
    "func_v1": "arg_attrs function_type res_attrs sym_name sym_visibility",
    "gather_v1": f"{_GATHER} slice_sizes",
    "gather_v2": f"{_GATHER} {_GATHER_BATCHING} slice_sizes",
    "get_tuple_element_v1": "index",
    "map_v1 reduce_v1 reverse_v1": "dimensions",
    "pad_v1": "edge_padding_high edge_padding_low interior_padding",
    "reduce_precision_v1": "exponent_bits mantissa_bits",
    "reduce_window_v1": "base_dilations padding window_dilations window_dimensions window_strides",
    "rng_v1": "rng_distribution",
    "rng_bit_generator_v1": "rng_algorithm",
    "scatter_v1": _SCATTER,
    "scatter_v2": f"{_SCATTER} input_batching_dims scatter_indices_batching_dims",
    "select_and_scatter_v1": "padding window_dimensions window_strides",
    "slice_v1": "limit_indices start_indices strides",
    "sort_v1": "dimension is_stable",
    "torch_index_select_v1": "batch_dims dim",
    "transpose_v1": "permutation",
    "triangular_solve_v1": "left_side lower transpose_a unit_diagonal",
}
PROPERTIES = {op: sorted(names.split()) for ops, names in _ATTRIBUTES.items() for op in ops.split()}

_RENAMED = {"func": "func.func", "call": "func.call"}
# Hints that do not affect the computed result; they are dropped.
_HINTS = f"""{_DOT_ALGORITHM} result_accuracy api_version operand_layouts result_layouts result_tilings
    output_operand_aliases known_expanding_dimensions known_nonexpanding_dimensions""".split()
# Sentinel values that encode an absent attribute.
_ABSENT = {
    **dict.fromkeys(("arg_attrs", "res_attrs", "called_computations", "precision_config"), ()),
    **dict.fromkeys(("sym_visibility", "backend_config"), ""),
    "compare_type": "NOTYPE",
}


def convert_op(versioned_name: str, attributes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the op's in-memory name and attributes. Raises ValueError for an attribute of the wrong kind."""
    base_name = versioned_name.rpartition("_v")[0]
    name = _RENAMED.get(base_name, f"stablehlo.{base_name}")
    converted = {key: value for key, value in attributes.items() if key not in _HINTS and not _is_absent(key, value)}
    for key in converted.keys() & {"callee", "decomposition", "called_computations"}:
        converted[key] = _convert_symbols(converted[key])
    if dimensions := {key: converted.pop(key) for key in _CONVOLUTION_DIMENSIONS.split() if key in converted}:
        converted["dimension_numbers"] = Fields(dimensions)
    return name, hlo_attributes.flatten_attributes(name, converted)


def _is_absent(key: str, value: Any) -> bool:
    return value is NONE or (isinstance(value, str | tuple) and key in _ABSENT and value == _ABSENT[key])


def _convert_symbols(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_convert_symbols, value))
    return Symbol(value) if isinstance(value, str) else value
