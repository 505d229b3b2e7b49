import random
import re

import ml_dtypes
import numpy as np
import pytest
from support.paths import TESTS

import tensorkiln
from tensorkiln.dialects import func
from tensorkiln.formats.mlir import reader
from tensorkiln.formats.mlir.attribute_printer import print_attribute
from tensorkiln.formats.mlir.parser import parse_module
from tensorkiln.formats.mlir.printer import print_op
from tensorkiln.formats.mlir.scanner import ParseError
from tensorkiln.ir import Symbol
from tensorkiln.ir.types import F32, SCALARS, Opaque, Tensor

SAMPLES = TESTS / "formats/mlir/text"


def parse_attribute(text):
    return parse_module(f'"test.op"() {{a = {text}}} : () -> ()').body.first["a"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3 : i32", 3),
        ("-1 : i64", -1),
        ("5.000000e-01 : f32", 0.5),
        ("0xFF800000 : f32", -np.inf),
        ("true", True),
        (r'"a\0A\22\C3\A9"', 'a\n"é'),
        ('[1, "two", [3 : i8]]', (1, "two", (3,))),
        ("array<i32: 1, -2>", (1, -2)),
        ("array<i1: true, false>", (True, False)),
        ("array<f32: 1.500000e+00>", (1.5,)),
        ("array<i64>", ()),
        ('{"a b" = @"f g"}', {"a b": Symbol("f g")}),
        ("#tf_type.shape<1x?>", (1, None)),
        ("#tf_type.shape<>", ()),
        ("#tf_type.shape<*>", None),
        ("#tfl<mirror_pad_attr REFLECT>", "REFLECT"),
        ("!tf_type.resource<tensor<*xf32>>", Opaque("!tf_type.resource", (Tensor(None, F32),))),
    ],
)
def test_an_attribute_parses_to_a_python_value_and_round_trips(text, value):
    assert parse_attribute(text) == value
    assert print_attribute(parse_attribute(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "#tf_type.func<@f, {flag, n = 1 : i32}>",
        "@outer::@inner",
        "affine_map<(d0) -> (d0 + 1)>",
        "dense<1.0> : tensor<2xf8E4M3FN>",
        'dense<[["a"], ["0x"]]> : tensor<2x1x!tf_type.string>',
        "dense<> : tensor<0x3xf32>",
        "dense_resource<__elided__> : tensor<9xf32>",
        "(vector<4xf32>, vector<2x2xi3>) -> ((i1) -> ())",
        "!quant.uniform<u8:f32, 5.0e-01:128>",
        "!quant.uniform<i4:f16:{0:1, 1:32}, {{1.0e+00,2.0e+00}}>",
        "!quant.any<i8:f32>",
        'loc(fused["a", "b"("file":1:2)])',
    ],
)
def test_attribute_text_round_trips(text):
    assert print_attribute(parse_attribute(text)) == text


@pytest.mark.parametrize("size", [7, 300], ids=["listed", "hex"])
@pytest.mark.parametrize("element", SCALARS.values(), ids=str)
def test_constants_round_trip_bit_exactly(element, size):
    random_bytes = np.random.default_rng(0).integers(0, 1 << min(element.bits, 8), size * element.size, np.uint8)
    array = random_bytes.view(element.dtype)
    if element.is_float:
        array[:4] = np.nan, -np.inf, -0.0, ml_dtypes.finfo(element.dtype).smallest_subnormal
    reparsed = parse_attribute(print_attribute(array))
    assert (reparsed.dtype, reparsed.tobytes()) == (array.dtype, array.tobytes())


def test_a_splat_is_not_materialized():
    text = "dense<1.000000e+00> : tensor<1000000x1000000xf32>"
    assert parse_attribute(text).strides == (0, 0)
    assert print_attribute(parse_attribute(text)) == text


def test_booleans_in_hex_may_be_packed():
    assert parse_attribute('dense<"0x0501"> : tensor<9xi1>').tolist() == [1, 0, 1, 0, 0, 0, 0, 0, 1]


def test_an_opaque_attribute_is_not_convertible_to_an_array():
    with pytest.raises(tensorkiln.UnsupportedError):
        np.asarray(parse_attribute("dense_resource<__elided__> : tensor<9xf32>"))


def test_locations_may_be_defined_last():
    text = """
        "a.b"() : () -> () loc(#named)
        "a.b"() : () -> () loc(fused<"why">[#named, callsite("callee.py":3:4 to :9 at #file)])
        "a.b"() : () -> () loc(unknown)
        #file = loc("model.py":1:2)
        #named = loc("dense/add"(#file))"""
    module = parse_module(text, "m.mlir")
    assert [str(op.location) for op in module.body] == ["dense/add", "dense/add + callee.py:3:4", "m.mlir:4:9"]
    printed = print_op(module, locations=True)
    assert print_op(parse_module(printed), locations=True) == printed


def test_an_error_reports_its_line_and_column():
    with pytest.raises(ParseError) as caught:
        parse_module("func.func @f(\n\t%x: tensr<f32>)", "m.mlir")
    assert str(caught.value) == "m.mlir:2:6: expected a type\n %x: tensr<f32>)\n     ^"


def format_nested_regions(depth):
    return '"a.b"() ({' * depth + "}) : () -> ()" * depth


def test_nesting_has_a_limit():
    assert print_op(parse_module(format_nested_regions(198))).count('"a.b"') == 198
    chain = "#a0 = 1\n" + "".join(f"#a{n + 1} = [#a{n}]\n" for n in range(300))
    for text in (format_nested_regions(5000), "#a = " + "[" * 5000, "!a = " + "tuple<" * 5000, chain):
        with pytest.raises(ParseError, match="nests more than 200"):
            parse_module(text)


def test_alias_expansion_is_limited():
    with pytest.raises(ParseError, match="alias expansion exceeds"):
        parse_module("#a0 = 1\n" + "".join(f"#a{n + 1} = [#a{n}, #a{n}]\n" for n in range(100)))


@pytest.mark.parametrize(
    ("argument", "function", "names"),
    [
        ("", "", ("arg0",)),
        ("", 'attributes {tf.entry_function = {inputs = "x:0", outputs = "y"}}', ("x:0",)),
        ("", 'attributes {tf.entry_function = {inputs = "too,many"}}', ("arg0",)),
        ('{tf_saved_model.index_path = ["image"]}', 'attributes {tf.entry_function = {inputs = "x"}}', ("image",)),
    ],
)
def test_input_names_are_read_from_tensorflow_attributes(argument, function, names):
    module = reader.read_model(f"func.func @main(%x: i1 {argument}) {function} {{ return }}".encode(), "m.mlir")
    assert func.get_input_names(module.body.first) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"func.func @main() { %0 = arith.constant 1 }", "must end with a return"),
        (b"func.func @main() { cf.br ^end ^end: return }", "several blocks"),
        (b'func.func @main(%p: tensor<i32>) { "stablehlo.map"(%p) ({}) : (tensor<i32>) -> () return }', "a return"),
        (b"func.func @main()", "no public function"),
        (b"func.func private @f() func.func @main() { call @f() : () -> () return }", "@f"),
        (b"ML\xefR\x01", "bytecode"),
    ],
)
def test_a_module_that_cannot_run_is_rejected(text, message):
    with pytest.raises(tensorkiln.Error, match=message):
        tensorkiln.load(text)


def mutate_text(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.choice((1, 1, 2, 4))):
        index = rng.randrange(len(tokens))
        edge_token = rng.choice(("0", "-1", "9" * 19, "1.5", "é", '"', "{}", "[]", "()", "?", "i1", "@f", "unit", "%0"))
        tokens[index : index + rng.choice((0, 1, 1, 1, 3, 12))] = [rng.choice(("", edge_token, rng.choice(tokens)))]
    return "".join(tokens)


def check_round_trip_or_error(text):
    try:
        module = parse_module(text)
    except ParseError as error:
        assert error.location.line >= 1
        return
    printed = print_op(module)
    assert print_op(parse_module(printed)) == printed


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_mutated_text_parses_or_raises_an_error_with_a_location(path):
    rng = random.Random(0)
    cases = [re.sub(r"//.*", "", case) for case in path.read_text().split("// -----")]
    for _ in range(1000):
        check_round_trip_or_error(mutate_text(rng.choice(cases), rng))
