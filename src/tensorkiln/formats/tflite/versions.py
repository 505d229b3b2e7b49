"""Computes the minimum version of a builtin op that supports the features of a given use.

An op's row lists its versions above 1 with the features that each introduced, as `version:feature`. A feature is the
data operand's element type, another operand's (`filter=i8`), a non-default attribute, a rank to exceed (`rank>4`) or a
key of `_FEATURES`; `+` is a conjunction of features.
"""

from collections.abc import Callable

from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import F32, I8, NONE, Quantized, get_storage_type

# fmt: off
_ROWS = {
    "abs": "2:i8 2:ui8 3:i16 4:i16+unquantized 5:i32",
    "add": "2:i8 3:i16+any_scale 4:i64 5:i16+unquantized 6:f16",
    "arg_max arg_min": "2:i8 3:i1",
    "average_pool_2d max_pool_2d less greater_equal logistic tanh": "2:i8 3:i16",
    "batch_matmul": "2:i8 3:i16 4:hybrid+asymmetric_quantize_inputs",
    "batch_to_space_nd space_to_batch_nd": "2:i8 3:not_4d 4:i16",
    "bidirectional_sequence_lstm bidirectional_sequence_rnn rnn unidirectional_sequence_rnn":
        "2:hybrid 3:hybrid+asymmetric_quantize_inputs",
    "broadcast_to": "2:always 3:i8 3:i16",
    "cast": """2:ui32 2:result=ui32 3:i8 3:result=i8 4:ui16 4:result=ui16 5:f16 5:result=f16 5:f64 5:result=f64 6:i4
        7:bf16 7:result=bf16 8:i2 8:result=i2 8:ui4 8:result=ui4""",
    "concatenation": "2:i8 3:i16 4:ui32 5:i4",
    "conv_2d": "2:hybrid 3:i8 4:i16 5:hybrid+per_channel 6:grouped 7:filter=i4 8:i16+quantized_bias_type",
    "depth_to_space space_to_depth greater less_equal l2_normalization log_softmax split_v squared_difference sum":
        "2:i8",
    "depthwise_conv_2d": "2:dilated 3:i8 4:hybrid 5:i16 6:hybrid+per_channel 7:filter=i4",
    "dequantize": "2:i8 3:i16 3:f16 5:per_channel 6:i4 7:i2 8:ui4",
    "div": "2:broadcast+rank>4",
    "dynamic_update_slice": "2:starts=i64 3:f16 4:i16 5:i4 6:bf16",
    "embedding_lookup": "4:table=i4 4:per_channel 5:table=i2",
    "equal": "2:i8 3:string 5:i16",
    "exp log reduce_prod sqrt": "2:i8 2:i16",
    "fake_quant": "2:narrow_range",
    "fill": "2:value=i1 2:value=string 3:value=i8 3:value=i16 4:value=f16",
    "floor_div": "2:f32 3:i8 3:i16",
    "floor_mod": "2:i8 2:i16",
    "fully_connected": """2:weights_format 3:hybrid 4:i8 5:keep_num_dims 7:i16 9:hybrid+asymmetric_quantize_inputs
        10:filter=i4 11:i16+quantized_bias_type 12:hybrid+per_channel 13:i16+filter=i4 14:filter=i2""",
    "gather": "2:i8 3:i1 4:i16 5:batch_dims 6:indices=i16 7:i4",
    "gather_nd": "2:string 3:i16 4:indices=i16 5:i1",
    "gelu": "2:i8 2:ui8",
    "leaky_relu": "2:i16",
    "basic_lstm": "2:always",
    "lstm": "3:hybrid 4:hybrid+asymmetric_quantize_inputs 5:i16",
    "maximum minimum": "2:i8 3:broadcast+rank>4 4:i16",
    "mean mirror_pad reduce_max reduce_min relu6 rsqrt softmax": "2:i8 3:i16",
    "mul": "2:i8 3:multiplier_at_least_one 4:i16 5:i64 6:complex<f32> 7:i16+unquantized 7:ui32 8:f16",
    "not_equal": "2:i8 3:string 4:i16",
    "pack": "2:i8 3:i16 4:ui32",
    "pad padv2": "2:i8 3:i16 4:rank>4 5:i1",
    "quantize": "2:result=i16 3:per_channel 4:i4 4:result=i4 5:ui4 5:result=ui4",
    "range": "2:i64",
    "relu": "2:i8 2:ui8 3:i16",
    "resize_bilinear": "2:i8 3:half_pixel_centers 4:i16",
    "resize_nearest_neighbor": "2:i8 3:half_pixel_centers 3:align_corners 4:i16",
    "reverse_v2": "2:i1 3:i8",
    "select": "2:on_true=i8 3:rank>4 4:on_true=ui32",
    "select_v2": "2:on_true=ui32",
    "sign": "2:i32",
    "slice": "2:i8 3:string 4:i16 5:rank>4 6:ui32 7:i4",
    "sparse_to_dense": "2:values=i64 3:values=i8 3:values=ui8",
    "split": "2:i8 3:i32 4:i16",
    "squeeze": "2:string",
    "strided_slice": "2:i8 3:i1 4:rank>4 5:string 6:ellipsis_mask 6:new_axis_mask 7:ui32 8:offset",
    "sub": "2:i8 3:broadcast+rank>4 4:i64 5:i16+any_scale",
    "svdf": "2:hybrid 3:i8 4:hybrid+asymmetric_quantize_inputs",
    "tile": "2:string 3:i8",
    "topk_v2": "2:i8 3:i16 3:k=i16",
    "transpose": "2:i8 3:i1 4:rank>4 5:i16 6:rank>5 7:i4 8:rank>6 8:bf16",
    "transpose_conv": "2:filter=i8 3:biased 4:fused_activation_function 5:i16+quantized_bias_type",
    "unidirectional_sequence_lstm": "2:hybrid 3:hybrid+asymmetric_quantize_inputs 4:diagonal_recurrent_tensors 5:i16",
    "unpack": "2:i8 2:ui8 3:i1 4:i16 5:f16 5:bf16",
    "where": "2:numeric",
}
# fmt: on
_VERSIONS = {f"tfl.{name}": row.split() for names, row in _ROWS.items() for name in names.split()}


def get_data_operand(op: Operation) -> Value:
    """Returns the operand whose type selects the kernel."""
    names = op.definition.operands
    return op.operands[names.index("x") if "x" in names else 0]


def _has_multiplier_at_least_one(op: Operation) -> bool:
    scales = [value.element.scale for value in (*op.operands, op.result) if isinstance(value.element, Quantized)]
    return len(scales) == 3 and scales[0] * scales[1] >= scales[2]


_FEATURES: dict[str, Callable[[Operation], bool]] = {
    "always": lambda op: True,
    "any_scale": lambda op: not op["pot_scale_int16"],
    "biased": lambda op: op.operands[-1].type != NONE,
    "broadcast": lambda op: op.operands[0].partial_shape != op.operands[1].partial_shape,
    "dilated": lambda op: (op["dilation_h_factor"], op["dilation_w_factor"]) != (1, 1),
    "multiplier_at_least_one": _has_multiplier_at_least_one,
    "grouped": lambda op: (
        (op.operands[0].partial_shape or (None,))[-1] not in (None, *(op.operands[1].partial_shape or ())[-1:])
    ),
    "hybrid": lambda op: (
        get_data_operand(op).element is F32 and any(get_storage_type(x.element) is I8 for x in op.operands)
    ),
    "not_4d": lambda op: len(get_data_operand(op).partial_shape or ()) != 4,
    "numeric": lambda op: _get_element_name(get_data_operand(op)) != "i1",
    "per_channel": lambda op: any(
        isinstance(value.element, Quantized) and value.element.scales.size > 1 for value in op.operands + op.results
    ),
    "unquantized": lambda op: not isinstance(get_data_operand(op).element, Quantized),
}


def get_min_version(op: Operation) -> int:
    entries = (entry.split(":") for entry in _VERSIONS.get(op.name, ()))
    required_versions = [
        int(version) for version, features in entries if all(_has_feature(op, part) for part in features.split("+"))
    ]
    return max(required_versions, default=1)


def _has_feature(op: Operation, feature: str) -> bool:
    if feature in _FEATURES:
        return _FEATURES[feature](op)
    if feature in op.definition.attributes:
        return bool(op[feature] != op.definition.attributes[feature])
    if feature.startswith("rank>"):
        return any(len(operand.partial_shape or ()) > int(feature[5:]) for operand in op.operands)
    role, _, element = feature.rpartition("=")
    if role == "result":
        return _get_element_name(op.results[0]) == element
    return (
        _get_element_name(op.operands[op.definition.operands.index(role)] if role else get_data_operand(op)) == element
    )


def _get_element_name(value: Value) -> str:
    return str(get_storage_type(value.element) or value.element).removeprefix("!tf_type.")
