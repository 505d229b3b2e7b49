"""The `tf.Xla*` ops, which wrap XLA ops."""

from collections import defaultdict
from typing import Any

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.tfl.dimensions import get_constant_ints
from tensorkiln.errors import ModelError
from tensorkiln.ir import Operation, Value, build_value, inline_block, verify
from tensorkiln.ir.types import Tensor
from tensorkiln.ir.verify import are_compatible
from tensorkiln.lowering.nested_pipeline import NORMALIZE_STABLEHLO
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()

# The fields of XLA's dimension-number protobuf messages, in order from field number 1.
DOT_FIELDS = (
    "lhs_contracting_dimensions", "rhs_contracting_dimensions", "lhs_batching_dimensions", "rhs_batching_dimensions",
)  # fmt: skip
GATHER_FIELDS = (
    "offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim", "operand_batching_dims",
    "start_indices_batching_dims",
)  # fmt: skip
CONVOLUTION_FIELDS = {"input_layout": (7, 8, 11), "kernel_layout": (4, 3, 6), "output_layout": (9, 10, 12)}


def _encode_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def _parse_dimension_numbers(op: Operation) -> defaultdict[int, tuple[int, ...]]:
    """Returns the axes in `dimension_numbers` by field number. An axis is below 128, so its varint is one byte."""
    from google.protobuf import empty_pb2, message, unknown_fields

    axes: defaultdict[int, tuple[int, ...]] = defaultdict(tuple)
    try:
        parsed = empty_pb2.Empty.FromString(_encode_bytes(op["dimension_numbers"]))
    except message.DecodeError as error:
        raise op.make_error("its dimension numbers are corrupt") from error
    fields: Any = unknown_fields.UnknownFieldSet(parsed)
    for field in fields:
        axes[field.field_number] += tuple(field.data) if isinstance(field.data, bytes) else (field.data,)
    return axes


@RULES.op("XlaDot XlaDotV2")
def _lower_dot(op: Operation, *operands: Value) -> Results:
    numbers, element = _parse_dimension_numbers(op), op.result.scalar
    axes = {name: numbers[field] for field, name in enumerate(DOT_FIELDS, 1)}
    return hlo.build_checked("dot_general", [hlo.convert(x, element) for x in operands], Tensor(None, element), **axes)


@RULES.op("XlaConv XlaConvV2")
def _lower_convolution(op: Operation, x: Value, kernel: Value, *window: Value) -> Results:
    numbers, element = _parse_dimension_numbers(op), op.result.scalar
    strides, padding, lhs_dilation, rhs_dilation, (groups,) = map(get_constant_ints, window)
    layouts = {
        name: (numbers[first] or (0,)) + (numbers[second] or (0,)) + numbers[spatial]
        for name, (first, second, spatial) in CONVOLUTION_FIELDS.items()
    }
    return hlo.build_checked(
        "convolution",
        [hlo.convert(x, element), hlo.convert(kernel, element)],
        Tensor(None, element),
        window_strides=strides,
        padding=tuple(zip(padding[::2], padding[1::2], strict=True)),
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_group_count=groups,
        batch_group_count=op["batch_group_count"],
        **layouts,
    )


@RULES.op("XlaGather")
def _lower_gather(op: Operation, x: Value, indices: Value, sizes: Value) -> Results:
    numbers = _parse_dimension_numbers(op)
    axes: dict[str, Any] = {name: numbers[field] for field, name in enumerate(GATHER_FIELDS, 1)}
    (axes["index_vector_dim"],) = axes["index_vector_dim"] or (0,)
    return build_value("stablehlo.gather", x, indices, slice_sizes=get_constant_ints(sizes), **axes)


@RULES.op("XlaPad")
def _lower_pad(op: Operation, x: Value, padding_value: Value, low: Value, high: Value, interior: Value) -> Results:
    return hlo.pad(
        x, zip(get_constant_ints(low), get_constant_ints(high), strict=True), padding_value, get_constant_ints(interior)
    )


@RULES.op("XlaCallModule")
def _lower_call_module(op: Operation, *arguments: Value) -> Results:
    """Inlines an embedded StableHLO module, as jax2tf writes, specialized to the shapes of `arguments`."""
    from tensorkiln.formats.mlir import jax_conventions, reader

    if op["function_list"] or op["has_token_input_output"]:
        raise op.make_unsupported_error("a module that calls back into TensorFlow or has effects")
    try:
        module = reader.read_module(_encode_bytes(op["module"]), "<module>")
        main = jax_conventions.get_main(module)
        jax_conventions.select_platform(main, op["platforms"])
        expected, actual = list(main["function_type"].inputs), [x.type for x in arguments]
        if len(expected) != len(actual) or not all(map(are_compatible, expected, actual)):
            raise ModelError(f"its module takes {expected}, not {actual}")
        for parameter, type in zip(main.body.arguments, actual, strict=True):
            parameter.type = type
        func.update_type(main)
        NORMALIZE_STABLEHLO.get()(module)
        verify(module)
    except ModelError as error:
        error.args = op.make_error(str(error)).args
        raise
    return inline_block(main.body, arguments)
