import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers
from google.protobuf import descriptor_pb2, text_format
from numpy.testing import assert_array_equal
from support.graphs import (
    F32,
    I32,
    STRING,
    Graph,
    Shape,
    run_graph,
    run_module,
    set_shape,
    write_checkpoint,
    write_saved_model,
)

import tensorkiln
from tensorkiln.compiler.sources import read_model
from tensorkiln.dialects import func
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.tensorflow import attributes, checkpoint, schema
from tensorkiln.ir import build_value, types

X = np.float32([1, 2, 3])


def build_affine_graph():
    g = Graph()
    g.AddV2(g.Mul(g.input("x", [3]), g.const(2), name="twice"), g.const([1, 0, 1]), name="y")
    return g


def test_placeholders_and_unused_nodes_are_the_default_inputs_and_outputs():
    module = read_model(build_affine_graph().to_bytes())
    main = func.get_entry_points(module)["main"]
    assert (func.get_input_names(main), func.get_output_names(main)) == (("x",), ("y",))
    assert_array_equal(run_module(module, X)[0], [3, 4, 7])


def test_text_format():
    text = "# A comment.\n" + text_format.MessageToString(build_affine_graph().proto).replace(
        'op: "Mul"', 'op: "Mul" device: ""'
    )
    assert_array_equal(run_module(read_model(text.encode()), X)[0], [3, 4, 7])


def test_subgraph_extraction_prunes_nodes_before_inputs_and_after_outputs():
    g = build_affine_graph()
    g.VendorOp("y")
    assert_array_equal(run_graph(g, ["y:0"], X, inputs=["twice"])[0], [2, 2, 4])
    with pytest.raises(InputError, match="no node 'z'"):
        read_model(g.to_bytes(), outputs=["z"])


def test_one_error_lists_all_unsupported_ops_and_suggests_inputs():
    g = Graph()
    features = g.VendorFeatures(g.DecodeJpeg(g.input("file", [], STRING)), name="features", T=F32)
    g.Mul(features, g.input("gain", []), name="y")
    with pytest.raises(UnsupportedError, match=r"DecodeJpeg, VendorFeatures .* --inputs gain,features$"):
        run_graph(g, ["y"], b"", 1.0)


def test_function_results_are_resolved_by_name_and_stripped_defaults_apply():
    g = Graph()

    def build_body(f, x):
        top = f.TopKV2(x, f.const(2, I32) + ":output:0")
        return f"{top}:indices:0", f.LeakyRelu(f.Neg(f"{top}:values:0") + ":y:0") + ":activations:0"

    g.PartitionedCall(
        g.input("x", [3]), f=g.add_function("top", [F32], [I32, F32], build_body), Tout=[I32, F32], name="call"
    )
    indices, values = run_graph(g, ["call:0", "call:1"], X)
    assert_array_equal(indices, [2, 1])
    np.testing.assert_allclose(values, [-0.6, -0.4], rtol=1e-6)


def test_cycles_and_recursion_are_rejected():
    g = Graph()
    g.Neg(g.Neg("b", name="a"), name="b")
    with pytest.raises(ModelError, match="depends on itself"):
        read_model(g.to_bytes(), outputs=["b"])
    g.add_function("again", [F32], [F32], lambda f, x: [f.again(x) + ":result0:0"])
    with pytest.raises(UnsupportedError, match="recursive"):
        run_graph(g, [g.again(g.input("x", [3]))], X)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dtype: DT_FLOAT float_val: [1, 2]", np.float32([1, 2, 2])),
        ("dtype: DT_FLOAT float_val: [0, -0.0]", np.float32([0, -0.0, -0.0])),
        ("dtype: DT_INT8 int_val: -3", np.int8([-3] * 3)),
        ("dtype: DT_HALF half_val: 15360", np.float16([1] * 3)),
        ("dtype: DT_COMPLEX64 scomplex_val: [1, 2, 3, 4]", np.complex64([1 + 2j, 3 + 4j, 3 + 4j])),
        ("dtype: DT_UINT64 uint64_val: [1, 18446744073709551615]", np.uint64([1, 2**64 - 1, 2**64 - 1])),
        ("dtype: DT_COMPLEX128", np.zeros(3, complex)),
    ],
)
def test_a_short_value_list_is_padded_with_its_last_value(text, expected):
    array = attributes.decode_tensor(
        schema.parse_text("TensorProto", f"{text} tensor_shape {{ dim {{ size: 3 }} }}".encode())
    )
    assert (array.dtype, array.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.fixture
def saved_model_directory(tmp_path):
    g = Graph()
    scale, total = (g.VarHandleOp(name=name, dtype=F32, shape=Shape([3])) for name in ("scale", "total"))
    y = g.Mul(g.input("x", [3]), g.ReadVariableOp(scale, dtype=F32))
    before = g.ReadVariableOp(total, dtype=F32)
    after = g.ReadVariableOp(total, "^" + g.AssignAddVariableOp(total, y, f"^{before}"), dtype=F32)
    signatures = {"serving_default": ({"x": "x:0"}, {"y": y}), "sum": ({"x": "x:0"}, {"o10": after, "o9": before})}
    write_saved_model(tmp_path, g, signatures, {"scale": X, "total": X * 10}, shards=2)
    return tmp_path


def test_read_only_variables_are_constants_that_view_the_file(saved_model_directory):
    module = read_model(saved_model_directory)
    assert [(op["name"], op["initial"].flags.owndata) for op in module.body if op.name == "tk.state"] == [
        ("scale", False)
    ]
    assert_array_equal(run_module(module, X)[0], X * X)
    assert not any(op.dialect == "tk" for op in module.walk())


def test_written_variables_are_state(saved_model_directory):
    state = {}
    for call in range(2):
        before, after = run_module(read_model(saved_model_directory / "saved_model.pb", "sum"), X, state=state)
        assert_array_equal([before, after], [X * 10 + X * X * call, X * 10 + X * X * (call + 1)])


def test_output_shapes_are_read_from_the_signature(tmp_path):
    g, path = Graph(), tmp_path / "saved_model.pb"
    negate = g.add_function("negate", [F32], [F32], lambda f, x: [f.Neg(x) + ":y:0"])
    y = g.PartitionedCall(g.input("x", [None]), f=negate, Tout=[F32])
    write_saved_model(tmp_path, g, {"serving_default": ({"x": "x:0"}, {"y": y})}, {})
    model = schema.parse_binary("SavedModel", path.read_bytes())
    set_shape(model.meta_graphs[1].signature_def["serving_default"].outputs["y"].tensor_shape, [None])
    path.write_bytes(b"\x08\x01" + model.SerializeToString())
    assert [info.shape for info in tensorkiln.load(tmp_path).outputs] == [(None,)]


def test_an_unknown_signature_error_lists_the_available_signatures(saved_model_directory):
    with pytest.raises(InputError, match="serving_default, sum"):
        read_model(saved_model_directory, "other")


@pytest.mark.parametrize("file", ["variables.index", "variables.data-00000-of-00002"])
@pytest.mark.parametrize("corrupt", [None, lambda data: data[:5], lambda data: data[:9] + b"\x55" + data[10:]])
def test_missing_or_corrupt_variables_are_an_error(saved_model_directory, file, corrupt):
    path = saved_model_directory / "variables" / file
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(ModelError, match=file):
        read_model(saved_model_directory)


def test_misaligned_tensors(tmp_path):
    write_checkpoint(tmp_path / "c", {"flag": np.array([True]), "weights": X})
    weights = checkpoint.Checkpoint("c", lambda name: (tmp_path / name).read_bytes()).read_tensor(b"weights")
    assert weights.flags.aligned
    assert_array_equal(weights, X)


def test_snappy_literals_and_overlapping_copies():
    assert checkpoint._decompress_snappy(b"\x0c\x04ab\x0d\x02\x0a\x09\x00") == b"ababababaaba"


def test_slice_keys_preserve_numeric_order():
    numbers = [-(2**40), -65, -64, -1, 0, 63, 64, 8191, 8192, 2**40]
    assert sorted(numbers, key=checkpoint._encode_ordered_integer) == numbers
    assert [checkpoint._encode_ordered_integer(number) for number in (-1, 0, 64)] == [b"\x7f", b"\x80", b"\xc0\x40"]


_DUMP_DESCRIPTORS = """
import importlib.util, sys, types
package = sys.modules["tensorflow"] = types.ModuleType("tensorflow")  # its own __init__ takes seconds
package.__path__ = [sys.argv[1]]
from google.protobuf import descriptor_pb2
from tensorflow.core.protobuf import saved_model_pb2, tensor_bundle_pb2
pending, files = [saved_model_pb2.DESCRIPTOR, tensor_bundle_pb2.DESCRIPTOR], descriptor_pb2.FileDescriptorSet()
for file in pending:
    file.CopyToProto(files.file.add())
    pending += [other for other in file.dependencies if other not in pending]
sys.stdout.buffer.write(files.SerializeToString())
"""


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_schema_agrees_with_tensorflow():
    package_directory = Path(find_spec("tensorflow").origin).parent  # the module may have several search locations
    dump = subprocess.run(
        [sys.executable, "-c", _DUMP_DESCRIPTORS, package_directory], capture_output=True, check=True
    ).stdout
    files = descriptor_pb2.FileDescriptorSet.FromString(dump).file
    messages = [message for file in files for message in file.message_type]
    reference_messages = {
        m.name: m for m in [*messages, *(inner for message in messages for inner in message.nested_type)]
    }
    for name in schema.MESSAGES:
        fields = {field.name: field for field in reference_messages[name].field}
        for field in schema.get_message_class(name).DESCRIPTOR.fields:
            expected = fields[field.name]
            assert (field.number, field.is_repeated) == (expected.number, expected.label == expected.LABEL_REPEATED), (
                field.name
            )
            assert field.type == expected.type or (field.type, expected.type) == (
                expected.TYPE_INT32,
                expected.TYPE_ENUM,
            )
    (enum,) = [enum for file in files for enum in file.enum_type if enum.name == "DataType"]
    numbers = {value.name: value.number for value in enum.value}
    assert [numbers[f"DT_{name}"] for name in schema.DATA_TYPES] == list(range(len(schema.DATA_TYPES)))


def test_flex_ops_become_tf_ops():
    g = Graph()
    g.LeakyRelu("x", alpha=0.5)
    options = bytes(flexbuffers.Dumps(["LeakyRelu", g.nodes[0].SerializeToString().decode("ascii")]))
    module = func.create_module()
    custom = {"custom_code": "FlexLeakyRelu", "custom_option": options}
    func.define_function(
        module, "main", [types.tensor([3], types.F32)], lambda x: build_value("tfl.custom", x, type=x.type, **custom)
    )
    assert_array_equal(run_module(module, -X)[0], -X / 2)
