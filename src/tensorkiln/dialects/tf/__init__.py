"""TensorFlow's ops on dense tensors, with its names for their operands, results and attributes.

A row's third column lists the results as `name:element`. The element is a type, a type attribute, or the index of
the operand that has it (by default, the first). `name*count` repeats a result as many times as the attribute `count`
specifies, and a bare `*` once per operand. MLIR text omits type attributes, so rules read the types of results
instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.errors import RequirementError
from tensorkiln.ir import OPS, REQUIRED, Symbol, Trait, constraints, make_declarer
from tensorkiln.ir.types import C64, F32, I32, I64, SCALARS, U64, Type

ELEMENTWISE = Trait.ELEMENTWISE
COMMUTATIVE = Trait.ELEMENTWISE | Trait.COMMUTATIVE
MAX_RESULT_COUNT = 1 << 16
RESULTS: dict[str, tuple[str, ...]] = {}

# The kinds of the attributes whose kind cannot be inferred from a default.
ATTRIBUTE_KINDS = {
    "strides explicit_paddings dilations ksize ksizes rates squeeze_dims": constraints.INTEGERS,
    "seq_dim block_size k window_size stride N num num_split num_partitions": constraints.INTEGER,
    "padding mode equation interpolation": constraints.STRING,
    "dimension_numbers module message shared_name": constraints.BYTES,
    "boundaries": constraints.NUMBERS,
    "variance_epsilon": constraints.NUMBER,
    "scale_after_normalization": constraints.BOOLEAN,
    "shape element_shape": constraints.SHAPE,
    "platforms device_names": constraints.STRINGS,
    "keys values": constraints.ARRAY,
    "f then_branch else_branch cond body": (SYMBOL := constraints.define_kind("a function", Symbol)),
    "branches function_list": constraints.define_list_kind("a list of functions", SYMBOL),
}
_declare = make_declarer("tf", ATTRIBUTE_KINDS)


def op(names: str, operands: str, results: str = "output", traits: Trait = Trait.NONE, /, **attributes: Any) -> None:
    _declare(names, operands, None, traits, **attributes)
    RESULTS.update({f"tf.{name}": tuple(results.split()) for name in names.split()})


def infer_results(name: str, attributes: Mapping[str, Any], elements: Sequence[Type]) -> list[tuple[str, Type]]:
    """The name and the element type of each result of an op, given the element types of its operands."""
    settings = {**OPS[name].attributes, **attributes}
    results: list[tuple[str, Type]] = []
    for column in RESULTS[name]:
        declaration, _, source = column.partition(":")
        label, repeats, count_attribute = declaration.partition("*")
        count = settings.get(count_attribute) if count_attribute else len(elements) if repeats else 1
        if not isinstance(count, int) or not 0 <= count <= MAX_RESULT_COUNT:
            raise RequirementError(
                f"{count_attribute} must be a count of at most {MAX_RESULT_COUNT}, got {count!r:.80}"
            )
        for index in range(count):
            element_source = source or ("0" if count_attribute else str(index))
            if element_source.isdigit() and int(element_source) >= len(elements):
                raise RequirementError(f"expected the inputs ({', '.join(OPS[name].operands)}), not {len(elements)}")
            element = (
                elements[int(element_source)]
                if element_source.isdigit()
                else SCALARS.get(element_source) or settings.get(element_source)
            )
            if not isinstance(element, Type):
                raise RequirementError(f"the attribute {element_source} must be a type, got {element!r:.80}")
            results.append((label, element))
    return results


WINDOW = {"strides": REQUIRED, "padding": REQUIRED}
CONVOLUTION = {**WINDOW, "explicit_paddings": (), "dilations": None, "data_format": "NHWC"}
POOL = {**WINDOW, "ksize": REQUIRED, "explicit_paddings": (), "data_format": "NHWC"}
MASKS = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
NORMALIZATION = {"epsilon": 1e-4, "exponential_avg_factor": 1.0, "data_format": "NHWC", "is_training": True}
NORMALIZED = "x:float scale[c] offset[c] mean[_] variance[_]"
STATISTICS = "y batch_mean:1 batch_variance:1 reserve_space_1:1 reserve_space_2:1"
FAKE_QUANT = {"num_bits": 8, "narrow_range": False}
ROUND_TRIP = {"signed_input": True, "narrow_range": False, "axis": -1, "round_mode": "HALF_TO_EVEN"}
SEEDS = {"seed": 0, "seed2": 0}
GATES = "i:1 cs:1 f:1 o:1 ci:1 co:1 h:1"
LSTM_OPERANDS = "x cs_prev h_prev w wci wcf wco b"
NMS_OPERANDS = "boxes[n,4] scores[n] max_output_size:int[] iou_threshold score_threshold"
SLICE_BOUNDS = "begin:int[n] end:int[n] strides:int[n]"
RESIZED = "images[_,_,_,_] size:int[2]"

# fmt: off
# Constants, and ops that compute nothing.
op("Const", "", "output:dtype", Trait.CONSTANT, value=REQUIRED, dtype=None)
op("Identity StopGradient PreventGradient Snapshot GuaranteeConst PlaceholderWithDefault XlaSharding", "input")
op("DeepCopy", "x", "y")
op("IdentityN XlaOptimizationBarrier", "input*", "output*")
op("Print", "input data*")
op("NoOp", "", "")
op("EnsureShape", "input", shape=None)
op("CheckNumerics CheckNumericsV2", "tensor", message="")
op("Assert", "condition data*", "", Trait.EFFECT)

# Elementwise.
op("Abs Neg Sign Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sigmoid Ceil Floor Round Rint",
   "x", "y", ELEMENTWISE)
op("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh", "x", "y", ELEMENTWISE)
op("Erf Erfc Erfinv Ndtri Lgamma Digamma BesselI0e BesselI1e LogicalNot Invert", "x", "y", ELEMENTWISE)
op("IsNan IsInf IsFinite", "x", "y:i1", ELEMENTWISE)
op("PopulationCount", "x", "y:ui8", ELEMENTWISE)
op("Cast", "x", "y:DstT", ELEMENTWISE, DstT=None, Truncate=False)
op("Bitcast", "input", "output:type", type=None)
op("Add AddV2 Mul Maximum Minimum SquaredDifference", "x y", "z", COMMUTATIVE)
op("LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor", "x y", "z", COMMUTATIVE)
op("Sub Div RealDiv TruncateDiv FloorDiv Mod TruncateMod FloorMod Pow Atan2 LeftShift RightShift",
   "x y", "z", ELEMENTWISE)
op("DivNoNan MulNoNan Xdivy Xlogy Xlog1py Zeta Polygamma", "x y", "z", ELEMENTWISE)
op("NextAfter", "x1 x2", "output", ELEMENTWISE)
op("Equal NotEqual", "x y", "z:i1", COMMUTATIVE, incompatible_shape_error=True)
op("Less LessEqual Greater GreaterEqual", "x y", "z:i1", ELEMENTWISE)
op("ApproximateEqual", "x y", "z:i1", COMMUTATIVE, tolerance=1e-5)
op("AddN", "first rest*", "sum")
op("Select SelectV2", "condition t e", "output:1")
op("ClipByValue", "t clip_value_min clip_value_max")
op("ToBool", "input", "output:i1")
op("Bucketize", "input", "output:i32", boundaries=REQUIRED)
op("Complex", "real imag", "out:Tout", ELEMENTWISE, Tout=C64)
op("Real Imag Angle", "input", "output:Tout", ELEMENTWISE, Tout=F32)
op("ComplexAbs", "x", "y:Tout", ELEMENTWISE, Tout=F32)
op("Conj", "input", "output", ELEMENTWISE)

# Activations, normalizations and losses.
op("Relu Relu6 Elu Selu Softplus Softsign", "features", "activations", ELEMENTWISE)
op("LeakyRelu", "features", "activations", ELEMENTWISE, alpha=0.2)
op("Softmax", "logits", "softmax")
op("LogSoftmax", "logits", "logsoftmax")
op("BiasAdd BiasAddV1", "value bias[_]", data_format="NHWC")
op("FusedBatchNorm FusedBatchNormV2", NORMALIZED, STATISTICS, **NORMALIZATION)
op("FusedBatchNormV3", NORMALIZED, f"{STATISTICS} reserve_space_3:1", **NORMALIZATION)
op("BatchNormWithGlobalNormalization", "t m[c] v[c] beta[c] gamma[c]", "result",
   variance_epsilon=REQUIRED, scale_after_normalization=REQUIRED)
op("LRN", "input", depth_radius=5, bias=1.0, alpha=1.0, beta=0.5)
op("L2Loss", "t")
op("SoftmaxCrossEntropyWithLogits", "features labels", "loss backprop")
op("SparseSoftmaxCrossEntropyWithLogits", "features[n,_] labels:int[n]", "loss backprop")

# Gradients, which methods such as saliency maps use in inference.
op("SigmoidGrad TanhGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad", "y dy", "z", ELEMENTWISE)
op("ReluGrad Relu6Grad EluGrad SeluGrad SoftplusGrad SoftsignGrad", "gradients features", "backprops", ELEMENTWISE)
op("LeakyReluGrad", "gradients features", "backprops", ELEMENTWISE, alpha=0.2)
op("BiasAddGrad", "out_backprop", data_format="NHWC")
op("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", "y_backprop x scale[c] mean[c] variance[c] reserve?",
   "x_backprop scale_backprop:2 offset_backprop:2 reserve_space_3:2 reserve_space_4:2", **NORMALIZATION)
op("MaxPoolGrad MaxPool3DGrad", "orig_input orig_output grad", **POOL)
op("AvgPoolGrad AvgPool3DGrad", "orig_input_shape grad", "output:1", **POOL)
op("StridedSliceGrad", f"shape {SLICE_BOUNDS} dy", "output:4", **MASKS)
op("BroadcastGradientArgs", "s0 s1", "r0 r1")

# Shapes, and tensors created from them.
op("Shape Size", "input", "output:out_type", out_type=I32)
op("ShapeN", "input*", "output*:out_type", out_type=I32)
op("Rank", "input", "output:i32")
op("BroadcastArgs", "s0 s1", "r0")
op("ConcatOffset", "concat_dim shape*:int[n]", "offset*N:1", N=None)
op("InvertPermutation", "x:int[_]", "y")
op("DataFormatDimMap DataFormatVecPermute", "x", "y", src_format="NHWC", dst_format="NCHW")
op("UnravelIndex", "indices:int dims:int[_]")
op("Fill", "dims value", "output:1")
op("Empty", "shape", "output:dtype", dtype=None)
op("ZerosLike OnesLike", "x", "y")
op("Range", "start limit delta")
op("LinSpace", "start stop num")
op("OneHot", "indices depth on_value off_value", "output:2", axis=-1)

# Data movement.
op("Reshape", "tensor shape")
op("ExpandDims", "input dim")
op("Squeeze", "input", squeeze_dims=())
op("Transpose ConjugateTranspose", "x perm", "y")
op("BroadcastTo", "input shape")
op("Tile", "input multiples")
op("Concat", "concat_dim first rest*", "output:1")
op("ConcatV2", "first rest* axis")
op("Pack", "first rest*", axis=0)
op("Unpack", "value", "output*num", axis=0, num=None)
op("Split", "split_dim value", "output*num_split:1", num_split=None)
op("SplitV", "value size_splits split_dim", "output*num_split", num_split=None)
op("Slice", "input begin size")
op("StridedSlice", f"input {SLICE_BOUNDS}", **MASKS)
op("TensorStridedSliceUpdate", f"input {SLICE_BOUNDS} value", **MASKS)
op("Pad", "input paddings")
op("PadV2", "input paddings constant_values")
op("MirrorPad", "input paddings", mode=REQUIRED)
op("Reverse ReverseV2", "tensor axis")
op("ReverseSequence", "input seq_lengths", seq_dim=REQUIRED, batch_dim=0)
op("Roll", "input shift axis")
op("SpaceToDepth DepthToSpace", "input", block_size=REQUIRED, data_format="NHWC")
op("SpaceToBatch BatchToSpace", "input edges", block_size=REQUIRED)
op("SpaceToBatchND BatchToSpaceND", "input block_shape edges")

# Indexing.
op("Gather", "params indices", batch_dims=0)
op("GatherV2", "params indices axis", batch_dims=0)
op("GatherNd", "params indices:int[...,_]", bad_indices_policy="")
op("ScatterNd", "indices updates shape", "output:1", bad_indices_policy="")
op("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax ScatterNdNonAliasingAdd",
   "tensor indices updates", bad_indices_policy="")
op("InplaceUpdate InplaceAdd InplaceSub", "x[...,_] i:int[_] v[...,_]", "y")
op("SparseToDense", "sparse_indices output_shape sparse_values default_value", "dense:2")
op("DynamicPartition", "data partitions", "outputs*num_partitions", num_partitions=None)
op("DynamicStitch ParallelDynamicStitch", "indices* data* last", "merged:T", T=None)
op("Where", "input", "index:i64")
op("Unique", "x", "y idx:out_idx", out_idx=I32)
op("UniqueWithCounts", "x", "y idx:out_idx count:out_idx", out_idx=I32)
op("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean", "data segment_ids:int[_]")
op("SegmentSumV2 SegmentProdV2 UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax",
   "data segment_ids num_segments")
op("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", "data indices:int[n] segment_ids:int[n]")
op("SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments",
   "data indices:int[n] segment_ids:int[n] num_segments")
op("Bincount", "arr size weights", "bins:2")
op("DenseBincount", "input size weights", "output:2", binary_output=False)
op("LowerBound UpperBound", "sorted_inputs[n,_] values[n,_]", "output:out_type", out_type=I32)

# Reductions.
op("Sum Prod Min Max Mean All Any EuclideanNorm", "input reduction_indices", keep_dims=False)
op("ArgMax ArgMin", "input dimension", "output:output_type", output_type=I64)
op("Cumsum Cumprod CumulativeLogsumexp", "x axis", "out", exclusive=False, reverse=False)
op("TopK", "input", "values indices:i32", k=REQUIRED)
op("TopKV2", "input k", "values indices:index_type", index_type=I32)
op("ApproxTopK", "input", "values indices:i32",
   k=REQUIRED, reduction_dimension=-1, is_max_k=True, aggregate_to_topk=True)
op("InTopK", "predictions[n,_] targets:int[n]", "precision:i1", k=REQUIRED)
op("InTopKV2", "predictions[n,_] targets:int[n] k", "precision:i1")
op("NthElement", "input n", "values", reverse=False)

# Matrices.
op("MatMul", "a[_,_] b[_,_]", "product", transpose_a=False, transpose_b=False)
op("SparseMatMul", "a[_,_] b[_,_]", "product:f32", transpose_a=False, transpose_b=False)
op("SparseTensorDenseMatMul", "a_indices:int[n,2] a_values[n] a_shape:int[2] b[_,_]", "product:1",
   adjoint_a=False, adjoint_b=False)
op("BatchMatMul BatchMatMulV2", "x y", adj_x=False, adj_y=False)
op("BatchMatMulV3", "x y", "output:Tout", adj_x=False, adj_y=False, Tout=None)
op("Einsum", "first second?", equation=REQUIRED)
op("XlaEinsum", "a b", "product", equation=REQUIRED)
op("Cross", "a b", "product")
op("MatrixDeterminant Cholesky", "input")
op("MatrixInverse", "input", adjoint=False)
op("MatrixSolve", "matrix rhs", adjoint=False)
op("MatrixTriangularSolve", "matrix rhs", lower=True, adjoint=False)
op("Diag MatrixDiag", "diagonal")
op("DiagPart MatrixDiagPart", "input[...,_,_]", "diagonal")
op("MatrixSetDiag", "input diagonal")
op("MatrixBandPart", "input[...,_,_] num_lower num_upper", "band")
for version, alignment in (("V2", "LEFT_LEFT"), ("V3", "RIGHT_LEFT")):
    op(f"MatrixDiag{version}", "diagonal[...,_] k num_rows num_cols padding_value", align=alignment)
    op(f"MatrixDiagPart{version}", "input[...,_,_] k padding_value", "diagonal", align=alignment)
    op(f"MatrixSetDiag{version}", "input[...,_,_] diagonal k", align=alignment)

# Windows. With three spatial axes, a missing data_format stands for NDHWC.
op("Conv2D Conv3D DepthwiseConv2dNative", "input filter", **CONVOLUTION)
op("Conv", "input filter", **{**CONVOLUTION, "data_format": "CHANNELS_LAST"}, batch_dims=1)
op("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", "input_sizes filter out_backprop",
   "output:1", **CONVOLUTION)
op("FusedPadConv2D", "input paddings filter", **WINDOW, mode=REQUIRED)
op("FusedResizeAndPadConv2D", "input size paddings filter", **WINDOW, mode=REQUIRED, resize_align_corners=False)
op("MaxPool AvgPool MaxPool3D AvgPool3D", "input", **POOL)
op("MaxPoolV2", "input ksize strides", padding=REQUIRED, explicit_paddings=(), data_format="NHWC")
op("MaxPoolWithArgmax", "input[_,_,_,_]", "output argmax:Targmax", **POOL, Targmax=I64, include_batch_in_index=False)
op("Dilation2D", "input[_,_,_,_] filter[_,_,_]", **WINDOW, rates=REQUIRED)
op("ExtractImagePatches ExtractVolumePatches", "images", "patches", **WINDOW, ksizes=REQUIRED, rates=None)

# Images.
op("ResizeNearestNeighbor", RESIZED, "resized_images", align_corners=False, half_pixel_centers=False)
op("ResizeBilinear ResizeBicubic ResizeArea", RESIZED, "resized_images:f32",
   align_corners=False, half_pixel_centers=False)
op("CropAndResize", "image[_,_,_,_] boxes[n,4] box_ind:int[n] crop_size:int[2]", "crops:f32",
   method="bilinear", extrapolation_value=0.0)
op("ScaleAndTranslate", f"{RESIZED} scale:float[2] translation:float[2]", "resized_images:f32",
   kernel_type="lanczos3", antialias=True)
op("ImageProjectiveTransformV2 ImageProjectiveTransformV3",
   "images[_,_,_,_] transforms[_,8] output_shape:int[2] fill_value?",
   "transformed_images", interpolation=REQUIRED, fill_mode="CONSTANT")
op("RGBToHSV HSVToRGB", "images")
op("AdjustContrastv2 AdjustHue AdjustSaturation", "images amount")
op("NonMaxSuppressionV2", "boxes[n,4] scores[n] max_output_size:int[] iou_threshold", "selected_indices:i32")
op("NonMaxSuppressionV3", NMS_OPERANDS, "selected_indices:i32")
op("NonMaxSuppressionV4", NMS_OPERANDS, "selected_indices:i32 valid_outputs:i32", pad_to_max_output_size=False)
op("NonMaxSuppressionV5", f"{NMS_OPERANDS} soft_nms_sigma", "selected_indices:i32 selected_scores valid_outputs:i32",
   pad_to_max_output_size=False)
op("CombinedNonMaxSuppression",
   "boxes[b,n,_,4] scores[b,n,_] max_output_size_per_class max_total_size iou_threshold score_threshold",
   "nmsed_boxes nmsed_scores nmsed_classes valid_detections:i32", pad_per_class=False, clip_boxes=True)

# Signals.
op("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", "input:complex")
op("RFFT RFFT2D RFFT3D", "input:float fft_length", "output:Tcomplex", Tcomplex=C64)
op("IRFFT IRFFT2D IRFFT3D", "input:complex fft_length", "output:Treal", Treal=F32)
op("AudioSpectrogram", "input[_,_]", "spectrogram", window_size=REQUIRED, stride=REQUIRED, magnitude_squared=False)
op("Mfcc", "spectrogram[...,_] sample_rate",
   upper_frequency_limit=4000.0, lower_frequency_limit=20.0, filterbank_channel_count=40, dct_coefficient_count=13)

# Recurrent cells.
op("GRUBlockCell", "x h_prev w_ru w_c b_ru b_c", "r u c h")
op("LSTMBlockCell", LSTM_OPERANDS, GATES, forget_bias=1.0, cell_clip=3.0, use_peephole=False)
op("BlockLSTM", f"seq_len_max {LSTM_OPERANDS}", GATES, forget_bias=1.0, cell_clip=3.0, use_peephole=False)
op("BlockLSTMV2", f"seq_len_max {LSTM_OPERANDS}", GATES, forget_bias=0.0, cell_clip=0.0, use_peephole=False)

# Simulated quantization.
op("FakeQuantWithMinMaxArgs", "inputs", "outputs", min=-6.0, max=6.0, **FAKE_QUANT)
op("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel", "inputs min max", "outputs", **FAKE_QUANT)
op("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", "input:float min max",
   **ROUND_TRIP, num_bits=8, range_given=False)
op("QuantizeAndDequantizeV3", "input:float min max num_bits", **ROUND_TRIP, range_given=True)

# Random numbers. An op with seed attributes is stateful: its sequence continues across calls.
op("RandomUniform RandomStandardNormal TruncatedNormal", "shape", "output:dtype", Trait.EFFECT, dtype=None, **SEEDS)
op("RandomUniformInt", "shape minval maxval", "output:1", Trait.EFFECT, **SEEDS)
op("Multinomial", "logits[_,_] num_samples", "output:output_dtype", Trait.EFFECT, output_dtype=I64, **SEEDS)
op("StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal", "shape seed", "output:dtype", dtype=F32)
op("StatelessRandomUniformInt", "shape seed minval maxval", "output:2")
op("StatelessRandomUniformFullInt", "shape seed", "output:dtype", dtype=U64)
op("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2", "shape key counter alg",
   "output:dtype", dtype=F32)
op("StatelessRandomUniformIntV2", "shape key counter alg minval maxval", "output:4")
op("StatelessRandomUniformFullIntV2", "shape key counter alg", "output:dtype", dtype=U64)
op("StatelessRandomGetKeyCounter", "seed", "key:ui64 counter:ui64")
op("StatelessRandomGetKeyCounterAlg", "seed", "key:ui64 counter:ui64 alg:i32")
op("StatelessRandomGetAlg", "", "alg:i32")

# XLA-specific ops.
op("XlaDynamicSlice", "input start_indices size_indices")
op("XlaDynamicUpdateSlice", "input update indices")
op("XlaPad", "input padding_value padding_low padding_high padding_interior")
op("XlaSort", "input")
op("XlaSetBound", "input bound")
op("XlaGather", "operand start_indices slice_sizes", dimension_numbers=b"")
XLA_CONVOLUTION = "lhs rhs window_strides padding lhs_dilation rhs_dilation feature_group_count"
for version, results in (("", "output"), ("V2", "output:preferred_element_type")):
    op(f"XlaDot{version}", "lhs rhs", results, dimension_numbers=b"", preferred_element_type=None)
    op(f"XlaConv{version}", XLA_CONVOLUTION, results,
       dimension_numbers=b"", preferred_element_type=None, batch_group_count=1)
op("XlaCallModule", "args*", "output", module=b"", platforms=(), function_list=(),
   has_token_input_output=False)
# fmt: on
