"""Each builtin's lowering against LiteRT's reference kernel. Operands other than `Input`s are constants."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.op_mutation import check_mutations
from support.oracles import litert_interpreter
from support.tflite import (
    Graph,
    Spec,
    check_against_litert,
    generate_input,
    get_type_code,
    run_evaluator,
    run_interpreter,
)

from tensorkiln import InputError, ModelError
from tensorkiln.formats.tflite.reader import read_model

RNG = np.random.default_rng(0)
I8, U8, I16, I32, I64, F32, BOOL, C64 = np.int8, np.uint8, np.int16, np.int32, np.int64, np.float32, bool, np.complex64
ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
QUANTIZED = Spec(I8, 0.5, 3)


@dataclass
class Input:
    array: np.ndarray
    scale: float | None = None
    zero_point: int = 0


def x(*shape, dtype=F32):
    return Input(generate_input(shape, dtype, RNG))


def q(*shape):
    return Input(generate_input(shape, I8, RNG), QUANTIZED.scale, QUANTIZED.zero_point)


def draw_positive(*shape, dtype=F32):
    return Input(np.asarray(abs(generate_input(shape, dtype, RNG)) + 1, dtype))


def as_input(values, dtype=I32):
    return Input(np.array(values, dtype))


def w(*shape):
    return generate_input(shape, F32, RNG)


def case(name, operands, outputs=None, /, **options):
    """Return a test parameter. `outputs` defaults to one output with the type of the first `Input`."""
    first = next((item for item in operands if isinstance(item, Input)), None)
    outputs = outputs or Spec(first.array.dtype, first.scale, first.zero_point)
    return pytest.param(name, operands, outputs if isinstance(outputs, list) else [outputs], options, id=name)


def build_model(name, operands, outputs, options):
    graph = Graph()

    def add_operand(operand):
        if isinstance(operand, Input):
            array = operand.array
            return graph.input(array.shape, array.dtype, scale=operand.scale, zero_point=operand.zero_point)
        return None if operand is None else graph.constant(operand)

    content = graph.build(graph.op(name, list(map(add_operand, operands)), outputs, **options))
    return content, [operand.array for operand in operands if isinstance(operand, Input)]


def make_cases(names, create_case):
    return [create_case(name) for name in names.split()]


def make_strides(h, w, **options):
    return {"stride_h": h, "stride_w": w, **options}


def make_slice_case(shape, begin, end, steps, **masks):
    return case("STRIDED_SLICE", [x(*shape), begin, end, steps], **masks)


ROUNDING_TIES = as_input([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 7.2], F32)
NO_AXES = np.zeros(0, I32)

ELEMENTWISE = [
    *make_cases(
        "ABS NEG SIGN SQUARE EXP SIN COS RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ELU HARD_SWISH LOGISTIC TANH GELU",
        lambda name: case(name, [x(3, 17)]),
    ),
    *make_cases("SQRT RSQRT LOG", lambda name: case(name, [draw_positive(5)])),
    *make_cases("CEIL FLOOR ROUND", lambda name: case(name, [ROUNDING_TIES])),
    *make_cases("ABS NEG SIGN", lambda name: case(name, [x(9, dtype=I32)])),
    *make_cases("REAL IMAG COMPLEX_ABS", lambda name: case(name, [x(4, dtype=C64)], Spec(F32))),
    *[
        case(name, [x(2, 1, 3, 1, 2, dtype=dtype), x(4, 1, 5, 1, dtype=dtype)], fused_activation_function=activation)
        for name, dtype, activation in itertools.product(("ADD", "SUB", "MUL"), (F32, I32, I64), ACTIVATIONS)
    ],
    *[
        case(
            name,
            [x(4, 5, dtype=dtype), Input(draw_positive(5, dtype=dtype).array * np.array([1, -1, 1, -1, 1], dtype))],
        )
        for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")
        for dtype in (F32, I32)
    ],
    *make_cases(
        "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL",
        lambda name: case(name, [as_input([[1], [2]]), as_input([0, 1, 2])], Spec(BOOL)),
    ),
    *make_cases("LOGICAL_AND LOGICAL_OR", lambda name: case(name, [x(4, 1, dtype=BOOL), x(9, dtype=BOOL)])),
    case("LOGICAL_NOT", [x(7, dtype=BOOL)]),
    case("MUL", [x(3, dtype=C64), x(2, 3, dtype=C64)]),
    case("MAXIMUM", [q(3, 4), q(4)]),
    case("POW", [draw_positive(6), x(6)]),
    case("POW", [x(6, dtype=I32), as_input([0, 1, 2, 3, 4, 5])]),
    case("ATAN2", [x(6), x(6)]),
    case("BITWISE_XOR", [x(6, dtype=U8), x(2, 6, dtype=U8)]),
    *[case("RIGHT_SHIFT", [x(5, dtype=dtype), as_input([0, 1, 3, 7, 100], dtype)]) for dtype in (I8, U8, I32)],
    case("ADD_N", [x(2, 3), x(2, 3), x(2, 3)]),
    case("GELU", [x(30)], approximate=True),
    case("LEAKY_RELU", [x(30)], alpha=1.5),
    case("PRELU", [x(1, 3, 2, 4), w(1, 1, 4)]),
    case("SELECT", [x(3, dtype=BOOL), x(3, 3), x(3, 3)], Spec(F32)),
    case("SELECT_V2", [x(3, dtype=BOOL), x(2, 1), x()], Spec(F32)),
    case("BUCKETIZE", [as_input([-3, 0, 0.5, 1, 9], F32)], Spec(I32), boundaries=[0.0, 1.0, 2.0]),
    case("FAKE_QUANT", [x(40)], min=-1.3, max=2.0, num_bits=5),
    *[
        case("CAST", [x(12, dtype=source)], Spec(target))
        for source, target in itertools.product((F32, I32, I64, I16, U8, BOOL), (F32, I32, I64, I8, BOOL, C64))
    ],
    case("CAST", [as_input([-300, -1.5, 255.9, 300], F32)], Spec(U8)),
    case("BITCAST", [x(3)], Spec(U8)),
    case("BITCAST", [x(3, 2, dtype=I16)], Spec(I32)),
    case("DEQUANTIZE", [x(5, dtype=np.float16)], Spec(F32)),
]

DATA_MOVEMENT = [
    case("SHAPE", [x(2, 3)], Spec(I64), out_type=get_type_code(I64)),
    case("RANK", [x(2, 3)], Spec(I32)),
    case("ZEROS_LIKE", [x(2, 3)]),
    case("FILL", [[2, 3], x()]),
    case("FILL", [as_input([3, 1]), 1.5], Spec(F32)),
    case("RANGE", [10, as_input(-3), -4]),
    case("RANGE", [as_input(0.5, F32), 2.0, 0.25]),
    case("BROADCAST_ARGS", [as_input([3, 1, 2]), as_input([4, 1])]),
    case("BROADCAST_TO", [q(3, 1), [2, 3, 4]], version=3),
    case("RESHAPE", [q(2, 3, 4), [4, -1]]),
    case("RESHAPE", [x(2, 3)], new_shape=[3, 2]),
    case("RESHAPE", [x(2, 0), [0, 5]]),
    case("SQUEEZE", [x(1, 2, 1)]),
    case("SQUEEZE", [x(1, 2, 1)], squeeze_dims=[-1]),
    case("EXPAND_DIMS", [x(2, 3), -2]),
    case("TRANSPOSE", [q(2, 3, 4, 1, 2), [4, 0, -3, 1, 3]]),
    case("REVERSE_V2", [x(2, 3, 4), [-1, 1]]),
    case("REVERSE_SEQUENCE", [x(4, 2, 3), as_input([0, 4, 2])], seq_dim=0, batch_dim=2),
    case("TILE", [x(2, 1, 3), [2, 3, 1]]),
    case("CONCATENATION", [q(2, 1), q(2, 0), q(2, 3)], axis=-1),
    case("PACK", [x(2, 3), x(2, 3)], axis=-2, values_count=2),
    case("UNPACK", [q(2, 3)], [QUANTIZED] * 3, axis=-1, num=3),
    case("SPLIT", [-2, x(6, 2)], [Spec()] * 3, num_splits=3),
    case("SPLIT_V", [x(2, 6), [1, -1, 2], 1], [Spec()] * 3, num_splits=3),
    case("SLICE", [x(4, 5), [1, 2], [2, -1]]),
    case("SLICE", [x(4, 5), as_input([1, 2]), [2, 3]]),
    case("SLICE", [x(4, 5), as_input([1, 2]), as_input([-1, 2])]),
    make_slice_case((6, 5), [-2, 9], [0, -9], [-2, -1]),
    make_slice_case((6, 5), [4, 0], [2, 0], [1, 2], end_mask=2),
    make_slice_case((2, 3, 4), [1, -1], [2, 0], [1, 1], shrink_axis_mask=2, begin_mask=1),
    make_slice_case((2, 3, 4), [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsis_mask=2, new_axis_mask=1),
    make_slice_case((6, 2), [1, 0], [3, 1], [1, 1], offset=True),
    make_slice_case((6, 2), as_input([-2, 0]), [0, 0], [1, 1], shrink_axis_mask=1, begin_mask=2, end_mask=2),
    make_slice_case((6, 2), as_input([2, 0]), as_input([5, 1]), [1, 1]),
    case("DYNAMIC_UPDATE_SLICE", [x(4, 5), x(2, 2), as_input([3, -1])]),
    case("PAD", [q(2, 3), [[1, 0], [2, 3]]]),
    case("PADV2", [x(2, 3), np.array([[1, 0], [2, 3]], I64), x()]),
    case("MIRROR_PAD", [x(3, 4), [[2, 0], [1, 3]]], mode="REFLECT"),
    case("MIRROR_PAD", [q(3, 4), [[3, 0], [1, 4]]], mode="SYMMETRIC"),
    case("DILATE", [x(2, 3), [2, 3], 1.0]),
    case("SPACE_TO_DEPTH", [x(2, 4, 6, 3)], block_size=2),
    case("DEPTH_TO_SPACE", [q(2, 2, 3, 18)], block_size=3),
    case("SPACE_TO_BATCH_ND", [q(2, 3, 5, 2), [2, 3], [[1, 0], [0, 1]]]),
    case("SPACE_TO_BATCH_ND", [x(2, 3, 2), [2], [[1, 2]]]),
    case("BATCH_TO_SPACE_ND", [x(12, 2, 2, 2), [2, 3], [[1, 0], [0, 2]]]),
    case("MATRIX_DIAG", [x(2, 3)]),
    case("MATRIX_SET_DIAG", [x(2, 4, 3), x(2, 3)]),
    case("MATRIX_SET_DIAG", [x(3, 4), x(3)]),
    *[
        case(name, [x(2, 4, 5, 2), size], align_corners=corners, half_pixel_centers=centers)
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in ([7, 3], [1, 10])
        for corners, centers in ((False, False), (True, False), (False, True))
    ],
]

INDEXING = [
    case("GATHER", [q(3, 4, 2), as_input([[3, 0], [1, 1]], I64)], axis=-2),
    case("GATHER", [x(2, 3, 4), as_input([[3, 0], [1, 1]])], axis=2, batch_dims=-1),
    case("GATHER", [x(3, 2), as_input(2)]),
    case("GATHER_ND", [x(3, 4, 2), as_input([[[2, 3]], [[0, 1]]])]),
    case("EMBEDDING_LOOKUP", [as_input([2, 0, 2]), w(3, 4)], Spec()),
    *[
        case(
            "EMBEDDING_LOOKUP_SPARSE",
            [as_input([1, 3, 0]), as_input([[0, 0], [2, 0], [2, 1]]), [3, 2], draw_positive(3), w(4, 2)],
            Spec(),
            combiner=combiner,
        )
        for combiner in ("SUM", "MEAN", "SQRTN")
    ],
    case("HASHTABLE_LOOKUP", [as_input([7, 4, -2]), [-2, 3, 7], w(3, 2)], [Spec(), Spec(U8)]),
    case("SCATTER_ND", [as_input([[1], [3], [1]]), x(3, 2), [4, 2]], Spec()),
    case("SPARSE_TO_DENSE", [as_input([[0, 1], [2, 0]]), [3, 2], x(2), 0.5], Spec()),
    case("SPARSE_TO_DENSE", [as_input([1, 3]), [5], x(), 0.5], Spec()),
    case("SEGMENT_SUM", [x(4, 2), as_input([0, 0, 1, 2])]),
    case("SEGMENT_SUM", [x(4, 2), [0, 1, 1, 1]]),
    *make_cases(
        "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN",
        lambda name: case(name, [x(2, 2, 3, dtype=I32), as_input([[2, -1], [0, 2]]), 4]),
    ),
    case("WHERE", [x(3, 4, dtype=BOOL)], Spec(I64)),
    case("WHERE", [as_input([0, -0.0], F32)], Spec(I64)),
    case("UNIQUE", [as_input([4, 1, 4, 2, 1])], [Spec(I32), Spec(I32)]),
    case("TOPK_V2", [as_input([[1, 5, 5, 0], [2, 2, 9, 2]]), 3], [Spec(I32), Spec(I32)]),
    case("ONE_HOT", [as_input([[0, 5], [-1, 2]]), 3, 2.0, -1.0], Spec(), axis=1),
]

REDUCTIONS = [
    *[
        case(name, [x(2, 3, 2, dtype=dtype), axes], keep_dims=keep_dims)
        for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for dtype, axes, keep_dims in ((F32, [-1, 0, 2], True), (I32, 1, False), (F32, NO_AXES, False))
    ],
    *make_cases("REDUCE_ANY REDUCE_ALL", lambda name: case(name, [x(9, 2, dtype=BOOL), 1])),
    case("ARG_MAX", [as_input([[1, 5, 5], [2, 2, 0]]), -1], Spec(I64), output_type=get_type_code(I64)),
    case("ARG_MIN", [q(4, 3), [0]], Spec(I32), output_type=get_type_code(I32)),
    *[case("CUMSUM", [x(3, 4), -2], exclusive=a, reverse=b) for a in (False, True) for b in (False, True)],
    case("SOFTMAX", [x(2, 3, 5)], beta=0.7),
    case("LOG_SOFTMAX", [x(2, 5)]),
    case("L2_NORMALIZATION", [as_input([[0, 0], [3, -4]], F32)]),
    case("REDUCE_WINDOW", [x(5, 6), 0.0, *np.array([[2, 2], [2, 1], [1, 3]], I64)], reduce_function="ADD"),
    case("AVERAGE_POOL_2D", [x(1, 4, 4, 2, dtype=I8)], filter_height=3, filter_width=2, **make_strides(1, 1)),
    case("RESIZE_BILINEAR", [x(1, 3, 3, 2, dtype=U8), [5, 7]]),
    case("RFFT2D", [x(2, 3, 10), [4, 8]], Spec(C64)),
    case("RFFT2D", [x(2, 1, 7), [1, 8]], Spec(C64)),
    *[
        case(name, [x(2, 7, 6, 2)], padding=padding, filter_height=height, filter_width=2, **make_strides(2, 3))
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        for padding, height in (("VALID", 3), ("SAME", 4), ("SAME", 40))
    ],
]

CONTRACTIONS = [
    *[
        item
        for padding in ("SAME", "VALID")
        for window in (make_strides(2, 3, padding=padding), make_strides(1, 1, padding=padding, dilation_h_factor=3))
        for item in (
            case("CONV_2D", [x(2, 9, 8, 4), w(6, 3, 2, 2), w(6)], fused_activation_function="RELU6", **window),
            case("DEPTHWISE_CONV_2D", [x(2, 9, 8, 3), w(1, 2, 3, 6), w(6)], depth_multiplier=2, **window),
            case("CONV_3D", [x(1, 4, 9, 5, 2), w(2, 3, 2, 2, 3), w(3)], stride_d=2, **window),
        )
    ],
    case("TRANSPOSE_CONV", [[1, 7, 9, 2], w(2, 3, 4, 3), x(1, 4, 3, 3), w(2)], **make_strides(2, 3, padding="SAME")),
    case("TRANSPOSE_CONV", [[1, 10, 4, 2], w(2, 3, 1, 3), x(1, 4, 2, 3)], **make_strides(2, 3, padding="VALID")),
    case(
        "CONV_3D_TRANSPOSE",
        [[1, 4, 5, 3, 2], w(2, 3, 2, 2, 3), x(1, 2, 3, 3, 3), w(2)],
        **make_strides(2, 1, stride_d=2, padding="SAME"),
    ),
    case("FULLY_CONNECTED", [x(2, 3, 4), w(5, 6), w(5)], fused_activation_function="RELU"),
    case("FULLY_CONNECTED", [x(2, 3, 4), x(5, 4), None], keep_num_dims=True),
    case("BATCH_MATMUL", [x(2, 1, 3, 4), x(5, 4, 2)]),
    case("BATCH_MATMUL", [x(2, 4, 3), w(1, 1, 5, 4)], adj_x=True, adj_y=True),
]

STABLEHLO = [
    *make_cases(
        "STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM",
        lambda name: case(name, [x(2, 3), x(2, 3)], Spec(shape=(2, 3))),
    ),
    case(
        "STABLEHLO_PAD",
        [x(2, 3), x()],
        Spec(shape=(4, 4)),
        edge_padding_low=[1, -1],
        edge_padding_high=[0, 2],
        interior_padding=[1, 0],
    ),
    case(
        "STABLEHLO_GATHER",
        [x(3, 4), as_input([[2], [0]])],
        Spec(shape=(2, 4)),
        offset_dims=[1],
        collapsed_slice_dims=[0],
        start_index_map=[0],
        index_vector_dim=1,
        slice_sizes=[1, 4],
    ),
]


@pytest.mark.parametrize(
    ("name", "operands", "outputs", "options"),
    ELEMENTWISE + DATA_MOVEMENT + INDEXING + REDUCTIONS + CONTRACTIONS + STABLEHLO,
)
def test_equals_litert(name, operands, outputs, options):
    check_against_litert(*build_model(name, operands, outputs, options))


@pytest.mark.parametrize(
    ("name", "operands", "outputs", "options"),
    ELEMENTWISE + DATA_MOVEMENT + INDEXING + REDUCTIONS + CONTRACTIONS + STABLEHLO,
)
def test_a_mutated_op_lowers_or_is_rejected(name, operands, outputs, options):
    check_mutations(read_model(build_model(name, operands, outputs, options)[0]), name, default_count=8)


def test_local_response_normalization():
    """LiteRT's reference kernel ends the window one channel early. Its default one agrees with TensorFlow."""
    options = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.75}
    content, arrays = build_model("LOCAL_RESPONSE_NORMALIZATION", [x(1, 2, 2, 7)], [Spec()], options)
    assert_outputs_equal(
        *run_evaluator(content, [arrays]),
        *run_interpreter(litert_interpreter.Interpreter(model_content=content), [arrays]),
        tolerance=1e-5,
    )


@pytest.mark.parametrize(
    ("name", "operands", "outputs", "options"),
    [
        case("GATHER", [x(3), as_input([3])]),
        case("GATHER", [x(3), as_input([-1])]),
        case("GATHER", [x(0), as_input([0])]),
        case("GATHER_ND", [x(3, 2), as_input([[1, 2]])]),
        case("EMBEDDING_LOOKUP", [as_input([1 << 30]), w(3, 4)], Spec()),
        case("SCATTER_ND", [as_input([[4]]), x(1), [4]], Spec()),
        case("SLICE", [x(4), as_input([3]), [2]]),
        case("REVERSE_SEQUENCE", [x(1, 3), as_input([4])], seq_dim=1),
        case("UNSORTED_SEGMENT_SUM", [x(2), as_input([0, 2]), 2]),
        *make_cases("DIV FLOOR_DIV FLOOR_MOD", lambda name: case(name, [as_input([1]), as_input([0])])),
        case("POW", [as_input([2]), as_input([-1])]),
    ],
)
def test_invalid_values_raise_at_run_time(name, operands, outputs, options):
    content, arrays = build_model(name, operands, outputs, options)
    with pytest.raises(InputError):
        run_evaluator(content, [arrays])


@pytest.mark.parametrize(
    ("name", "operands", "outputs", "options"),
    [
        case("ADD", [x(2), x(3)]),
        case("ADD", [x(2), None]),
        case("L2_NORMALIZATION", [None], Spec()),
        case("STABLEHLO_ADD", [x(2), x(3)], Spec(shape=(2,))),
        case("ADD", [x(2), x(2, dtype=I32)]),
        case("NEG", [x(2)], Spec(I32)),
        case("TANH", [x(2, dtype=I8)]),
        case("RESHAPE", [x(6), [4, -1]]),
        case("TRANSPOSE", [x(2, 3), [0, 0]]),
        case("SPLIT", [0, x(5)], [Spec()] * 2, num_splits=2),
        case("MIRROR_PAD", [x(3), [[3, 0]]], mode="REFLECT"),
        case("CONV_2D", [x(1, 4, 4, 3), w(2, 1, 1, 2), w(2)], **make_strides(1, 1)),
        case("CONV_2D", [x(1, 4, 4, 2), w(2, 1, 1, 2), w(2)], **make_strides(0, 1)),
        case("TILE", [x(2, 2), [1 << 30, 1 << 30]]),
        case("RESIZE_BILINEAR", [x(1, 2, 2, 1), [1 << 30, 1 << 30]]),
        case("RESHAPE", [x(1), [1] * 33]),
    ],
)
def test_incompatible_operands_are_rejected(name, operands, outputs, options):
    content, arrays = build_model(name, operands, outputs, options)
    with pytest.raises(ModelError):
        run_evaluator(content, [arrays])
