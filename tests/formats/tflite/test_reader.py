import io
import zipfile
from unittest import mock

import flatbuffers
import ml_dtypes
import numpy as np
import pytest
from support.oracles import litert_schema as litert
from support.tflite import Graph, Spec, check_against_litert, create_table, run_evaluator
from support.tflite_corruption import can_compile, corrupt_model
from support.tflite_graphs import RandomGraph

from tensorkiln import ModelError, UnsupportedError, load
from tensorkiln.dialects import func
from tensorkiln.formats.tflite import schema
from tensorkiln.formats.tflite.reader import read_model

WEIGHTS = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def build_add_graph(weights=WEIGHTS):
    graph = Graph()
    return graph, graph.op("ADD", [graph.input(weights.shape), graph.constant(weights)])


def read_constants(content):
    return [op["value"] for op in read_model(content).walk() if op.name.startswith("tfl.pseudo_")]


def test_codes_and_unions_equal_litert():
    for builtin in schema.BUILTINS.values():
        assert (
            getattr(litert.BuiltinOperator, builtin.op.removeprefix("tfl.").replace(".", "_").upper()) == builtin.code
        )
    for union, litert_class in (("Options", litert.BuiltinOptions), ("Options2", litert.BuiltinOptions2)):
        for tag, table in enumerate(schema.UNIONS[union], 1):
            assert getattr(litert_class, f"{table}Options") == tag


@pytest.mark.parametrize("table", schema.TABLES)
def test_fields_equal_litert(table):
    names = {
        "bool": "Bool",
        "i8": "Int8",
        "i32": "Int32",
        "u32": "Uint32",
        "i64": "Int64",
        "u64": "Uint64",
        "f32": "Float32",
    }
    prefix = f"{table}Options" if hasattr(litert, f"{table}Options") else table
    for field in schema.TABLES[table]:
        getattr(litert, f"{prefix}Add{field.name.title().replace('_', '')}")(builder := mock.Mock(), 0)
        stored = schema.ENUMS[field.kind].number if field.kind in schema.ENUMS else field.kind
        method = getattr(builder, f"Prepend{names.get(stored, 'UOffsetTRelative')}Slot")
        method.assert_called_once_with(field.slot + (field.kind in schema.UNIONS), 0, field.default)


# Fields that the reader ignores: hints, tool metadata, and data that only unsupported tensors reference.
IGNORED_FIELDS = """debug_metadata_index metadata_buffer external_buffers external_buffer_groups variant_tensors min max
    mutating_variable_inputs custom_options_format composite_attributes_format precision_config indices_are_sorted
    unique_indices"""


@pytest.mark.parametrize("table", schema.TABLES)
def test_every_field_is_read_or_explicitly_ignored(table):
    """A field that a later LiteRT adds may change what an op computes."""
    litert_class = getattr(litert, f"{table}OptionsT", None) or getattr(litert, f"{table}T")
    fields = schema.TABLES[table]
    known_names = [field.name + suffix for field in fields for suffix in ("", "_type")] + IGNORED_FIELDS.split()
    assert {name.lower() for name in vars(litert_class())} <= {name.replace("_", "") for name in known_names}


def test_constants_are_views_even_if_unaligned():
    graph, y = build_add_graph()
    data = memoryview(b"\0" + graph.build([y]))[1:]
    (weights,) = read_constants(data)
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8))
    np.testing.assert_array_equal(*run_evaluator(data, [[WEIGHTS]])[0], 2 * WEIGHTS)


def test_buffer_after_the_flatbuffer():
    graph, y = build_add_graph()
    graph.model.buffers[1] = create_table(litert.BufferT, offset=4096, size=WEIGHTS.nbytes)
    content = graph.build([y]).ljust(4096, b"\0") + WEIGHTS.tobytes()
    check_against_litert(content)
    with pytest.raises(ModelError, match="out of bounds"):
        read_model(content[:-1])


def test_deprecated_opcode_metadata_and_appended_zip():
    graph = Graph()
    y = graph.op("TANH", [graph.input((2,))])
    graph.model.operatorCodes[0].builtinCode = 0
    graph.model.buffers.append(create_table(litert.BufferT, data=list(b"1.5")))
    graph.model.metadata = [create_table(litert.MetadataT, name="version", buffer=1)]
    file = io.BytesIO(model := graph.build([y]))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat")
    check_against_litert(file.getvalue())
    module = read_model(file.getvalue())
    assert (module["tfl.metadata"], model + module["tfl.appendix"]) == ({"version": b"1.5"}, file.getvalue())


def test_names_are_distinct_and_follow_the_signature():
    graph, y = build_add_graph()
    graph.add_signature("serve", {"x": 0}, {"b": y, "a": y})
    assert [
        (func.get_input_names(f), func.get_output_names(f))
        for f in func.get_entry_points(read_model(graph.build([y]))).values()
    ] == [(("x",), ("b", "a"))]
    graph, y = build_add_graph()
    assert func.get_output_names(func.get_entry_points(read_model(graph.build([y, y])))["main"]) == ("t0_2", "t0_2_1")


@pytest.mark.parametrize("keys", [("supported", "external"), ("external", "supported")])
def test_unsupported_tensor_fails_only_its_signature(keys):
    first = Graph()
    for key, graph in zip(keys, (first, first.add_subgraph()), strict=True):
        x, weights = graph.input((2, 3)), graph.constant(WEIGHTS)
        graph.graph.tensors[weights].externalBuffer = int(key == "external")
        graph.set_outputs([y := graph.op("ADD", [x, weights])])
        graph.add_signature(key, {"x": x}, {"y": y})
    content = first.build([y])
    model = load(content, signature="supported")
    np.testing.assert_array_equal(model({"x": WEIGHTS})["y"], 2 * WEIGHTS)
    with pytest.raises(UnsupportedError, match="another file"):
        model.with_signature("external")({"x": WEIGHTS})
    with pytest.raises(UnsupportedError, match="another file"):
        read_model(content)


def test_int4():
    graph, values = Graph(), np.array([-8, 7, -1], ml_dtypes.int4)
    (actual,) = read_constants(graph.build([graph.op("DEQUANTIZE", [graph.constant(values, scale=0.5)])]))
    assert actual.astype(int).tolist() == [-8, 7, -1]


def test_block_sparse_weights():
    def create_level(size=0, segments=(), indices=()):
        lists = {"array_segments": segments, "array_indices": indices} if segments else {}
        fields = {name: create_table(litert.Uint8VectorT, values=values) for name, values in lists.items()}
        tags = {f"{name}_type": litert.SparseIndexVector.Uint8Vector for name in lists}
        return create_table(litert.DimensionMetadataT, format=int(bool(segments)), dense_size=size, **fields, **tags)

    graph = Graph()
    stored = graph.constant(np.arange(1, 13, dtype=np.float32))
    levels = [create_level(2), create_level(0, [0, 2, 3], [0, 2, 1]), create_level(2), create_level(2)]
    sparsity = create_table(
        litert.SparsityParametersT, traversal_order=[0, 1, 2, 3], block_map=[0, 1], dim_metadata=levels
    )
    graph.graph.tensors[stored].shape, graph.graph.tensors[stored].sparsity = [4, 6], sparsity
    check_against_litert(graph.build([graph.op("ADD", [graph.input((4, 6)), graph.op("DENSIFY", [stored])])]))


def test_recursive_subgraph_is_rejected():
    graph = Graph()
    x = graph.input((1,), bool)
    with pytest.raises(UnsupportedError, match="recursive"):
        read_model(graph.build([graph.op("IF", [x, x], Spec(bool))]))


def test_shared_tables_cannot_amplify_the_decoded_size():
    builder = flatbuffers.Builder()

    def build_repeated_vector(table):
        builder.StartVector(4, 3000, 4)
        for _ in range(3000):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    def build_table(slot, vector):
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return builder.EndObject()

    tensor = build_table(0, builder.CreateNumpyVector(np.ones(3000, np.int32)))
    builder.Finish(build_table(2, build_repeated_vector(build_table(0, build_repeated_vector(tensor)))), b"TFL3")
    with pytest.raises(ModelError, match="overlap"):
        read_model(bytes(builder.Output()))


def test_corrupt_files_compile_or_are_rejected():
    contents = [RandomGraph(seed).content for seed in range(15)]
    assert {can_compile(corrupt_model(content, seed)) for content in contents for seed in range(12)} == {False, True}
