"""The element types of placeholders and of feed nodes (those listed in `inputs`)."""

import itertools

import numpy as np
import pytest
from support.graphs import F32, I32, Graph, write_saved_model

import tensorkiln
from tensorkiln.compiler.sources import read_model
from tensorkiln.dialects import func, tf
from tensorkiln.formats.tensorflow import schema
from tensorkiln.formats.tensorflow.attributes import decode_element_type
from tensorkiln.formats.tensorflow.feed_types import find_operand_element

BOOL, I64, U8 = map(np.dtype, ("bool", "int64", "uint8"))


def read_input_dtype(source, **options):
    (function,) = func.get_entry_points(read_model(source, **options)).values()
    return function.body.arguments[0].scalar.dtype


def test_conversion_preserves_the_placeholder_dtype():
    graph = Graph()
    graph.OneHot(graph.input("x", (2,), I32), graph.const(3, I32), graph.const(1), graph.const(0), T=F32, name="y")
    for content in (graph.to_bytes(), tensorkiln.convert(graph.to_bytes())):
        model = tensorkiln.load(content)
        assert model.inputs[0].dtype == I32
        assert model(np.int32([2, 0]))["y"].tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("build_producer", "expected"),
    [
        (lambda g: g.GatherV2(g.Vendor(), g.Vendor(), g.Vendor(), Tparams=I64, Tindices=I32), I64),
        (lambda g: g.LogicalNot(g.Vendor()), BOOL),
        (lambda g: g.All(g.Vendor(), g.const(0, I32)), BOOL),
        (lambda g: g.Range(*(g.const(n, I32) for n in (0, 3, 1))), I32),  # default attributes may be stripped
        (lambda g: g.IdentityN(g.const(0), g.const(0, U8), T=[F32, U8]) + ":1", U8),
        (lambda g: g.PlaceholderWithDefault(g.const(0, I64), dtype=I64), I64),
        (lambda g: g.Switch(g.const(0, U8), g.const(True, BOOL), T=U8) + ":1", U8),
        (lambda g: g.Vendor(out_type=I64, T=F32), I64),
    ],
)
def test_feed_node_has_the_type_of_its_result(build_producer, expected):
    graph = Graph()
    graph.VendorConsumer(feed_node := build_producer(graph), T=np.dtype("float64"), name="y")
    assert read_input_dtype(graph.to_bytes(), inputs=[feed_node], outputs=["y"]) == expected


@pytest.mark.parametrize(
    ("build_consumer", "expected"),
    [
        (lambda g, x: g.Cast(x, SrcT=U8, DstT=F32), U8),
        (lambda g, x: g.Sub(g.const(1, I64), x, T=I64), I64),
        (lambda g, x: g.GatherV2(g.const([1]), x, g.const(0, I32), Tparams=F32, Tindices=I64), I64),
        (lambda g, x: g.OneHot(x, g.const(3, I32), g.const(1), g.const(0), T=F32, TI=U8), U8),
        (lambda g, x: g.SelectV2(x, g.const(1), g.const(0), T=F32), BOOL),
    ],
)
def test_unknown_op_has_the_type_that_its_consumer_requires(build_consumer, expected):
    graph = Graph()
    output = build_consumer(graph, graph.Vendor(name="feed"))
    assert read_input_dtype(graph.to_bytes(), inputs=["feed"], outputs=[output]) == expected


def test_feed_node_may_be_named_like_a_signature_input(tmp_path):
    graph = Graph()
    graph.Identity(graph.Cast(graph.input("source", (2,)), DstT=I32, name="x"), name="y")
    write_saved_model(tmp_path, graph, {"serving_default": ({"x": "source"}, {"y": "y"})}, {})
    model = schema.parse_binary("SavedModel", (path := tmp_path / "saved_model.pb").read_bytes()[2:])
    info = model.meta_graphs[1].signature_def["serving_default"].inputs["x"]
    info.dtype = 1
    info.tensor_shape.dim.add(size=2)
    path.write_bytes(b"\x08\x01" + model.SerializeToString())
    assert read_input_dtype(tmp_path, inputs=["x"]) == I32


def test_operand_types_agree_with_tensorflow_op_definitions():
    pytest.importorskip("tensorflow")
    from tensorflow.python.framework import op_def_registry

    mismatches, checked_count = [], 0
    for definition in filter(None, (op_def_registry.get(name.removeprefix("tf.")) for name in tf.RESULTS)):
        node = Graph().nodes.add(op=definition.name)
        for code, attribute in enumerate((item for item in definition.attr if item.type == "type"), 2):
            node.attr[attribute.name].type = code
        arguments = itertools.takewhile(lambda argument: not argument.type_list_attr, definition.input_arg)
        for index, argument in enumerate(item for arg in arguments for item in [arg] * (2 if arg.number_attr else 1)):
            if actual := find_operand_element(node, index):
                checked_count += 1
                if actual != decode_element_type(argument.type or node.attr[argument.type_attr].type):
                    mismatches.append(f"{definition.name}.{argument.name}")
    assert not mismatches, " ".join(mismatches)
    assert checked_count > 400
