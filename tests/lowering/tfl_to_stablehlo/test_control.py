"""Loops, branches, variables, and data-dependent dimensions."""

import numpy as np
import pytest
from support.tflite import Graph, Spec, add_counted_loop, check_against_litert, lower_first_subgraph, run_evaluator

from tensorkiln import UnsupportedError
from tensorkiln.compiler.lowering import find_value_inputs
from tensorkiln.formats.tflite.reader import read_model
from tensorkiln.lowering.tfl_to_stablehlo import control

I32, I64 = np.int32, np.int64


def count_loops(content, arrays):
    return sum(op.name == "stablehlo.while" for op in lower_first_subgraph(content, arrays).walk())


@pytest.mark.parametrize("count", [0, 5])
def test_loop_with_a_run_time_trip_count(count):
    graph = Graph()
    limit, x = graph.input((), I32), graph.input((3,))
    content = graph.build(add_counted_loop(graph, limit, {x: (3,)}, lambda body, _, value: [body.op("SIN", [value])]))
    check_against_litert(content, arrays := [np.array(count, I32), np.float32([1, 2, 3])])
    assert count_loops(content, arrays) == 1


def double_length(body, _, value):
    return [body.op("CONCATENATION", [value, body.op("NEG", [value])])]


def test_loop_with_a_growing_shape_is_unrolled():
    graph = Graph()
    check_against_litert(
        graph.build(add_counted_loop(graph, graph.constant(3), {graph.input((2,)): (None,)}, double_length))
    )


def test_loop_with_a_growing_shape_and_a_data_dependent_trip_count_is_rejected():
    graph = Graph()
    x = graph.input((8,))
    limit = graph.op("ARG_MAX", [x, graph.constant(0)], Spec(I32))
    with pytest.raises(UnsupportedError, match="a loop that changes"):
        lower_first_subgraph(
            graph.build(add_counted_loop(graph, limit, {x: (None,)}, double_length)), [np.ones(8, "f")]
        )


def test_list_item_is_set_in_place():
    def set_item(body, index, rows):
        def pack_pair(first, second):
            return body.op("PACK", [first, body.constant(second)], Spec(I32, shape=(2,)), values_count=2)

        next_index = body.op("ADD", [index, body.constant(1)], Spec(I32))
        head = body.op("SLICE", [rows, body.constant([0, 0]), pack_pair(index, -1)])
        item = body.op("EXP", [body.op("SLICE", [rows, pack_pair(index, 0), body.constant([1, -1])])])
        tail = body.op("SLICE", [rows, pack_pair(next_index, 0), body.constant([-1, -1])])
        return [body.op("CONCATENATION", [head, item, tail])]

    graph = Graph()
    content = graph.build(add_counted_loop(graph, graph.constant(3), {graph.input((4, 2)): (4, 2)}, set_item))
    check_against_litert(content)
    assert count_loops(content, [np.ones((4, 2), "f")]) == 1


@pytest.mark.parametrize("predicate", [False, True])
@pytest.mark.parametrize("is_constant", [False, True])
def test_branch(predicate, is_constant):
    graph = Graph()
    condition, x = graph.input((1,), bool), graph.input((3,))
    branches = [(graph.add_subgraph(), name) for name in ("EXP", "NEG")]
    then_index, else_index = (branch.set_outputs([branch.op(name, [branch.input((3,))])]) for branch, name in branches)
    condition = graph.constant([predicate]) if is_constant else condition
    result = graph.op("IF", [condition, x], then_subgraph_index=then_index, else_subgraph_index=else_index)
    check_against_litert(graph.build([result]), [np.array([predicate]), np.float32([1, 2, 3])])


def test_variable_starts_from_its_initializer():
    graph = Graph()
    init_graph = graph.add_subgraph()
    handles = [item.op("VAR_HANDLE", [], Spec("resource"), shared_name="sum") for item in (init_graph, graph)]
    init_graph.op("ASSIGN_VARIABLE", [handles[0], init_graph.constant([5.0, 6.0])], [])
    graph.op("CALL_ONCE", [], [], init_subgraph_index=init_graph.set_outputs([]))
    total = graph.op("ADD", [graph.op("READ_VARIABLE", [handles[1]], Spec(shape=(2,))), graph.input((2,))])
    graph.op("ASSIGN_VARIABLE", [handles[1], total], [])
    check_against_litert(graph.build([total]), calls=3)


@pytest.mark.parametrize("threshold", [-99.0, 0.0, 99.0])
def test_ops_on_masked_rows(threshold):
    graph = Graph()
    scores, boxes, constant = graph.input((7,)), graph.input((7, 4)), graph.constant
    indices = graph.op("WHERE", [graph.op("GREATER", [scores, constant(threshold)], Spec(bool))], Spec(I64))
    rows = graph.op("GATHER", [boxes, graph.op("SQUEEZE", [indices], Spec(I64), squeeze_dims=[1])])
    selected = graph.op("EXPAND_DIMS", [graph.op("GATHER_ND", [scores, indices]), constant(1)])
    concatenated = graph.op("CONCATENATION", [graph.op("MUL", [rows, selected]), selected], axis=1)
    bounds = [constant([0, 1]), constant([0, 2]), constant([1, 1])]
    outputs = [
        graph.op("TRANSPOSE", [concatenated, constant([1, 0])]),
        graph.op("STRIDED_SLICE", [concatenated, *bounds], begin_mask=1, end_mask=1, shrink_axis_mask=2),
        graph.op("RESHAPE", [rows, constant([-1, 2])]),
        graph.op("CONCATENATION", [rows, boxes, rows], axis=0),
        graph.op("STRIDED_SLICE", [rows, constant([0]), constant([-1]), constant([1])]),
        graph.op("SCATTER_ND", [graph.op("CAST", [indices], Spec(I32)), rows, constant([7, 4])]),
        graph.op("SPARSE_TO_DENSE", [indices, constant([7], I64), constant(2.0), constant(-1.0)]),
        graph.op("SUM", [concatenated, constant(0)]),
        graph.op("SHAPE", [concatenated], Spec(I32), out_type=2),
    ]
    check_against_litert(graph.build(outputs))


def select_rows_above(graph, threshold):
    """Return the rows of 4 whose score exceeds `threshold`, their scores, and the row count as a vector."""
    scores, boxes = graph.input((7,)), graph.input((7, 4))
    indices = graph.op("WHERE", [graph.op("GREATER", [scores, graph.constant(threshold)], Spec(bool))], Spec(I64))
    rows, selected = (graph.op("GATHER_ND", [item, indices]) for item in (boxes, scores))
    return rows, selected, graph.op("SHAPE", [selected], Spec(I32, shape=(1,)), out_type=2)


@pytest.mark.parametrize("threshold", [-99.0, 0.0, 99.0])
def test_ops_with_a_data_dependent_row_count_operand(threshold):
    graph = Graph()
    (rows, selected, count), constant = select_rows_above(graph, threshold), graph.constant
    padding_count = graph.op("SUB", [constant([9]), count], Spec(I32))
    paddings = graph.op("CONCATENATION", [constant([1]), padding_count, constant([0, 2])], Spec(I32))
    scalar_count = graph.op("RESHAPE", [count, constant(np.zeros(0, I32))], Spec(I32))
    outputs = [
        graph.op("PADV2", [rows, graph.op("RESHAPE", [paddings, constant([2, 2])], Spec(I32)), constant(-1.0)]),
        graph.op("CONCATENATION", [selected, graph.op("FILL", [padding_count, constant(5.0)])]),
        graph.op("RANGE", [constant(0), scalar_count, constant(1)], Spec(I32)),
        *graph.op(
            "TOPK_V2", [selected, graph.op("MINIMUM", [scalar_count, constant(3)], Spec(I32))], [Spec(), Spec(I32)]
        ),
    ]
    check_against_litert(graph.build(outputs), calls=3)


def test_a_dynamic_prefix_padded_to_a_static_length():
    graph = Graph()
    x, constant = graph.input((9,)), graph.constant
    max_index = graph.op("ARG_MAX", [x, constant(0)], Spec(I32), output_type=2)
    head = graph.op("SLICE", [x, constant([0]), graph.op("RESHAPE", [max_index, constant([1])], Spec(I32))])
    padding_count = graph.op("SUB", [constant([9]), graph.op("SHAPE", [head], Spec(I32), out_type=2)], Spec(I32))
    paddings = graph.op(
        "RESHAPE", [graph.op("CONCATENATION", [constant([0]), padding_count], Spec(I32)), constant([1, 2])], Spec(I32)
    )
    check_against_litert(graph.build([graph.op("PAD", [head, paddings])]), calls=3)


@pytest.mark.parametrize("threshold", [-99.0, -0.5])
def test_layers_on_masked_rows(threshold):
    graph = Graph()
    (rows, selected, _), constant = select_rows_above(graph, threshold), graph.constant
    classes = graph.op("ARG_MAX", [rows, constant(1)], Spec(I32), output_type=2)
    images = graph.op("RESHAPE", [rows, constant([-1, 2, 2, 1])])
    positive = graph.op("WHERE", [graph.op("GREATER", [selected, constant(0.0)], Spec(bool))], Spec(I64))
    outputs = [
        graph.op("GATHER_ND", [rows, positive]),
        graph.op("GATHER", [rows, classes], axis=1, batch_dims=1),
        graph.op("ONE_HOT", [classes, constant(4), constant(1.0), constant(0.0)], axis=0),
        graph.op("UNSORTED_SEGMENT_MAX", [rows, classes, constant(4)]),
        graph.op("RESIZE_BILINEAR", [images, constant([3, 5])]),
        graph.op("FULLY_CONNECTED", [graph.op("EXPAND_DIMS", [rows, constant(0)]), graph.input((3, 4)), None]),
        graph.op("SOFTMAX", [selected], beta=1.0),
        graph.op("CUMSUM", [rows, constant(0)], reverse=True),
        graph.op("STRIDED_SLICE", [rows, constant([-1]), constant([0]), constant([1])], shrink_axis_mask=1),
    ]
    check_against_litert(graph.build(outputs), calls=3)


def test_quantized_masked_rows():
    graph, quantized_type = Graph(), Spec(np.int8, 0.1, -9)
    rows = graph.op("QUANTIZE", [select_rows_above(graph, -0.5)[0]], quantized_type)
    outputs = [graph.op(name, [rows, graph.constant(0)], quantized_type) for name in ("SUM", "REDUCE_MAX")]
    check_against_litert(graph.build([*outputs, graph.op("CONCATENATION", [rows, rows], quantized_type)]), calls=3)


def test_slices_with_data_dependent_extents():
    graph = Graph()
    x, constant = graph.input((9,)), graph.constant
    low, high = (
        graph.op("RESHAPE", [graph.op(name, [x, constant(0)], Spec(I32), output_type=2), constant([1])], Spec(I32))
        for name in ("ARG_MIN", "ARG_MAX")
    )
    slices = [
        graph.op("SLICE", [x, constant([0]), high]),
        graph.op("SLICE", [x, low, constant([-1])]),
        graph.op("STRIDED_SLICE", [x, constant([0]), high, constant([2])]),
        graph.op("STRIDED_SLICE", [x, constant([-1]), high, constant([-1])]),
        graph.op("STRIDED_SLICE", [x, low, high, constant([1])]),
    ]
    check_against_litert(graph.build(slices), calls=6)


def test_non_max_suppression_on_masked_boxes():
    graph = Graph()
    scores, boxes, constant = graph.input((20,)), graph.input((20, 4)), graph.constant
    indices = graph.op("WHERE", [graph.op("LESS", [scores, constant(1.0)], Spec(bool))], Spec(I64))
    selected = [graph.op("GATHER_ND", [item, indices]) for item in (boxes, scores)]
    limits = [constant(5), constant(0.5), constant(-9.0)]
    check_against_litert(graph.build(graph.op("NON_MAX_SUPPRESSION_V4", [*selected, *limits], [Spec(I32), Spec(I32)])))


@pytest.mark.parametrize("start", [0, 3, -4])
def test_slice_with_a_run_time_start_is_compiled_once(start):
    graph = Graph()
    position, x, constant = graph.input((), I32), graph.input((6, 2)), graph.constant
    begin, end = (
        graph.op("PACK", [first, constant(second)], Spec(I32, shape=(2,)), values_count=2)
        for first, second in ((position, 0), (graph.op("ADD", [position, constant(2)], Spec(I32)), 2))
    )
    content = graph.build([graph.op("STRIDED_SLICE", [x, begin, end, constant([1, 1])])])
    assert find_value_inputs(read_model(content), "main") == ()
    check_against_litert(content, [np.array(start, I32), np.arange(12, dtype="f").reshape(6, 2)])


def build_nested_branches(depth):
    graphs = [outer := Graph(), *(outer.add_subgraph() for _ in range(depth + 1))]
    inputs = [[graph.input((1,), bool), graph.input((1,))] for graph in graphs]
    for graph, operands in zip(graphs[-2:], inputs[-2:], strict=True):
        graph.set_outputs([graph.op("NEG", operands[1:])])
    for graph, operands in zip(graphs[:-2], inputs, strict=False):
        branches = {"then_subgraph_index": graph.index + 1, "else_subgraph_index": depth + 1}
        graph.set_outputs([graph.op("IF", [operands[0], *operands], **branches)])
    return outer.build(outer.graph.outputs)


def test_nesting_limit():
    arrays = [np.array([True]), np.float32([2])]
    assert run_evaluator(build_nested_branches(40), [arrays]) == [[-2]]
    assert sum(op.name == "tfl.if" for op in read_model(build_nested_branches(200)).walk()) == 200
    with pytest.raises(UnsupportedError, match="nested over 200"):
        read_model(build_nested_branches(201))


def test_unrolling_is_limited(monkeypatch):
    monkeypatch.setattr(control, "MAX_TRACED_OPS", 500)
    graph = Graph()
    x, limit = graph.input((2,)), graph.constant(1 << 30)

    def pad_by_one(body, _, value):
        return [body.op("PAD", [value, body.constant([[0, 1]])])]

    with pytest.raises(UnsupportedError, match="too long to unroll"):
        lower_first_subgraph(graph.build(add_counted_loop(graph, limit, {x: (None,)}, pad_by_one)), [np.ones(2, "f")])


def test_one_error_lists_every_unsupported_op():
    graph = Graph()
    x = graph.op("SKIP_GRAM", [graph.op("Second", [graph.op("First", [graph.input((2,))])])])
    with pytest.raises(UnsupportedError, match=r"custom op First, custom op Second, tfl\.skip_gram"):
        lower_first_subgraph(graph.build([x]), [np.ones(2, "f")])
