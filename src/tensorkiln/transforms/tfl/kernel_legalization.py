"""Legalizes `tfl` ops for the types and ranks that LiteRT's kernels support. The IR allows any type and rank."""

from collections.abc import Sequence
from pathlib import Path

from tensorkiln.dialects import tfl
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.versions import get_data_operand
from tensorkiln.ir import Operation, Value, build_value, create_op
from tensorkiln.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    SCALARS,
    U8,
    U16,
    U32,
    Scalar,
    Tensor,
    Type,
)
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.tfl import constants
from tensorkiln.transforms.tfl.conditions import compute_quantization_grid, is_float
from tensorkiln.transforms.tfl.layers import OUTPUT_AXIS
from tensorkiln.transforms.tfl.movement import build_shape

# The supported non-quantized data types of each op. An op that is not listed supports all types.
# fmt: off
_TYPES = {
    """square sqrt rsqrt exp log ceil elu hard_swish relu relu6 relu_0_to_1 relu_n1_to_1 prelu leaky_relu log_softmax
    l2_normalization local_response_normalization fake_quant resize_bilinear average_pool_2d max_pool_2d l2_pool_2d
    conv_2d depthwise_conv_2d transpose_conv conv_3d conv_3d_transpose fully_connected batch_matmul rfft2d
    non_max_suppression_v4 non_max_suppression_v5 multinomial""": "f32",
    "sin cos floor round logistic tanh gelu softmax": "f16 f32",
    "atan2": "f32 f64",
    """div squared_difference pow add_n segment_sum unsorted_segment_sum unsorted_segment_prod unsorted_segment_max
    unsorted_segment_min""": "i32 f32",
    "sign": "i32 f32 f64",
    "abs": "i16 i32 f32",
    "sub zeros_like cumsum range sum mean reduce_prod": "i32 i64 f32",
    "neg": "i32 i64 f16 f32",
    "add less less_equal greater greater_equal": "i16 i32 i64 f16 f32",
    "equal not_equal": "i1 i16 i32 i64 f16 f32",
    "mul": "i16 i32 ui32 i64 f16 f32 complex<f32>",
    "floor_div": "i8 i16 i32 f32",
    "floor_mod": "i8 i16 i32 i64 f32",
    "bitwise_xor right_shift": "i8 ui8 i16 ui16 i32 ui32",
    "maximum minimum": "i8 ui8 i16 i32 i64 f16 f32",
    "reduce_max reduce_min split split_v topk_v2 unique": "i8 ui8 i16 i32 i64 f32",
    "arg_max arg_min": "i1 i8 ui8 i32 f32",
    "one_hot scatter_nd": "i1 i8 ui8 i32 i64 f32",
    "reverse_v2 pad padv2 gather gather_nd": "i1 i8 ui8 i16 i32 i64 f16 f32",
    "reverse_sequence": "ui8 i16 i32 i64 f32",
    "concatenation": "i1 i8 ui8 i16 i32 ui32 i64 f16 f32",
    "pack": "i8 ui8 i16 i32 ui32 i64 f32",
    "unpack": "i1 i8 ui8 i16 i32 f16 f32",
    "space_to_depth depth_to_space sparse_to_dense": "i8 ui8 i32 i64 f32",
    "where": "i1 i8 ui8 i32 ui32 i64 f32",
}
# fmt: on
TYPES = {f"tfl.{op}": {SCALARS[name] for name in row.split()} for ops, row in _TYPES.items() for op in ops.split()}
DEFAULT_MAX_RANK = 8
MAX_RANKS = {
    "tfl.pad": 5,
    "tfl.padv2": 5,
    "tfl.batch_matmul": 5,
    "tfl.space_to_batch_nd": 4,
    "tfl.batch_to_space_nd": 4,
}

# Computing in the wider type and casting back gives the same results.
PROMOTED_TYPES: dict[Type, Scalar] = {BOOL: I32, I8: I32, U8: I32, I16: I32, U16: I32, U32: I64, F16: F32, BF16: F32}
COMPARISONS = ("tfl.less", "tfl.less_equal", "tfl.greater", "tfl.greater_equal")
RANGE_PRESERVING_OPS = (
    "tfl.reshape",
    "tfl.squeeze",
    "tfl.expand_dims",
    "tfl.strided_slice",
    "tfl.gather",
    "tfl.floor_div",
)
TYPED_BY_RESULT = ("tfl.one_hot", "tfl.scatter_nd", "tfl.sparse_to_dense")


def _get_data_type(op: Operation) -> Type:
    return op.result.element if op.name in TYPED_BY_RESULT else get_data_operand(op).element


def has_no_kernel(op: Operation) -> bool:
    return op.name in TYPES and isinstance(_get_data_type(op), Scalar) and _get_data_type(op) not in TYPES[op.name]


def build_gathers(op: Operation, x: Value) -> Sequence[Value]:
    parts = enumerate(op.results)
    return [build_value("tfl.gather", x, tfl.constant(i, I32), type=part.type, axis=op["axis"]) for i, part in parts]


def _cast_element_type(value: Value, old: Type, new: Type) -> Value:
    return build_value("tfl.cast", value, type=Tensor(value.partial_shape, new)) if value.element == old else value


def _promote_type(op: Operation) -> Sequence[Value] | None:
    wide = PROMOTED_TYPES.get(_get_data_type(op))
    return compute_in_type(op, wide) if has_no_kernel(op) and wide and wide in TYPES[op.name] else None


def compute_in_type(op: Operation, new: Scalar) -> Sequence[Value]:
    old = _get_data_type(op)
    is_data = [result.element == old and op.name not in COMPARISONS for result in op.results]
    types = [
        Tensor(r.partial_shape, new) if is_converted else r.type
        for r, is_converted in zip(op.results, is_data, strict=True)
    ]
    converted_op = create_op(
        op.name, [_cast_element_type(operand, old, new) for operand in op.operands], types, dict(op.attributes)
    )
    return [
        _cast_element_type(result, new, old) if is_converted else result
        for result, is_converted in zip(converted_op.results, is_data, strict=True)
    ]


def fits_i32(x: Value) -> bool:
    """Whether `x` provably fits in i32. Indices and extents do, since LiteRT counts elements in i32."""
    while op := x.get_defining_op(*RANGE_PRESERVING_OPS):
        x = op.operands[0]
    if x.constant is not None:
        return bool(((x.constant.clip(*I32.limits) // 1) == x.constant).all())
    if cast := x.get_defining_op("tfl.cast"):
        return cast.operands[0].element is I32
    return bool(x.get_defining_op("tfl.arg_max", "tfl.arg_min", "tfl.where", "tfl.shape"))


def is_i32_in_f64(x: Value) -> bool:
    return x.element is F64 and fits_i32(x) and not x.get_defining_op(*RANGE_PRESERVING_OPS)


def change_element_type(x: Value, element: Scalar) -> Value:
    """Returns `x`, a constant or a cast, with the element type `element`."""
    if x.constant is not None:
        return tfl.constant(x.constant.astype(element.dtype))
    assert x.op
    (source,) = x.op.operands
    return source if source.element is element else _cast_element_type(source, source.element, element)


_HELPERS = {
    helper.__name__: helper
    for helper in (
        compute_in_type,
        fits_i32,
        build_gathers,
        compute_quantization_grid,
        is_float,
        is_i32_in_f64,
        has_no_kernel,
        change_element_type,
        build_shape,
        tfl.constant,
    )
}
RULES = RuleSet(constants.RULES)
RULES.on(*TYPES)(_promote_type)
RULES.load(
    Path(__file__).with_suffix(".rules"),
    {**_HELPERS, "F32": F32, "I32": I32, "Tensor": Tensor, "I64": I64, "OUTPUT_AXIS": OUTPUT_AXIS},
)


def legalize_for_kernels(module: Operation) -> None:
    RULES.apply(module)
    unsupported_ops: dict[str, Operation] = {}
    for op in module.walk():
        rank = max((len(value.partial_shape or ()) for value in op.operands + op.results), default=0)
        if has_no_kernel(op):
            unsupported_ops.setdefault(f"{op.name} of {_get_data_type(op)}", op)
        elif op.dialect == "tfl" and rank > MAX_RANKS.get(op.name, DEFAULT_MAX_RANK):
            unsupported_ops.setdefault(f"{op.name} of {rank} axes", op)
    if unsupported_ops:
        first = next(iter(unsupported_ops.values()))
        raise UnsupportedError(
            f"stock LiteRT has no kernel for {', '.join(unsupported_ops)}; first at {first.location}"
        )
