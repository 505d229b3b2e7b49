"""Non-maximum suppression against LiteRT's reference kernels."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support.arrays import assert_outputs_equal
from support.quantized import choose_one
from support.tflite import (
    Graph,
    Spec,
    check_native,
    create_reference_interpreter,
    generate_input,
    lower_first_subgraph,
    run_evaluator,
    run_interpreter,
)

from tensorkiln.errors import ModelError

pytestmark = pytest.mark.usefixtures("cpu")

BOX_COUNT = 60
OPTIONS = {
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "num_classes": 4,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
def test_non_max_suppression(sigma, rng):
    graph, max_output_size = Graph(), choose_one(rng, [1, 7, 80])
    parameters = [
        max_output_size,
        choose_one(rng, [0.2, 0.6]),
        choose_one(rng, [-np.inf, 0.3, 0.9]),
        *([] if sigma is None else [sigma]),
    ]
    operands = [graph.input((BOX_COUNT, 4)), graph.input((BOX_COUNT,)), *map(graph.constant, parameters)]
    results = [Spec(np.int32), *[Spec()] * (sigma is not None), Spec(np.int32)]
    content = graph.build(graph.op(f"NON_MAX_SUPPRESSION_V{len(results) + 2}", operands, results))
    check_native(content, [rng.random((BOX_COUNT, 4), np.float32), rng.random(BOX_COUNT, np.float32)])


def build_postprocess_model(rng, dtype, columns, **options):
    graph, anchors = Graph(), rng.uniform(0.2, 0.6, (BOX_COUNT, 4))
    if dtype == np.uint8:
        operands = [
            graph.input((1, BOX_COUNT, 4), dtype, scale=0.03, zero_point=130),
            graph.input((1, BOX_COUNT, columns), dtype, scale=1 / 256),
            graph.constant(anchors * 200, dtype, scale=1 / 200),
        ]
    else:
        operands = [
            graph.input((1, BOX_COUNT, 6)),
            graph.input((1, BOX_COUNT, columns)),
            graph.constant(anchors, dtype),
        ]
    encoded = flexbuffers.Dumps(OPTIONS | options)
    return graph.build(graph.op("TFLite_Detection_PostProcess", operands, [Spec()] * 4, custom_options=encoded))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("is_regular", [False, True])
def test_postprocess(is_regular, dtype, rng):
    """LiteRT leaves the entries after the last detection uninitialized, and orders tied classes by its heap."""
    classes_per_detection = 1 if is_regular or dtype == np.uint8 else choose_one(rng, [1, 3])
    options = {
        "detections_per_class": choose_one(rng, [2, 100]),
        "nms_score_threshold": choose_one(rng, [0.0, 0.3, 0.97, 4.0]),
    }
    content = build_postprocess_model(
        rng,
        dtype,
        choose_one(rng, [4, 5]),
        use_regular_nms=is_regular,
        max_classes_per_detection=classes_per_detection,
        **options,
    )
    reference = create_reference_interpreter(content)
    inputs = [generate_input(tensor["shape"], dtype, rng) for tensor in reference.get_input_details()]
    (expected,) = run_interpreter(reference, [inputs])
    for array in expected[:3]:
        array[:, int(expected[3][0]) * classes_per_detection :] = 0
    assert_outputs_equal(run_evaluator(content, [inputs])[0], expected, tolerance=1e-5)


@pytest.mark.parametrize("options", [{"num_classes": 9}, {"max_detections": -1}, {"nms_iou_threshold": 0.0}])
def test_invalid_options_are_rejected(options):
    content = build_postprocess_model(np.random.default_rng(0), np.float32, 5, **options)
    with pytest.raises(ModelError):
        lower_first_subgraph(content, [np.zeros((1, BOX_COUNT, columns), np.float32) for columns in (6, 5)])
