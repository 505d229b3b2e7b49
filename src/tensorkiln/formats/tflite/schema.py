"""The layout of a .tflite file, as tables for the reader and the writer.

A table lists its fields in slot order as `name:kind=default`, where `-` is a slot that we skip. A kind is a number,
`str`, `bytes`, an enum, a table, a union (which occupies two slots: its tag, then its table) or a `[vector]`. The
fields of an op's options have the names of its attributes in the IR.
"""

from typing import Any, NamedTuple

from tensorkiln.dialects.tfl import BUILTIN_CODES, RESOURCE, STRING, VARIANT
from tensorkiln.ir import types

IDENTIFIER = b"TFL3"
VERSION = 3

NUMBERS = {"bool": "?", "i8": "b", "u8": "B", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f"}


class Enum(NamedTuple):
    number: str  # the kind that it is stored as
    members: tuple[Any, ...]


class Field(NamedTuple):
    name: str
    slot: int
    kind: str
    default: Any  # as stored, so a number for an enum


class Builtin(NamedTuple):
    code: int
    op: str
    options: str | None  # the name of a table


def _make_enum(number: str, members: str) -> Enum:
    return Enum(number, tuple(members.split()))


# fmt: off
ELEMENTS: tuple[types.Type, ...] = (
    types.F32, types.F16, types.I32, types.U8, types.I64, STRING, types.BOOL, types.I16, types.C64, types.I8,
    types.F64, types.C128, types.U64, RESOURCE, VARIANT, types.U32, types.U16, types.I4, types.BF16, types.I2,
    types.U4, types.Opaque("f8E4M3FN"), types.Opaque("f8E5M2"),
)

ENUMS = {
    "Element": Enum("i8", ELEMENTS),
    "Padding": _make_enum("i8", "SAME VALID"),
    "Activation": _make_enum("i8", "NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT"),
    "WeightsFormat": _make_enum("i8", "DEFAULT SHUFFLED4x16INT8"),
    "LSTMKernel": _make_enum("i8", "FULL BASIC"),
    "Combiner": _make_enum("i8", "SUM MEAN SQRTN"),
    "MirrorMode": _make_enum("i8", "REFLECT SYMMETRIC"),
    "WindowFunction": _make_enum("i32", "UNSUPPORTED ADD MUL MINIMUM MAXIMUM ALL ANY"),
    "Direction": _make_enum("u32", "EQ NE GE GT LE LT"),
    "Ordering": Enum("u32", (None, "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")),
    "LevelFormat": _make_enum("i8", "DENSE SPARSE_CSR"),
}

# A union's tag is the 1-based index of its table in this list.
UNIONS = {name: tuple(tables.split()) for name, tables in {
    "Scheme": "CustomQuantization BlockwiseQuantization MultiAxisQuantization",
    "Indices": "Int32Vector Uint16Vector Uint8Vector",
    "Options": """
        Conv2D DepthwiseConv2D ConcatEmbeddings LSHProjection Pool2D SVDF RNN FullyConnected Softmax Concatenation
        Add L2Norm LocalResponseNormalization LSTM ResizeBilinear Call Reshape SkipGram SpaceToDepth
        EmbeddingLookupSparse Mul Pad Gather BatchToSpaceND SpaceToBatchND Transpose Reducer Sub Div Squeeze
        SequenceRNN StridedSlice Exp TopKV2 Split LogSoftmax Cast Dequantize MaximumMinimum ArgMax Less Neg PadV2
        Greater GreaterEqual LessEqual Select Slice TransposeConv SparseToDense Tile ExpandDims Equal NotEqual Shape
        Pow ArgMin FakeQuant Pack LogicalOr OneHot LogicalAnd LogicalNot Unpack FloorDiv Square ZerosLike Fill
        BidirectionalSequenceLSTM BidirectionalSequenceRNN UnidirectionalSequenceLSTM FloorMod Range
        ResizeNearestNeighbor LeakyRelu SquaredDifference MirrorPad Abs SplitV Unique ReverseV2 AddN GatherNd Cos
        Where Rank ReverseSequence MatrixDiag Quantize MatrixSetDiag HardSwish If While DepthToSpace
        NonMaxSuppressionV4 NonMaxSuppressionV5 ScatterNd SelectV2 Densify SegmentSum BatchMatMul Cumsum CallOnce
        BroadcastTo Rfft2d Conv3D Hashtable HashtableFind HashtableImport HashtableSize VarHandle ReadVariable
        AssignVariable Random Bucketize Gelu DynamicUpdateSlice UnsortedSegmentProd UnsortedSegmentMax
        UnsortedSegmentMin UnsortedSegmentSum ATan2 Sign Bitcast BitwiseXor RightShift""",
    "Options2": """
        StablehloConcatenate StablehloBroadcastInDim StablehloSlice StablehloConvolution StablehloCustomCall
        StablehloReduce StablehloScatter StablehloCompare StablehloDynamicSlice StablehloPad StablehloIota
        StablehloDotGeneral StablehloReduceWindow StablehloSort StablehloWhile StablehloGather StablehloTranspose
        Dilate StablehloRngBitGenerator ReduceWindow StableHLOComposite StablehloShiftLeft StablehloCase""",
}.items()}

_ACTIVATION = "fused_activation_function:Activation"
_STRIDES = "padding:Padding stride_w:i32 stride_h:i32"
_DILATIONS = "dilation_w_factor:i32=1 dilation_h_factor:i32=1"
_HYBRID = "asymmetric_quantize_inputs:bool"
_CLIPS = f"{_ACTIVATION} cell_clip:f32 proj_clip:f32"

# Options without a row have no fields that we use.
_TABLES = {
    "Model": """version:u32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:str buffers:[Buffer] -
        metadata:[Metadata] signature_defs:[SignatureDef]""",
    "OperatorCode": "deprecated_builtin_code:i8 custom_code:str version:i32=1 builtin_code:i32",
    "SubGraph": "tensors:[Tensor] inputs:[i32] outputs:[i32] operators:[Operator] name:str",
    "Buffer": "data:bytes offset:u64 size:u64",
    "Metadata": "name:str buffer:u32",
    "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:str - subgraph_index:u32",
    "TensorMap": "name:str tensor_index:u32",
    "Operator": """opcode_index:u32 inputs:[i32] outputs:[i32] builtin_options:Options custom_options:bytes - -
        intermediates:[i32] large_custom_options_offset:u64 large_custom_options_size:u64 builtin_options_2:Options2""",
    "Tensor": """shape:[i32] type:Element buffer:u32 name:str quantization:QuantizationParameters is_variable:bool
        sparsity:SparsityParameters shape_signature:[i32] has_rank:bool - external_buffer:u32""",
    "QuantizationParameters": "- - scale:[f32] zero_point:[i64] details:Scheme quantized_dimension:i32",
    "BlockwiseQuantization": "scales:i32 zero_points:i32 block_size:i32 block_shape:[i32]",
    "SparsityParameters": "traversal_order:[i32] block_map:[i32] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": "format:LevelFormat dense_size:i32 array_segments:Indices array_indices:Indices",
    "Int32Vector": "values:[i32]",
    "Uint16Vector": "values:[u16]",
    "Uint8Vector": "values:[u8]",

    "Add Sub": f"{_ACTIVATION} pot_scale_int16:bool=1",
    "ArgMax ArgMin": "output_type:Element",
    "BatchMatMul": f"adj_x:bool adj_y:bool {_HYBRID}",
    "BidirectionalSequenceLSTM": f"{_CLIPS} merge_outputs:bool time_major:bool=1 {_HYBRID}",
    "BidirectionalSequenceRNN": f"time_major:bool {_ACTIVATION} merge_outputs:bool {_HYBRID}",
    "Bucketize": "boundaries:[f32]",
    "CallOnce": "init_subgraph_index:i32",
    "Cast": "in_data_type:Element out_data_type:Element",
    "Concatenation": f"axis:i32 {_ACTIVATION}",
    "Conv2D": f"{_STRIDES} {_ACTIVATION} {_DILATIONS} quantized_bias_type:Element",
    "Conv3D": f"""padding:Padding stride_d:i32 stride_w:i32 stride_h:i32 {_ACTIVATION} dilation_d_factor:i32=1
        {_DILATIONS}""",
    "Cumsum": "exclusive:bool reverse:bool",
    "DepthToSpace SpaceToDepth": "block_size:i32",
    "DepthwiseConv2D": f"{_STRIDES} depth_multiplier:i32 {_ACTIVATION} {_DILATIONS}",
    "Div L2Norm Mul": _ACTIVATION,
    "EmbeddingLookupSparse": "combiner:Combiner",
    "FakeQuant": "min:f32 max:f32 num_bits:i32 narrow_range:bool",
    "FullyConnected": f"""{_ACTIVATION} weights_format:WeightsFormat keep_num_dims:bool {_HYBRID}
        quantized_bias_type:Element quant_spec:bytes""",
    "Gather": "axis:i32 batch_dims:i32",
    "Gelu": "approximate:bool",
    "Hashtable": "table_id:i32 key_dtype:Element value_dtype:Element",
    "If": "then_subgraph_index:i32 else_subgraph_index:i32",
    "LeakyRelu": "alpha:f32",
    "LocalResponseNormalization": "radius:i32 bias:f32 alpha:f32 beta:f32",
    "LSTM": f"{_CLIPS} kernel_type:LSTMKernel {_HYBRID}",
    "MirrorPad": "mode:MirrorMode",
    "OneHot": "axis:i32",
    "Pack": "values_count:i32 axis:i32",
    "Pool2D": f"{_STRIDES} filter_width:i32 filter_height:i32 {_ACTIVATION}",
    "Random": "seed:i64 seed2:i64",
    "Reducer": "keep_dims:bool",
    "ReduceWindow": "reduce_function:WindowFunction",
    "Reshape": "new_shape:[i32]",
    "ResizeBilinear": "- - align_corners:bool half_pixel_centers:bool",
    "ResizeNearestNeighbor": "align_corners:bool half_pixel_centers:bool",
    "ReverseSequence": "seq_dim:i32 batch_dim:i32",
    "RNN": f"{_ACTIVATION} {_HYBRID}",
    "SequenceRNN": f"time_major:bool {_ACTIVATION} {_HYBRID}",
    "Shape": "out_type:Element",
    "Softmax": "beta:f32",
    "SparseToDense": "validate_indices:bool",
    "Split SplitV": "num_splits:i32",
    "Squeeze": "squeeze_dims:[i32]",
    "StridedSlice": "begin_mask:i32 end_mask:i32 ellipsis_mask:i32 new_axis_mask:i32 shrink_axis_mask:i32 offset:bool",
    "SVDF": f"rank:i32 {_ACTIVATION} {_HYBRID}",
    "TransposeConv": f"{_STRIDES} {_ACTIVATION} quantized_bias_type:Element",
    "UnidirectionalSequenceLSTM": f"{_CLIPS} time_major:bool {_HYBRID} diagonal_recurrent_tensors:bool",
    "Unique": "idx_out_type:Element=2",
    "Unpack": "num:i32 axis:i32",
    "VarHandle": "container:str shared_name:str",
    "While StablehloWhile": "cond_subgraph_index:i32 body_subgraph_index:i32",

    "StablehloBroadcastInDim": "broadcast_dimensions:[i64]",
    "StablehloCase": "branch_subgraph_indices:[i32]",
    "StablehloCompare": "comparison_direction:Direction compare_type:Ordering",
    "StableHLOComposite": "name:str decomposition_subgraph_index:i32 composite_attributes:bytes - version:i32",
    "StablehloConcatenate": "dimension:i64",
    "StablehloConvolution": """window_strides:[i64] padding:[i64] lhs_dilation:[i64] rhs_dilation:[i64]
        window_reversal:[bool] input_batch_dimension:i64 input_feature_dimension:i64 input_spatial_dimensions:[i64]
        kernel_input_feature_dimension:i64 kernel_output_feature_dimension:i64 kernel_spatial_dimensions:[i64]
        output_batch_dimension:i64 output_feature_dimension:i64 output_spatial_dimensions:[i64]
        feature_group_count:i64 batch_group_count:i64""",
    "StablehloDotGeneral": """lhs_batching_dimensions:[i64] rhs_batching_dimensions:[i64]
        lhs_contracting_dimensions:[i64] rhs_contracting_dimensions:[i64]""",
    "StablehloDynamicSlice": "slice_sizes:[i64]",
    "StablehloGather": """offset_dims:[i64] collapsed_slice_dims:[i64] start_index_map:[i64] index_vector_dim:i64
        slice_sizes:[i64]""",
    "StablehloIota": "iota_dimension:i64",
    "StablehloPad": "edge_padding_low:[i64] edge_padding_high:[i64] interior_padding:[i64]",
    "StablehloReduce": "dimensions:[i64] body_subgraph_index:i32",
    "StablehloReduceWindow": """window_dimensions:[i64] window_strides:[i64] base_dilations:[i64]
        window_dilations:[i64] padding:[i64] body_subgraph_index:i32""",
    "StablehloScatter": """- update_window_dims:[i64] inserted_window_dims:[i64] scatter_dims_to_operand_dims:[i64]
        index_vector_dim:i64 - update_computation_subgraph_index:i32""",
    "StablehloSlice": "start_indices:[i64] limit_indices:[i64] strides:[i64]",
    "StablehloSort": "dimension:i64 is_stable:bool comparator_subgraph_index:i32",
    "StablehloTranspose": "permutation:[i64]",
}

# The builtins that have no row in the `tfl` op table, as `op=code`. A name without a dialect is in `tfl`.
_OTHER_CODES = """
    lsh_projection=15 concat_embeddings=29 skip_gram=30 call=31 delegate=51 placeholder_for_greater_op_codes=127
    stablehlo.logistic=162 stablehlo.add=163 stablehlo.divide=164 stablehlo.multiply=165 stablehlo.maximum=166
    stablehlo.reshape=167 stablehlo.clamp=168 stablehlo.concatenate=169 stablehlo.broadcast_in_dim=170
    stablehlo.convolution=171 stablehlo.slice=172 stablehlo_custom_call=173 stablehlo.reduce=174 stablehlo.abs=175
    stablehlo.and=176 stablehlo.cosine=177 stablehlo.exponential=178 stablehlo.floor=179 stablehlo.log=180
    stablehlo.minimum=181 stablehlo.negate=182 stablehlo.or=183 stablehlo.power=184 stablehlo.remainder=185
    stablehlo.rsqrt=186 stablehlo.select=187 stablehlo.subtract=188 stablehlo.tanh=189 stablehlo.scatter=190
    stablehlo.compare=191 stablehlo.convert=192 stablehlo.dynamic_slice=193 stablehlo.dynamic_update_slice=194
    stablehlo.pad=195 stablehlo.iota=196 stablehlo.dot_general=197 stablehlo.reduce_window=198 stablehlo.sort=199
    stablehlo.while=200 stablehlo.gather=201 stablehlo.transpose=202 stablehlo_rng_bit_generator=204
    stablehlo.composite=206 stablehlo.shift_left=207 stablehlo.cbrt=208 stablehlo.case=209
"""

# The builtins that have options, as `op:table`.
_OPTIONS = """
    add:Add average_pool_2d:Pool2D concatenation:Concatenation conv_2d:Conv2D depthwise_conv_2d:DepthwiseConv2D
    depth_to_space:DepthToSpace fully_connected:FullyConnected l2_normalization:L2Norm l2_pool_2d:Pool2D
    local_response_normalization:LocalResponseNormalization lstm:LSTM max_pool_2d:Pool2D mul:Mul reshape:Reshape
    resize_bilinear:ResizeBilinear rnn:RNN softmax:Softmax space_to_depth:SpaceToDepth svdf:SVDF
    embedding_lookup_sparse:EmbeddingLookupSparse unidirectional_sequence_rnn:SequenceRNN gather:Gather mean:Reducer
    sub:Sub div:Div squeeze:Squeeze unidirectional_sequence_lstm:UnidirectionalSequenceLSTM strided_slice:StridedSlice
    bidirectional_sequence_rnn:BidirectionalSequenceRNN split:Split
    bidirectional_sequence_lstm:BidirectionalSequenceLSTM cast:Cast arg_max:ArgMax transpose_conv:TransposeConv
    sparse_to_dense:SparseToDense sum:Reducer shape:Shape arg_min:ArgMin fake_quant:FakeQuant reduce_prod:Reducer
    reduce_max:Reducer pack:Pack one_hot:OneHot unpack:Unpack reduce_min:Reducer reduce_any:Reducer
    resize_nearest_neighbor:ResizeNearestNeighbor leaky_relu:LeakyRelu mirror_pad:MirrorPad split_v:SplitV
    unique:Unique reverse_sequence:ReverseSequence if:If while:While batch_matmul:BatchMatMul cumsum:Cumsum
    call_once:CallOnce conv_3d:Conv3D hashtable:Hashtable reduce_all:Reducer conv_3d_transpose:Conv3D
    var_handle:VarHandle random_standard_normal:Random bucketize:Bucketize random_uniform:Random multinomial:Random
    gelu:Gelu stablehlo.concatenate:StablehloConcatenate stablehlo.broadcast_in_dim:StablehloBroadcastInDim
    stablehlo.convolution:StablehloConvolution stablehlo.slice:StablehloSlice stablehlo.reduce:StablehloReduce
    stablehlo.scatter:StablehloScatter stablehlo.compare:StablehloCompare
    stablehlo.dynamic_slice:StablehloDynamicSlice stablehlo.pad:StablehloPad stablehlo.iota:StablehloIota
    stablehlo.dot_general:StablehloDotGeneral stablehlo.reduce_window:StablehloReduceWindow
    stablehlo.sort:StablehloSort stablehlo.while:StablehloWhile stablehlo.gather:StablehloGather
    stablehlo.transpose:StablehloTranspose reduce_window:ReduceWindow stablehlo.composite:StableHLOComposite
    stablehlo.case:StablehloCase
"""
# fmt: on


def _parse_fields(row: str) -> tuple[Field, ...]:
    fields, slot = [], 0
    for word in row.split():
        name, _, declaration = word.partition(":")
        kind, _, default = declaration.partition("=")
        if kind:
            fields.append(Field(name, slot, kind, int(default or 0)))
        slot += 2 if kind in UNIONS else 1
    return tuple(fields)


def _parse_op_pairs(text: str, separator: str) -> dict[str, str]:
    pairs = (word.split(separator) for word in text.split())
    return {name if "." in name else f"tfl.{name}": value for name, value in pairs}


TABLES = {name: _parse_fields(row) for names, row in _TABLES.items() for name in names.split()}
_CODE_BY_OP = BUILTIN_CODES | {name: int(code) for name, code in _parse_op_pairs(_OTHER_CODES, "=").items()}
_OPTIONS_BY_OP = _parse_op_pairs(_OPTIONS, ":")
BUILTIN_OF = {name: Builtin(code, name, _OPTIONS_BY_OP.get(name)) for name, code in _CODE_BY_OP.items()}
BUILTINS = {builtin.code: builtin for builtin in sorted(BUILTIN_OF.values())}
