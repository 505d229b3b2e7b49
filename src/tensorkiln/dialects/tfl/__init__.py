"""LiteRT's builtin ops, with their MLIR names.

A row has the ops' names as `name=builtin code`, their operands, their shape function and their traits. Operands are in
the order of the file format, and an absent one is a `tfl.no_value`. A file's declared shapes may be stale, so the
verifier checks none: lowering infers them again, and takes only element types from the results.

An `is_variable` tensor is a `tk.state` that is read at each use. The recurrent ops write back to the state that
their operand was read from.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import COMPONENT_TYPES, require
from tensorkiln.dialects.tfl import shapes
from tensorkiln.dialects.tfl.dimensions import UnresolvedShapeError
from tensorkiln.ir import REQUIRED, Operation, Trait, Value, build_value, constraints, make_declarer
from tensorkiln.ir.types import (
    BOOL,
    C64,
    I32,
    I64,
    NONE,
    Opaque,
    Quantized,
    Tensor,
    Type,
    get_scalar_type,
    get_storage_type,
)

STRING, RESOURCE, VARIANT = (Opaque(f"!tf_type.{name}") for name in ("string", "resource", "variant"))

ELEMENTWISE = Trait.ELEMENTWISE  # with NumPy's broadcasting
COMMUTATIVE = Trait.ELEMENTWISE | Trait.COMMUTATIVE
PURE, EFFECT = Trait.NONE, Trait.EFFECT

ACTIVATED = {"fused_activation_function": "NONE"}
STRIDED = {"padding": REQUIRED, "stride_h": 1, "stride_w": 1, **ACTIVATED}
DILATED = {"dilation_h_factor": 1, "dilation_w_factor": 1, **STRIDED}
HYBRID = {"asymmetric_quantize_inputs": False}
CLIPPED = {"cell_clip": 0.0, "proj_clip": 0.0, **ACTIVATED, **HYBRID}
SAMPLED = {"align_corners": False, "half_pixel_centers": False}
SEEDED = {"seed": 0, "seed2": 0}

# The attributes of an integer LSTM that hold the types of its intermediate values.
INTERMEDIATES = (
    *(f"input_to_{gate}_intermediate" for gate in ("input", "forget", "cell", "output")),
    "effective_hidden_scale_intermediate",
)


def _format_gates(pattern: str, gates: str = "input forget cell output") -> str:
    return " ".join(pattern.format(gate) for gate in gates.split())


def _prefix_directions(names: str) -> str:
    return " ".join(f"{direction}_{name}" for direction in ("fw", "bw") for name in names.split())


_CELL = " ".join([_format_gates("input_to_{}"), _format_gates("recurrent_to_{}"),
                  _format_gates("cell_to_{}", "input forget output"), _format_gates("{}_bias"),
                  "projection_weights projection_bias"])  # fmt: skip
_LSTM = f"x {_CELL} output_state cell_state {_format_gates('{}_layer_norm')}"
_BILSTM = (
    f"x {_prefix_directions(_CELL)} {_prefix_directions('output_state cell_state')}"
    f" aux {_prefix_directions(_format_gates('aux_to_{}'))}"
)
_RNN = "weights recurrent_weights bias state"

# The kinds of the attributes whose kind cannot be inferred from a default.
ATTRIBUTE_KINDS = {
    "axis seq_dim num_splits num values_count block_size radius filter_height filter_width rank": constraints.INTEGER,
    "min max alpha bias beta": constraints.NUMBER,
    "padding mode reduce_function custom_code": constraints.STRING,
    "squeeze_dims": constraints.INTEGERS,
    "boundaries": constraints.NUMBERS,
    "quant_spec": constraints.BYTES,
    f"qtype quantized_bias_type {' '.join(INTERMEDIATES)}": constraints.TYPE,
}

# The element type of an op's first result: a type, the index of the operand that has it, or a map from operand 0's.
type ResultElement = Type | int | Mapping[Type, Type]

BUILTIN_CODES: dict[str, int] = {}
SHAPE_FUNCTIONS: dict[str, shapes.ShapeFunction] = {}
RESULT_ELEMENTS: dict[str, ResultElement] = {}
_declare = make_declarer("tfl", ATTRIBUTE_KINDS)


def op(
    names: str,
    operands: str = "",
    shape_function: shapes.ShapeFunction | None = None,
    traits: Trait = PURE,
    /,
    result_element: Any = 0,  # a ResultElement; typed loosely because rows unpack dicts of attributes
    **attributes: Any,
) -> None:
    codes = {word.partition("=")[0]: word.partition("=")[2] for word in names.split()}
    _declare(" ".join(codes), operands, None, traits | Trait.STALE_SHAPES, **attributes)
    for name, code in codes.items():
        RESULT_ELEMENTS[f"tfl.{name}"] = result_element
        if code:
            BUILTIN_CODES[f"tfl.{name}"] = int(code)
        if shape_function:
            SHAPE_FUNCTIONS[f"tfl.{name}"] = shape_function


# fmt: off
op("pseudo_const", "", None, Trait.CONSTANT, value=REQUIRED)
op("pseudo_qconst", "", None, Trait.CONSTANT, value=REQUIRED, qtype=None)
op("no_value")

# Elementwise.
op("abs=101 neg=59 sign=158 square=92 sqrt=75 rsqrt=76 exp=47 log=73 sin=66 cos=108",
   "x", shapes.infer_broadcast, ELEMENTWISE)
op("ceil=104 floor=8 round=116 logical_not=87", "x", shapes.infer_broadcast, ELEMENTWISE)
op("relu=19 relu6=21 relu_0_to_1=152 relu_n1_to_1=20 elu=111 hard_swish=117", "x", shapes.infer_broadcast, ELEMENTWISE)
op("logistic=14 tanh=28", "x", shapes.infer_broadcast, ELEMENTWISE)
op("real=134 imag=133 complex_abs=135", "x", shapes.infer_broadcast, ELEMENTWISE, result_element=COMPONENT_TYPES)
op("cast=53 dequantize=6", "x", shapes.infer_broadcast, ELEMENTWISE)
op("quantize=114", "x", shapes.infer_broadcast, ELEMENTWISE, qtype=None)
op("fake_quant=80", "x", shapes.infer_broadcast, ELEMENTWISE,
   min=REQUIRED, max=REQUIRED, num_bits=8, narrow_range=False)
op("leaky_relu=98", "x", shapes.infer_broadcast, ELEMENTWISE, alpha=REQUIRED)
op("gelu=150", "x", shapes.infer_broadcast, ELEMENTWISE, approximate=False)
op("bucketize=147", "x", shapes.infer_broadcast, ELEMENTWISE, result_element=I32, boundaries=())
op("add=0", "x y", shapes.infer_broadcast, COMMUTATIVE, pot_scale_int16=False, **ACTIVATED)
op("sub=41", "x:number y:number", shapes.infer_broadcast, ELEMENTWISE, pot_scale_int16=False, **ACTIVATED)
op("mul=18", "x y", shapes.infer_broadcast, COMMUTATIVE, **ACTIVATED)
op("div=42", "x:number y:number", shapes.infer_broadcast, ELEMENTWISE, **ACTIVATED)
op("maximum=55 minimum=57 squared_difference=99 logical_and=86 logical_or=84",
   "x y", shapes.infer_broadcast, COMMUTATIVE)
op("bitwise_xor=160", "x y", shapes.infer_broadcast, COMMUTATIVE)
op("equal=71 not_equal=72", "x y", shapes.infer_broadcast, COMMUTATIVE, result_element=BOOL)
op("floor_div=90 floor_mod=95 pow=78 atan2=156 right_shift=161", "x y", shapes.infer_broadcast, ELEMENTWISE)
op("less=58 less_equal=63 greater=61 greater_equal=62", "x y", shapes.infer_broadcast, ELEMENTWISE, result_element=BOOL)
op("prelu=54", "x alpha", shapes.infer_broadcast, ELEMENTWISE)
op("add_n=106", "first rest*", shapes.infer_broadcast, ELEMENTWISE)
op("select_v2=123", "condition on_true on_false", shapes.infer_broadcast, ELEMENTWISE, result_element=1)
op("select=64", "condition on_true on_false", shapes.infer_select, result_element=1)  # a 1-D condition selects rows
op("bitcast=159", "x", shapes.infer_bitcast)

# Shapes and tensor creation.
op("shape=77", "x", shapes.infer_shape, result_element=I32)
op("rank=110", "x", shapes.infer_scalar, result_element=I32)
op("zeros_like=93 densify=124", "x", shapes.infer_same)
op("broadcast_args=145", "first:int[_] second:int[_]", shapes.infer_broadcast_args)
op("fill=94", "shape value", shapes.infer_from_shape_operand, result_element=1)
op("range=96", "start:real limit:real delta:real", shapes.infer_range)
op("one_hot=85", "indices depth on off", shapes.infer_one_hot, result_element=2, axis=-1)
op("random_uniform=148 random_standard_normal=146", "shape", shapes.infer_from_shape_operand, EFFECT, **SEEDED)
op("multinomial=149", "logits:float[_,_] count:int", shapes.infer_multinomial, EFFECT, **SEEDED)

# Data movement.
op("reshape=22", "x shape", shapes.infer_reshape)
op("broadcast_to=130", "x shape", shapes.infer_from_shape_operand)
op("squeeze=43", "x", shapes.infer_squeeze, squeeze_dims=())
op("expand_dims=70", "x axis", shapes.infer_expand_dims)
op("transpose=39", "x permutation", shapes.infer_transpose)
op("reverse_v2=105", "x axes", shapes.infer_same)
op("reverse_sequence=112", "x lengths", shapes.infer_same, seq_dim=REQUIRED, batch_dim=0)
op("tile=69", "x multiples:int[rank]", shapes.infer_tile)
op("concatenation=2", "first rest*", shapes.infer_concatenation, axis=REQUIRED, **ACTIVATED)
op("pack=83", "first rest*", shapes.infer_pack, axis=0, values_count=None)
op("unpack=88", "x", shapes.infer_unpack, axis=0, num=None)
op("split=49", "axis x", shapes.infer_split, result_element=1, num_splits=REQUIRED)
op("split_v=102", "x sizes axis", shapes.infer_split_v, num_splits=None)
op("slice=65", "x begin:int[rank] size:int[rank]", shapes.infer_slice)
op("strided_slice=45", "x begin:int[n] end:int[n] strides:int[n]", shapes.infer_strided_slice,
   begin_mask=0, end_mask=0, ellipsis_mask=0, new_axis_mask=0, shrink_axis_mask=0, offset=False)
op("dynamic_update_slice=151", "x update starts:int[rank]", shapes.infer_same)
op("pad=34", "x paddings:int[rank,2]", shapes.infer_pad)
op("padv2=60", "x paddings:int[rank,2] padding_value", shapes.infer_pad)
op("mirror_pad=100", "x paddings:int[rank,2]", shapes.infer_pad, mode=REQUIRED)
op("dilate=203", "x dilations:int[rank] padding_value", shapes.infer_dilate)
op("space_to_depth=26 depth_to_space=5", "x[_,_,_,_]", shapes.infer_depth_and_space, block_size=REQUIRED)
op("space_to_batch_nd=38", "x[...,_] block:int[n] paddings:int[n,2]", shapes.infer_batch_and_space)
op("batch_to_space_nd=37", "x[...,_] block:int[n] crops:int[n,2]", shapes.infer_batch_and_space)
op("matrix_diag=113", "diagonal[...,_]", shapes.infer_matrix_diag)
op("matrix_set_diag=115", "x[...,_,_] diagonal[...,_]", shapes.infer_same)
op("resize_nearest_neighbor=97 resize_bilinear=23", "x[_,_,_,_] size:int[2]", shapes.infer_resize, **SAMPLED)

# Indexing.
op("gather=36", "x indices", shapes.infer_gather, axis=0, batch_dims=0)
op("gather_nd=107", "x indices:int[...,_]", shapes.infer_gather_nd)
op("embedding_lookup=7", "indices:int table[...,_]", shapes.infer_embedding_lookup, result_element=1)
op("embedding_lookup_sparse=33", "ids:int[n] indices:int[n,_] dense_shape:int[_] weights table[...,_]", combiner="SUM")
op("hashtable_lookup=10", "queries keys values", shapes.infer_hashtable_lookup, result_element=2)
op("scatter_nd=122", "indices:int[...,_] updates shape", shapes.infer_from_shape_operand, result_element=1)
op("sparse_to_dense=68", "indices shape values default", shapes.infer_from_shape_operand,
   result_element=2, validate_indices=False)
op("segment_sum=125", "x segments", shapes.infer_segment_sum)
op("unsorted_segment_sum=155 unsorted_segment_prod=153", "x segments count", shapes.infer_unsorted_segments)
op("unsorted_segment_max=154 unsorted_segment_min=157", "x segments count", shapes.infer_unsorted_segments)
op("where=109", "condition", shapes.infer_where, result_element=I64)
op("unique=103", "x[_]", shapes.infer_unique)
op("topk_v2=48", "x[...,_] k", shapes.infer_top_k)

# Reductions and windows.
op("sum=74 mean=40 reduce_prod=81 reduce_max=82 reduce_min=89 reduce_any=91", "x axes", shapes.infer_reduction,
   keep_dims=False)
op("reduce_all=140", "x axes", shapes.infer_reduction, keep_dims=False)
op("arg_max=56 arg_min=79", "x axis", shapes.infer_reduction)
op("cumsum=128", "x axis", shapes.infer_same, exclusive=False, reverse=False)
op("softmax=25", "x", shapes.infer_same, beta=1.0)
op("log_softmax=50", "x", shapes.infer_same)
op("l2_normalization=11", "x", shapes.infer_same, **ACTIVATED)
op("local_response_normalization=13", "x[...,_]", shapes.infer_same,
   radius=REQUIRED, bias=REQUIRED, alpha=REQUIRED, beta=REQUIRED)
op("reduce_window=205", "x initial sizes:int[rank] strides:int[rank] dilations:int[rank]", reduce_function=REQUIRED)
op("average_pool_2d=1 max_pool_2d=17 l2_pool_2d=12", "x[_,_,_,_]", shapes.infer_pool,
   filter_height=REQUIRED, filter_width=REQUIRED, **STRIDED)
op("rfft2d=131", "x[...,_,_] lengths:int[2]", shapes.infer_rfft2d, result_element=C64)

# Contractions. A 2-D filter is (output, height, width, input), and a 3-D one (depth, height, width, input, output).
op("fully_connected=9", "x[...,_] filter[_,_] bias", shapes.infer_fully_connected, keep_num_dims=False,
   weights_format="DEFAULT", quantized_bias_type=None, has_sparse_filter=False, quant_spec=None, **ACTIVATED, **HYBRID)
op("batch_matmul=126", "x[...,_,_] y[...,_,_]", shapes.infer_batch_matmul, adj_x=False, adj_y=False, **HYBRID)
op("conv_2d=3", "x[_,_,_,_] filter[_,_,_,_] bias", shapes.infer_convolution, quantized_bias_type=None, **DILATED)
op("depthwise_conv_2d=4", "x[_,_,_,_] filter[_,_,_,_] bias", shapes.infer_convolution, depth_multiplier=1, **DILATED)
op("transpose_conv=67", "shape:int[4] filter[_,_,_,_] x[_,_,_,_] bias", shapes.infer_from_shape_operand,
   result_element=1, quantized_bias_type=None, **STRIDED)
op("conv_3d=132", "x[_,_,_,_,_] filter[_,_,_,_,_] bias", shapes.infer_convolution,
   stride_d=1, dilation_d_factor=1, **DILATED)
op("conv_3d_transpose=141", "shape:int[5] filter[_,_,_,_,_] x[_,_,_,_,_] bias", shapes.infer_from_shape_operand,
   result_element=1, stride_d=1, dilation_d_factor=1, **DILATED)

# Recurrent layers.
op("rnn=24", f"x {_RNN}", None, EFFECT, **ACTIVATED, **HYBRID)
op("unidirectional_sequence_rnn=35", f"x {_RNN}", None, EFFECT, time_major=False, **ACTIVATED, **HYBRID)
op("bidirectional_sequence_rnn=46", f"x {_prefix_directions(_RNN)} aux {_prefix_directions('aux_weights')}",
   None, EFFECT, time_major=False, merge_outputs=False, **ACTIVATED, **HYBRID)
op("svdf=27", "x feature_weights time_weights bias state", None, EFFECT, rank=REQUIRED, **ACTIVATED, **HYBRID)
op("basic_lstm", "x output_state weights bias cell_state", kernel_type="BASIC", **CLIPPED)
op("lstm=16", _LSTM, None, EFFECT, regions=None, kernel_type="FULL", **CLIPPED, **dict.fromkeys(INTERMEDIATES))
op("unidirectional_sequence_lstm=44", _LSTM, None, EFFECT,
   time_major=False, diagonal_recurrent_tensors=False, **CLIPPED, **dict.fromkeys(INTERMEDIATES))
op("bidirectional_sequence_lstm=52", _BILSTM, None, EFFECT, time_major=True, merge_outputs=False, **CLIPPED)

# Detection.
op("non_max_suppression_v4=120", "boxes scores max_output_size iou_threshold score_threshold",
   shapes.infer_suppression_v4)
op("non_max_suppression_v5=121", "boxes scores max_output_size iou_threshold score_threshold sigma",
   shapes.infer_suppression_v5)

# State. Handles with the same `container` and `shared_name` refer to one variable.
op("var_handle=142", container="", shared_name="")
op("read_variable=143", "handle", None, EFFECT)
op("assign_variable=144", "handle value", None, EFFECT)
op("call_once=129", "", None, EFFECT, session_init_function=REQUIRED)
op("hashtable=136", table_id=REQUIRED, key_dtype=REQUIRED, value_dtype=REQUIRED)
op("hashtable_import=138", "table keys values", None, EFFECT)
op("hashtable_find=137", "table keys default", None, EFFECT)
op("hashtable_size=139", "table", None, EFFECT)

# Control flow. Regions may capture values, and those of `if` have no arguments.
op("while=119", "carried*", regions=2)  # the condition, then the body
op("if=118", "condition", regions=2)
op("yield", "values*", None, Trait.TERMINATOR)
op("custom=32", "operands*", None, EFFECT, custom_code=REQUIRED, custom_option=b"")

# A bitcast between a quantized type and its storage type.
make_declarer("quant")("scast", "x")
# fmt: on


def constant(value: Any, element: Type | None = None) -> Value:
    """If `element` is quantized, `value` holds the stored integers."""
    stored = get_storage_type(element) if element else None
    array = np.asarray(value, stored.dtype if stored else None)
    type = Tensor(array.shape, element or get_scalar_type(array.dtype))
    if isinstance(element, Quantized):
        return build_value("tfl.pseudo_qconst", type=type, qtype=type, value=array)
    return build_value("tfl.pseudo_const", type=type, value=array)


def no_value() -> Value:
    return build_value("tfl.no_value", type=NONE)


def infer_result_types(op: Operation) -> list[Type]:
    """For an op with a shape function, or an elementwise `tf` op. Its results keep their element types."""
    elements = [result.element for result in op.results]
    constraints.check_operand_types(op.definition.operand_constraints, [operand.type for operand in op.operands])
    shape_function = shapes.infer_broadcast if ELEMENTWISE in op.definition.traits else SHAPE_FUNCTIONS[op.name]
    try:
        inferred = shape_function(op, *op.operands)
        result_shapes = list(map(tuple, inferred)) if isinstance(inferred, list) else [tuple(inferred)] * len(elements)
    except UnresolvedShapeError:
        return [Tensor(None, element) for element in elements]
    require(len(result_shapes) == len(elements), f"expected {len(result_shapes)} results, got {len(elements)}")
    for shape in result_shapes:
        require(all(extent is None or extent >= 0 for extent in shape), f"the shape {shape} has a negative extent")
    return [Tensor(shape, element) for shape, element in zip(result_shapes, elements, strict=True)]
