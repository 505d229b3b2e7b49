"""Test cases for TensorFlow's ops. Running this file with TensorFlow installed records their results in tf_cases.npz.

An array is an argument of the function under test, and `as_constant(array)`, a number or a list is a constant in it.
A tuple holds the operands that TensorFlow takes as one list.
"""

import inspect
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

RECORDING = Path(__file__).with_suffix(".npz")


class Random(NamedTuple):
    """An array that is sampled with its case's name as the seed, so that adding a case changes no other."""

    shape: tuple
    low: float
    high: float
    dtype: type
    is_constant: bool = False

    def sample_operand(self, rng):
        real, imaginary = rng.uniform(self.low, self.high, (2, *self.shape))
        kind = np.dtype(self.dtype).kind
        values = real + 1j * imaginary if kind == "c" else real if kind == "f" else np.floor(real)
        return Operand(np.asarray(values).astype(self.dtype), self.is_constant)


class Operand(NamedTuple):
    array: np.ndarray
    is_constant: bool


class Case(NamedTuple):
    op: str
    operands: list
    attributes: dict


CASES: dict[str, Case] = {}
_counts = Counter()


def floats(*shape, low=-2, high=2, dtype=np.float32):
    return Random(shape, low, high, dtype)


def ints(*shape, low=-9, high=10, dtype=np.int32):
    return Random(shape, low, high, dtype)


def positive_floats(*shape):
    return floats(*shape, low=0.1, high=3)


def unit_floats(*shape):
    return floats(*shape, low=0, high=1)


def bools(*shape):
    return Random(shape, 0, 2, np.bool_)


def complexes(*shape):
    return Random(shape, -2, 2, np.complex64)


def as_constant(x):
    return x._replace(is_constant=True) if isinstance(x, Random) else Operand(np.asarray(x), True)


def _create_operand(x, rng):
    if isinstance(x, Random | Operand):
        return x.sample_operand(rng) if isinstance(x, Random) else x
    if isinstance(x, tuple):
        return [_create_operand(item, rng) for item in x]
    if isinstance(x, np.ndarray | np.generic):
        return Operand(np.asarray(x), False)
    array = np.array(x)
    default_dtype = {"i": np.int32, "f": np.float32 if array.size else np.int32, "b": np.bool_}[array.dtype.kind]
    return Operand(array.astype(default_dtype), True)


def add_case(ops, *operands, **attributes):
    for op in ops.split():
        name = f"{op}-{_counts[op]}"
        _counts[op] += 1
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        CASES[name] = Case(op, [_create_operand(x, rng) for x in operands], attributes)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


EXTREMES = f32([0, 1e-20, -1e-6, 1e-3, 0.3, -0.5, 0.5, 1, -1, 1.5, 2.5, -4, 9, 50, -89, 120, -1e25, 1e25,
                np.inf, -np.inf, np.nan])  # fmt: skip
SPECIAL = f32([0, 1.5, -2, np.inf, np.nan])
IMAGE, NCHW_IMAGE, VOLUME = floats(2, 7, 6, 4), floats(2, 4, 7, 6), floats(1, 5, 4, 6, 2)

# fmt: off
# Elementwise.
add_case("Abs Neg Sign Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sigmoid Ceil Floor Round Rint", EXTREMES)
add_case("Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh BesselI0e Erf Erfc IsNan IsInf IsFinite", EXTREMES)
add_case("Elu Selu", np.delete(EXTREMES, [2, 3]))  # near zero, TensorFlow is less precise than tensorkiln
add_case("Relu Relu6 Softplus Softsign ZerosLike OnesLike", EXTREMES)
add_case("LeakyRelu", EXTREMES, alpha=0.3)
add_case("LeakyRelu Softplus Exp Tanh", floats(5, dtype=np.float64))
add_case("Sin Cos Tan Lgamma Digamma BesselI1e Softmax LogSoftmax L2Loss Identity StopGradient Snapshot",
         positive_floats(2, 5))
add_case("Erfinv Ndtri", unit_floats(6))
add_case("Abs Neg Sign Square Round Relu Relu6 Invert PopulationCount", ints(12))
add_case("Invert", ints(5, low=0, high=255, dtype=np.uint8))
add_case("LogicalNot", bools(4))
add_case("LogicalAnd LogicalOr Equal NotEqual", bools(3, 1), bools(4))
add_case("Add AddV2 Sub Mul Div RealDiv FloorDiv FloorMod Mod TruncateMod TruncateDiv SquaredDifference Atan2 "
         "NextAfter", floats(2, 1, 3, low=-9, high=9), floats(4, 3))
add_case("Maximum Minimum Pow Less LessEqual Greater GreaterEqual Equal NotEqual", SPECIAL[:, None], SPECIAL)
add_case("RealDiv DivNoNan Xdivy Xlogy Xlog1py", SPECIAL[:, None], SPECIAL)
add_case("MulNoNan", SPECIAL[:, None], SPECIAL)
add_case("Div TruncateDiv FloorDiv Mod TruncateMod FloorMod BitwiseAnd BitwiseOr BitwiseXor", ints(6, 1),
         i32([3, -4, 1]))
add_case("LeftShift RightShift", ints(6, 1), i32([0, 3, 31, 40, -1]))
add_case("Pow", ints(5), ints(5, low=0, high=4))
add_case("Zeta Polygamma", f32([2, 3, 4]), positive_floats(3))
add_case("ApproximateEqual", floats(9), floats(9), tolerance=1.0)
add_case("Equal NotEqual", ints(2), ints(3), incompatible_shape_error=False)
add_case("Equal", ints(3), ints(3), incompatible_shape_error=False)
add_case("AddN", (floats(3), floats(3), floats(3)))
add_case("Select", bools(3), floats(3, 2), floats(3, 2))
add_case("Select", bools(), floats(3, 2), floats(3, 2))
add_case("SelectV2", bools(2), floats(3, 1), floats())
add_case("ClipByValue", floats(8), -0.5, 1.0)
add_case("Bucketize", floats(8), boundaries=[-1.0, 0.0, 0.5])
add_case("ToBool", floats())
add_case("ToBool", floats(2, 0))
for target in (np.int32, np.bool_, np.float16, np.complex64):
    add_case("Cast", f32([0, 1.7, -1.7, 100.4]), DstT=target)
add_case("Cast", floats(9, dtype=np.float64), DstT=np.float32, Truncate=True)
add_case("Cast", complexes(3), DstT=np.float32)
add_case("Bitcast", floats(3), type=np.uint8)
add_case("Bitcast", ints(3, 2), type=np.int64)
add_case("SigmoidGrad TanhGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad "
         "SeluGrad SoftplusGrad SoftsignGrad", floats(9, high=8), floats(9, low=-5, high=8))
add_case("Real Imag Angle ComplexAbs Conj Neg Square Exp Log Sqrt Reciprocal", complexes(2, 3))
add_case("AddV2 Sub Mul RealDiv Equal DivNoNan SquaredDifference", complexes(2, 3), complexes(3))
add_case("Complex", floats(2, 3), floats(3))
add_case("CheckNumerics", floats(3), message="weights")
add_case("EnsureShape", floats(2, 3), shape=(None, 3))

# Normalization.
STATISTICS = floats(4), floats(4), floats(4), positive_floats(4)
add_case("BiasAdd BiasAddV1", IMAGE, floats(4))
add_case("BiasAdd", NCHW_IMAGE, floats(4), data_format="NCHW")
add_case("BiasAddGrad", NCHW_IMAGE, data_format="NCHW")
add_case("FusedBatchNorm FusedBatchNormV2", IMAGE, *STATISTICS, is_training=False)
add_case("FusedBatchNorm", IMAGE, *STATISTICS, exponential_avg_factor=0.25)
add_case("FusedBatchNormV3", NCHW_IMAGE, *STATISTICS, data_format="NCHW")
add_case("FusedBatchNormGrad", IMAGE, IMAGE, *STATISTICS[1:])
add_case("FusedBatchNormGradV2", IMAGE, IMAGE, *STATISTICS[1:], is_training=False)
add_case("LRN", IMAGE, depth_radius=1, bias=2.0, alpha=0.3, beta=0.75)
add_case("SoftmaxCrossEntropyWithLogits", floats(3, 4), unit_floats(3, 4))
add_case("SparseSoftmaxCrossEntropyWithLogits", floats(3, 4), i64([0, 3, 1]))

# Shapes.
add_case("Shape Size Rank", floats(2, 3, 4))
add_case("Shape Size", floats(2, 3), out_type=np.int64)
add_case("ShapeN IdentityN", (floats(2, 3), floats(4)))
add_case("BroadcastArgs BroadcastGradientArgs", [2, 1, 1, 3], [4, 1, 3])
add_case("ConcatOffset", 1, ([2, 3], [2, 5], [2, 1]))
add_case("InvertPermutation", i32([2, 0, 3, 1]))
add_case("DataFormatDimMap DataFormatVecPermute", i32([2, -1, 0, 1]))
add_case("UnravelIndex", i32([0, 7, 23]), [2, 3, 4])
add_case("Fill", [2, 3], floats())
add_case("Empty", [2, 3], dtype=np.float32, init=True)
add_case("Range", 9, 1, -3)
add_case("Range", 0.5, 2.0, 0.25)
add_case("LinSpace", floats(), floats(), 5)
add_case("LinSpace", floats(), floats(), 1)
add_case("OneHot", ints(2, 3, low=-1, high=5), 4, 2.0, -1.0, axis=1)
add_case("OneHot", ints(3, low=0, high=5, dtype=np.uint8), 4, 2.0, -1.0)

# Data movement.
add_case("Reshape", floats(2, 3, 4), as_constant(i64([4, -1])))
add_case("ExpandDims", floats(2, 3), -2)
add_case("Squeeze", floats(1, 3, 1))
add_case("Squeeze", floats(1, 3, 1), squeeze_dims=[-1])
add_case("Transpose ConjugateTranspose", complexes(2, 3, 4), [2, 0, 1])
add_case("BroadcastTo", floats(3, 1), [2, 3, 4])
add_case("Tile", floats(2, 3), [2, 3])
add_case("Concat", 0, (floats(2, 3), floats(1, 3)))
add_case("ConcatV2", (floats(2, 3), floats(2, 0), floats(2, 1)), -1)
add_case("Pack", (floats(2, 3), floats(2, 3)), axis=-2)
add_case("Unpack", floats(2, 3), num=3, axis=-1)
add_case("Split", -1, floats(2, 6), num_split=3)
add_case("SplitV", floats(6, 2), as_constant(i64([1, -1, 2])), 0, num_split=3)
add_case("Slice", floats(4, 5), [1, 2], [-1, 2])
add_case("StridedSlice", floats(4, 5, 6), [-1, 9], [0, -9], [1, -2], shrink_axis_mask=1)
add_case("StridedSlice", floats(4, 5, 6), [0, 0, 1, 0], [0, 0, 0, 0], [1, 1, 2, 1], new_axis_mask=9, ellipsis_mask=2,
         end_mask=4)
add_case("StridedSlice", floats(4, 5), *(as_constant(i64([n])) for n in (1, 2**63 - 1, 2)))
add_case("StridedSlice", floats(4, 5), [3, 2], [1, 2], [1, -1], begin_mask=2)
add_case("StridedSliceGrad", [4, 5], [1, 4], [0, 0], [1, -2], floats(2), shrink_axis_mask=1)
add_case("TensorStridedSliceUpdate", floats(4, 5), [1, 4], [3, 0], [1, -2], floats(2, 2))
add_case("Pad", floats(2, 3), [[1, 0], [2, 1]])
add_case("PadV2", floats(2, 3), [[1, 0], [2, 1]], floats())
for mode in ("REFLECT", "SYMMETRIC"):
    add_case("MirrorPad", floats(2, 3), [[1, 0], [2, 1]], mode=mode)
add_case("ReverseV2", floats(2, 3, 4), [0, -1])
add_case("Reverse", floats(2, 3), [False, True])
add_case("ReverseSequence", floats(4, 3, 2), i64([4, 0, 2]), seq_dim=0, batch_dim=1)
add_case("Roll", floats(3, 5), i32([2, -7, 1]), [1, 0, 1])
add_case("SpaceToDepth DepthToSpace", floats(1, 4, 2, 8), block_size=2)
add_case("SpaceToBatch BatchToSpace", floats(4, 3, 2, 1), [[1, 0], [0, 2]], block_size=2)
add_case("SpaceToBatchND BatchToSpaceND", floats(3, 4, 2), [3], [[1, 1]])

# Indexing.
ROWS, POINTS = floats(5, 2), i32([[3, 1], [0, 0], [4, 1]])
add_case("Gather", ROWS, ints(2, 3, low=0, high=5))
add_case("GatherV2", floats(2, 3, 4), ints(2, 5, low=0, high=4), -1, batch_dims=1)
add_case("GatherV2", floats(2, 3, 4), i64(2), 1)
add_case("GatherNd", floats(5, 2, 3), POINTS)
add_case("GatherNd", floats(4, 2, 3), POINTS, bad_indices_policy="IGNORE")
add_case("ScatterNd", i32([[1], [3], [1]]), floats(3, 2), [5, 2])
add_case("ScatterNd", POINTS, floats(3), [4, 2], bad_indices_policy="IGNORE")
add_case("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax "
         "ScatterNdNonAliasingAdd", floats(5, 2, 3), POINTS, floats(3, 3))
add_case("InplaceUpdate InplaceAdd InplaceSub", ROWS, i32([3, 0]), floats(2, 2))
add_case("SparseToDense", i32([[0, 1], [2, 0]]), [3, 2], floats(2), floats())
add_case("DynamicStitch", ([[0, 3]], 1, [2, 3]), (floats(1, 2, 2), floats(2), floats(2, 2)))
add_case("Where", bools(3, 4))
add_case("Unique", ints(9, low=0, high=4))
add_case("SegmentSum SegmentProd SegmentMin SegmentMax SegmentMean", ROWS, [0, 0, 2, 3, 3])
add_case("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax", ROWS, i64([3, -1, 0, 3, 1]), 5)
add_case("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", ROWS, i32([4, 0, 1]), [0, 0, 2])
add_case("SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments", ROWS,
         i32([4, 0, 1]), i32([0, 0, 2]), 4)
add_case("DenseBincount", ints(3, 5, low=0, high=6), 4, floats(3, 5))
for values in (ints(3, 5, low=0, high=6, dtype=np.int64), ints(7, low=0, high=6, dtype=np.int64)):
    add_case("DenseBincount", values, as_constant(i64(4)), as_constant(f32([])), binary_output=True)
add_case("UniqueWithCounts", ints(9, low=0, high=5))
for adjoint in (False, True):
    add_case("SparseTensorDenseMatMul", i64([[0, 1], [2, 0], [2, 2]]), floats(3), as_constant(i64([3, 3])),
             floats(3, 3), adjoint_a=adjoint, adjoint_b=adjoint)
add_case("DynamicPartition", floats(3, 2, 4), ints(3, 2, low=0, high=3), num_partitions=4)
add_case("Bincount", ints(9, low=0, high=6), 4, floats(9))
add_case("Bincount", ints(9, low=0, high=6), 4, as_constant(f32([])))
add_case("LowerBound UpperBound", i32([[0, 2, 2, 5], [1, 1, 3, 3]]), ints(2, 5, low=0, high=6))

# Reductions.
add_case("Sum Prod Min Max Mean EuclideanNorm", floats(2, 3, 4), [0, -1])
add_case("Sum Mean Max", ints(2, 3), 1, keep_dims=True)
add_case("Sum", floats(2, 3), [])
add_case("All Any", bools(4, 2), [1])
add_case("ArgMax ArgMin", ints(3, 9, low=0, high=3), -1)
add_case("Cumsum Cumprod CumulativeLogsumexp", floats(2, 5), 1)
add_case("Cumsum Cumprod", floats(6, 2), -2, exclusive=True, reverse=True)
add_case("TopKV2", ints(2, 9, low=0, high=4), 3)
add_case("InTopKV2", floats(6, 4), ints(6, low=-1, high=5), 2)
add_case("NthElement", floats(2, 5), 1)
add_case("NthElement", floats(2, 5), 1, reverse=True)

# Matrices.
add_case("MatMul SparseMatMul", floats(3, 2), floats(4, 3), transpose_a=True, transpose_b=True)
add_case("MatMul", floats(3, 2), as_constant(floats(3, 4)), transpose_a=True)
add_case("MatMul", ints(2, 3), ints(3, 4))
add_case("BatchMatMul", complexes(2, 3, 4), complexes(2, 3, 5), adj_x=True)
add_case("BatchMatMulV2", floats(2, 1, 3, 4), floats(3, 5, 4), adj_y=True)
add_case("BatchMatMulV2", floats(2, 3, 4), as_constant(floats(4, 5)))
add_case("BatchMatMulV3", ints(1, 3, 4, dtype=np.int8), ints(1, 4, 2, dtype=np.int8), Tout=np.int32)
add_case("Einsum", (floats(2, 3, 4), as_constant(floats(4, 2, 5))), equation="abc,cde->abde")
add_case("Einsum", (floats(2, 3, 2, 4), floats(2, 5, 2, 4)), equation="aecd,abcd->acbe")
add_case("Einsum", (floats(2, 3, 2, 4), as_constant(floats(2, 4, 5))), equation="abcd,cde->abe")
add_case("Einsum", (floats(2, 1, 3, 4), floats(5, 4, 2)), equation="...ij,...jk->...ik")
add_case("Einsum", (floats(3), floats(3)), equation="i,i->")
add_case("Einsum", (floats(3, 2), floats(4)), equation="ix,j->ji")
add_case("Einsum", (floats(3, 2, 3, 4),), equation="iji...->...i")
add_case("Einsum", (floats(2, 3),), equation="ij->jij")
add_case("Cross", floats(2, 3), floats(2, 3))
add_case("Diag MatrixDiag MatrixDiagPart", floats(2, 3))
add_case("DiagPart", floats(2, 3, 2, 3))
add_case("MatrixSetDiag", floats(2, 3, 4), floats(2, 3))
add_case("MatrixBandPart", floats(2, 4, 5), i64(1), i64(-1))
add_case("MatrixDiagV2 MatrixDiagV3", floats(2, 4, 3), [-1, 2], 3, -1, floats())
add_case("MatrixDiagV3", floats(3), -1, -1, -1, 0.0)
add_case("MatrixDiagPartV2", floats(2, 3, 4), [-2, 2], floats())
for align in ("LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"):
    add_case("MatrixDiagPartV3", floats(2, 3, 4), [-2, 2], floats(), align=align)
add_case("MatrixSetDiagV2 MatrixSetDiagV3", floats(4, 3), floats(3, 3), [-1, 1])

# Windows.
PADDING = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 1, 1, 0, 0]}
for padding in ("SAME", "VALID"):
    STRIDES = {"strides": [1, 2, 2, 1], "padding": padding}
    STRIDES_3D = {"strides": [1, 2, 1, 2, 1], "padding": padding}
    POOLED = floats(2, 4, 3, 4) if padding == "SAME" else floats(2, 3, 3, 4)
    POOLED_3D = floats(1, 3, 4, 3, 2) if padding == "SAME" else floats(1, 2, 3, 3, 2)
    add_case("Conv2D DepthwiseConv2dNative", IMAGE, as_constant(floats(3, 2, 4, 2)), **STRIDES)
    add_case("Conv2D DepthwiseConv2dNative", IMAGE, floats(3, 2, 4, 2), strides=[1] * 4, dilations=[1, 2, 3, 1],
             padding=padding)
    add_case("Conv3D", VOLUME, floats(2, 3, 2, 2, 3), **STRIDES_3D)
    add_case("Conv2DBackpropInput", [2, 7, 6, 5], floats(3, 2, 5, 4), POOLED, **STRIDES)
    add_case("DepthwiseConv2dNativeBackpropInput", [2, 7, 6, 2], floats(3, 2, 2, 2), POOLED, **STRIDES)
    add_case("Conv3DBackpropInputV2", [1, 5, 4, 6, 3], floats(3, 2, 2, 3, 2), POOLED_3D, **STRIDES_3D)
    add_case("MaxPool AvgPool MaxPoolWithArgmax", IMAGE, ksize=[1, 3, 2, 1], **STRIDES)
    add_case("MaxPool3D AvgPool3D", VOLUME, ksize=[1, 3, 2, 2, 1], **STRIDES_3D)
    add_case("MaxPoolGrad", IMAGE, POOLED, POOLED, ksize=[1, 3, 2, 1], **STRIDES)
    add_case("AvgPoolGrad", [2, 7, 6, 4], POOLED, ksize=[1, 3, 2, 1], **STRIDES)
    add_case("AvgPool3DGrad", [1, 5, 4, 6, 2], POOLED_3D, ksize=[1, 3, 2, 2, 1], **STRIDES_3D)
    add_case("Dilation2D", IMAGE, floats(2, 3, 4), rates=[1, 2, 1, 1], **STRIDES)
    add_case("ExtractImagePatches", IMAGE, ksizes=[1, 2, 3, 1], rates=[1, 2, 1, 1], **STRIDES)
    add_case("ExtractVolumePatches", VOLUME, ksizes=[1, 2, 2, 2, 1], **STRIDES_3D)
add_case("Conv2D", IMAGE, floats(2, 2, 2, 6), strides=[1, 1, 2, 1], **PADDING)
add_case("Conv2D", NCHW_IMAGE, floats(3, 2, 4, 2), strides=[1, 1, 1, 2], padding="SAME", data_format="NCHW")
add_case("Conv", IMAGE, floats(3, 2, 4, 2), strides=[1, 2, 1, 1], padding="SAME")
add_case("Conv2DBackpropInput", [2, 7, 6, 3], floats(3, 2, 3, 4), floats(2, 3, 4, 4), strides=[1, 2, 2, 1], **PADDING)
add_case("Conv2DBackpropInput", [5, 4], floats(3, 2, 3, 2), floats(1, 3, 2, 2), strides=[1, 2, 2, 1], padding="SAME")
add_case("Conv2DBackpropInput", [1, 5, 4, 3], floats(3, 2, 3, 2), floats(1, 5, 4, 2), strides=[1] * 4,
         dilations=[1, 2, 3, 1], padding="SAME")
add_case("MaxPool", IMAGE, ksize=[1, 3, 2, 1], strides=[1, 2, 2, 1], **PADDING)
add_case("MaxPool", IMAGE, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID")
add_case("AvgPool", NCHW_IMAGE, ksize=[1, 1, 3, 2], strides=[1, 1, 2, 1], padding="SAME", data_format="NCHW")
SINGLE_IMAGE = floats(1, 7, 6, 4)  # for later images of a batch, these kernels disagree with the ops that they fuse
MIRROR = {"mode": "REFLECT", "strides": [1, 2, 2, 1], "padding": "VALID"}
add_case("FusedPadConv2D", SINGLE_IMAGE, [[0, 0], [1, 2], [1, 1], [0, 0]], floats(3, 2, 4, 2), **MIRROR)
add_case("FusedResizeAndPadConv2D", SINGLE_IMAGE, [5, 9], [[0, 0], [1, 2], [1, 1], [0, 0]], floats(3, 2, 4, 2),
         **MIRROR)
add_case("MaxPoolV2", IMAGE, [1, 3, 2, 1], [1, 2, 1, 1], padding="SAME")
add_case("MaxPoolWithArgmax", IMAGE, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME",
         include_batch_in_index=True)

# Images.
BOXES = f32([[0, 0, 1, 1], [0.1, 0.1, 0.9, 1.1], [0.7, 0.5, 0.2, 0.6], [-0.2, 0.3, 0.4, 0.7], [2, 2, 3, 3]])
for sampling in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    add_case("ResizeBilinear ResizeNearestNeighbor ResizeBicubic", floats(1, 7, 3, 2), [4, 8], **sampling)
add_case("ResizeBilinear ResizeArea", ints(1, 7, 3, 2, low=0, high=255, dtype=np.uint8), [3, 5])
for method in ("bilinear", "nearest"):
    add_case("CropAndResize", IMAGE, BOXES, i32([0, 1, 1, 0, 1]), [3, 2], method=method, extrapolation_value=7.0)
add_case("CropAndResize", IMAGE, BOXES, i32([0, 1, 1, 0, 1]), [1, 2])
add_case("RGBToHSV HSVToRGB", unit_floats(12, 3))
add_case("RGBToHSV", f32([[0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0]]))
add_case("AdjustContrastv2 AdjustHue AdjustSaturation", unit_floats(2, 3, 2, 3), np.float32(0.7))
add_case("NonMaxSuppressionV2", BOXES, unit_floats(5), 4, 0.3)
add_case("NonMaxSuppressionV3 NonMaxSuppressionV4", BOXES, unit_floats(5), 4, 0.3, 0.2)
add_case("NonMaxSuppressionV4", BOXES, unit_floats(5), 6, 0.3, 0.2, pad_to_max_output_size=True)
add_case("NonMaxSuppressionV5", BOXES, unit_floats(5), 4, 0.9, 0.1, 0.5)
add_case("NonMaxSuppressionV3", BOXES, f32([0.1, 0.2, 0.9, 0.3, 0.4]), 4, 0.0, 0.0)
add_case("NonMaxSuppressionV5", BOXES, unit_floats(5), 5, 0.1, 0.0, 0.5)
add_case("CombinedNonMaxSuppression", floats(2, 7, 1, 4, low=-0.2, high=1.2), unit_floats(2, 7, 3), 2, 8, 0.1, 0.4)
add_case("CombinedNonMaxSuppression", unit_floats(1, 7, 3, 4), unit_floats(1, 7, 3), 3, 4, 0.1, 0.2, pad_per_class=True,
         clip_boxes=False)
for kernel in ("box", "triangle", "gaussian", "keyscubic", "mitchellcubic", "lanczos1", "lanczos3", "lanczos5"):
    add_case("ScaleAndTranslate", floats(1, 9, 3, 1), [4, 7], [0.4, 1.7], [0.0, 1.0], kernel_type=kernel)
add_case("ScaleAndTranslate", floats(1, 9, 3, 1), [4, 7], [0.4, 1.7], [0.0, 1.0], antialias=False)
WARP = f32([[1.3, 0.42, -3.17, -0.61, 2.13, 0.83, 0.01, 0.02]])
for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"):
    add_case("ImageProjectiveTransformV3", floats(2, 4, 3, 1), WARP, [5, 6], 9.0, interpolation="BILINEAR",
             fill_mode=mode)
add_case("ImageProjectiveTransformV2", floats(2, 4, 3, 1), WARP, [5, 6], interpolation="NEAREST")

# Signals.
add_case("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D", complexes(2, 3, 6))
for length in (4, 7, 8, 9):
    add_case("RFFT", floats(2, 9), [length])
    add_case("IRFFT", complexes(2, 5), [length])
add_case("RFFT2D", floats(5, 9), [4, 8])
add_case("IRFFT2D", complexes(4, 3), [4, 4])
add_case("RFFT3D", floats(3, 4, 5), [3, 4, 5])
add_case("AudioSpectrogram", floats(50, 2), window_size=12, stride=7)
add_case("AudioSpectrogram", floats(50, 1), window_size=16, stride=9, magnitude_squared=True)
add_case("Mfcc", positive_floats(1, 3, 257), 16000)

# Recurrent cells.
CELL = floats(2, 3), floats(2, 3), as_constant(floats(7, 12)), floats(3), floats(3), floats(3), floats(12)
add_case("GRUBlockCell", floats(2, 4), floats(2, 3), floats(7, 6), floats(7, 3), floats(6), floats(3))
add_case("LSTMBlockCell", floats(2, 4), *CELL, use_peephole=True, cell_clip=0.5)
add_case("BlockLSTM BlockLSTMV2", i64(3), floats(3, 2, 4), *CELL)

# Simulated quantization.
add_case("FakeQuantWithMinMaxArgs", floats(20), min=-0.7, max=1.3, num_bits=4)
add_case("FakeQuantWithMinMaxArgs", floats(20), min=0.2, max=1.3, narrow_range=True)
add_case("FakeQuantWithMinMaxVars", floats(20), f32(-0.7), f32(1.1), num_bits=3, narrow_range=True)
add_case("FakeQuantWithMinMaxVars", floats(3), 0.0, 0.0)
add_case("FakeQuantWithMinMaxVarsPerChannel", floats(7, 2), f32([-1, -0.3]), f32([0.4, 2]), num_bits=5)
add_case("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", floats(20), -1.0, 0.7, num_bits=4, range_given=True)
add_case("QuantizeAndDequantizeV2", floats(3, 7), [0.0] * 3, [0.0] * 3, axis=0, narrow_range=True, round_mode="HALF_UP")
add_case("QuantizeAndDequantizeV3", positive_floats(20), 0.0, 2.0, 3, signed_input=False)

# Linear systems. The second matrix starts with a zero, and the third is singular.
SQUARE_MATRICES = f32([[[4, 1, -2], [1, 3, 0.5], [-1, 0.2, 5]], [[0, 2, 1], [3, -1, 2], [1, 4, -2]], [[1, 2, 4]] * 3])
add_case("MatrixDeterminant", SQUARE_MATRICES)
add_case("Cholesky", SQUARE_MATRICES[0])
for adjoint in (False, True):
    add_case("MatrixInverse", SQUARE_MATRICES[:2], adjoint=adjoint)
    add_case("MatrixSolve", SQUARE_MATRICES[:2], floats(2, 3, 2), adjoint=adjoint)
    add_case("MatrixTriangularSolve", SQUARE_MATRICES[::2], floats(3, 2), adjoint=adjoint)
add_case("MatrixTriangularSolve", SQUARE_MATRICES[0], floats(2, 3, 1), lower=False)

# Random numbers.
KEY, COUNTER = np.array([2**40 + 3], np.uint64), np.array([2**64 - 1, 5], np.uint64)
for dtype in (np.float16, np.float32, np.float64):
    add_case("RandomUniform RandomStandardNormal TruncatedNormal", [7, 9], dtype=dtype, seed=7, seed2=-9)
add_case("RandomUniformInt", [9], i32(-5), i32(20), seed=1, seed2=2)
add_case("RandomUniformInt", [9], i64(-5), i64(2**40), seed=1, seed2=2)
add_case("Multinomial", floats(1, 5), 7, seed=1, seed2=2)
add_case("StatelessRandomUniform StatelessRandomNormal StatelessRandomUniformFullInt", [7], i32([3, -4]))
add_case("StatelessTruncatedNormal", [70], i32([3, -4]))
add_case("StatelessRandomUniformInt", [7], i64([3, 4]), 2, 11)
add_case("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformFullIntV2", [9], KEY, COUNTER, 1)
add_case("StatelessRandomUniformIntV2", [7], KEY, COUNTER, 3, 2, 11)
add_case("StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg", i32([3, 4]))

# NaN, infinities, signed zeros and extreme integers.
NAN, INF, WRAPS_TO_ONE = np.nan, np.inf, 2**32 + 1
add_case("ArgMax ArgMin", f32([[1, NAN, 3, 0], [NAN, 1, 3, 2], [NAN] * 4, [NAN, -INF, -INF, -INF], [-0.0, 0, -0.0, 0]]),
         1)
add_case("TopKV2", f32([-0.0, 0, -0.0, 0, -1]), 3)
add_case("TopKV2", f32([[1, NAN, 3, 2], [NAN, 1, 3, 2]]), 1)
add_case("SegmentMax SegmentMin", f32([-INF, -INF, INF, INF, -INF, 1, NAN, 1]), [0, 0, 1, 1, 3, 3, 4, 4])
add_case("UnsortedSegmentMax", f32([-INF, 1, NAN]), i32([0, 1, 1]), 2)
add_case("UnsortedSegmentSum UnsortedSegmentMin", f32([5, 7]), i64([2 - WRAPS_TO_ONE, 0]), 3)
add_case("ScatterNd", i64([[WRAPS_TO_ONE], [2]]), f32([5, 7]), as_constant(i64([3])), bad_indices_policy="IGNORE")
add_case("TensorScatterUpdate TensorScatterAdd", floats(3), i64([[WRAPS_TO_ONE], [2], [-1]]), floats(3),
         bad_indices_policy="IGNORE")
add_case("InTopKV2", f32([[0, 1]]), i64([WRAPS_TO_ONE]), as_constant(i64(1)))
add_case("MatrixDeterminant", np.diag(f32([1e30, -1e30, 1e-30, 1e-30])))
add_case("Ndtri", f32([0, 1e-35, 1e-20, 1e-8, 1e-5, 0.0099, 0.0101, 1, -1]))
add_case("Ndtri", np.array([1e-300, 1e-20, 0.0099]))
add_case("Digamma", f32([0, 1]))
add_case("SqrtGrad RsqrtGrad ReciprocalGrad", f32([0, INF, 2]), f32([0, 0, 1]))
add_case("InplaceAdd", floats(0, 2), i32([]), floats(0, 2))
add_case("Conv2D", floats(1, 2, 1, 1), floats(5, 1, 1, 1), strides=[1, 2, 1, 1], padding="VALID")
add_case("MaxPool AvgPool", floats(1, 2, 1, 1), ksize=[1, 5, 1, 1], strides=[1, 2, 1, 1], padding="VALID")
# fmt: on


def record_results():
    """Writes the results of all cases to RECORDING. A seeded stateful random op is called twice."""
    import tensorflow as tf

    def to_tensors(x):
        return [to_tensors(item) for item in x] if isinstance(x, list) else tf.constant(x.array.copy())

    def call_op(op, operands, attributes):
        function = getattr(tf.raw_ops, op)
        keywords = dict(zip(inspect.signature(function).parameters, to_tensors(operands), strict=False))
        keywords |= {"axis" if key == "squeeze_dims" else key: value for key, value in attributes.items()}
        return [result.numpy() for result in tf.nest.flatten(function(**keywords))]

    arrays = {}
    for name, test_case in CASES.items():
        tf.random.set_seed(0)  # clears the kernel cache, which resets the random streams
        arrays |= {f"{name}/{index}": result for index, result in enumerate(call_op(*test_case))}
        if "seed" in test_case.attributes:
            (arrays[f"{name}/again"],) = call_op(*test_case)
    np.savez_compressed(RECORDING, **arrays)


if __name__ == "__main__":
    record_results()
