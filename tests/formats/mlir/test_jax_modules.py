"""The files that JAX writes: bytecode, `jax.export`'s flatbuffer, and jax2tf's SavedModels."""

import random

import numpy as np
import pytest

import tensorkiln
from tensorkiln.formats.mlir import reader
from tensorkiln.formats.mlir.printer import print_op

jax = pytest.importorskip("jax")
stablehlo = pytest.importorskip("jaxlib.mlir.dialects.stablehlo")
jnp, lax = jax.numpy, jax.lax

GENERATOR = np.random.default_rng(0)
WEIGHTS = [GENERATOR.normal(size=shape).astype(np.float32) for shape in ((3, 3, 2, 16), (16, 40))]
IMAGES = GENERATOR.normal(size=(3, 6, 6, 2)).astype(np.float32)


def classify_images(weights, images):
    features = lax.conv_general_dilated(images, weights[0], (1, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    pooled = lax.reduce_window(features, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    logits = lax.platform_dependent(pooled.mean((1, 2)) @ weights[1], cpu=jnp.tanh, default=jnp.sin)
    return {"best": jnp.argsort(logits)[:, -3:], "scores": jax.nn.softmax(logits) / images.shape[0]}


def assert_classifies(model, images):
    for actual, expected in zip(
        model(images).values(), jax.jit(classify_images)(WEIGHTS, images).values(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-4)


def export_classifier(**options):
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 6, 2"), np.float32)
    return jax.export.export(jax.jit(lambda images: classify_images(WEIGHTS, images)), **options)(images)


def encode_bytecode(text, version=None):
    return stablehlo.serialize_portable_artifact_str(text, version or stablehlo.get_current_version())


def test_a_serialized_export_preserves_weights_and_selects_the_cpu(tmp_path):
    pytest.importorskip("flatbuffers")
    (path := tmp_path / "classifier").write_bytes(export_classifier(platforms=("tpu", "cpu")).serialize())
    model = tensorkiln.load(path)
    assert_classifies(model, IMAGES)
    assert_classifies(model, IMAGES[:1])


def test_a_composite_with_a_region_runs_as_its_decomposition():
    x = IMAGES[0, ..., 0]
    exported = jax.export.export(jax.jit(lambda x: jnp.cumsum(x, 1)), platforms=["cuda"])(x)
    for content in (exported.mlir_module().encode(), exported.mlir_module_serialized):
        np.testing.assert_allclose(tensorkiln.load(content)(x)["output_0"], x.cumsum(1), atol=1e-5)


def test_an_uninitialized_buffer_of_a_tpu_export():
    x = np.float32([1, 2])
    exported = jax.export.export(jax.jit(lambda x: jnp.empty(3).at[1:].set(x)), platforms=["tpu"])(x)
    assert "AllocateBuffer" in exported.mlir_module()
    assert tensorkiln.load(exported.mlir_module_serialized)(x)["output_0"][1:].tolist() == [1, 2]


def test_the_xla_device_runs_a_module_from_bytecode():
    assert_classifies(tensorkiln.load(export_classifier().mlir_module_serialized, device="xla"), IMAGES)


def test_inputs_are_named_by_their_index_among_all_arguments():
    pytest.importorskip("flatbuffers")
    x = np.float32([1, 2])
    model = tensorkiln.load(jax.export.export(jax.jit(lambda a, unused, c: a - c))(x, x, x).serialize())
    assert model(arg2=x, arg0=3 * x)["output_0"].tolist() == [2, 4]


def test_hoisted_constants_are_an_error_that_suggests_jax_export():
    text = jax.jit(lambda images: classify_images(WEIGHTS, images)).lower(IMAGES).as_text()
    with pytest.raises(tensorkiln.ModelError, match=r"2 constants .* `jax\.const` .*jax\.export\.export"):
        tensorkiln.load(text.encode())


# These cover the older versions of the container, and each version of gather, scatter and dot_general.
@pytest.mark.parametrize("version", ["0.9.0", "0.10.0", "0.12.0", "0.14.0", "0.15.0", "1.8.0", None])
def test_each_version_of_bytecode(version):
    @jax.jit
    def run_indexed_loop(x):
        indices = jnp.argsort(x[0])
        return lax.fori_loop(0, 3, lambda index, y: jnp.tanh(y @ x) + index, x[indices].at[indices[:2]].add(1))

    x = IMAGES[0, :, :, 0]
    model = tensorkiln.load(encode_bytecode(run_indexed_loop.lower(x).as_text(), version))
    np.testing.assert_allclose(model(x)["output_0"], run_indexed_loop(x), 1e-4)


def test_types_and_constants_equal_those_of_the_text():
    elements = """i1 i2 ui2 i4 ui4 i8 ui8 i16 ui16 i32 ui32 i64 ui64 bf16 f16 f32 f64 complex<f64> f8E4M3FN f8E5M2
        f8E4M3FNUZ f8E3M4 f8E8M0FNU !quant.uniform<u8:f32,0.5:3> !quant.uniform<i8<-127:127>:f32:0,{0.5:1,0.25:-2}>"""
    constants = {"4xi1": "true", "20xi1": "true", "3xi1": "[true, false, true]", "2xi4": "[-8, 7]", "5xbf16": "1.5"}
    arguments = ", ".join(f"%a{index}: tensor<2x?x{element}>" for index, element in enumerate(elements.split()))
    body = "\n".join(
        f"%c{type} = stablehlo.constant dense<{value}> : tensor<{type}>" for type, value in constants.items()
    )
    text = f"func.func public @main({arguments}, %t: tuple<tensor<f32>>) {{ {body} return }}"
    actual, expected = (
        reader.read_model(content, "f").body.first for content in (encode_bytecode(text), text.encode())
    )
    assert actual["function_type"] == expected["function_type"]
    assert sorted(map(print_op, list(actual.body)[:-1])) == sorted(map(print_op, list(expected.body)[:-1]))


@pytest.mark.parametrize("is_text", [True, False])
def test_sharding_annotations_are_ignored(is_text):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    sharding, x = jax.NamedSharding(mesh, jax.P("rows")), IMAGES[0]
    function = jax.jit(lambda x: lax.with_sharding_constraint(x * 2, sharding) + 1, in_shardings=sharding)
    content = function.lower(x).as_text().encode() if is_text else jax.export.export(function)(x).mlir_module_serialized
    assert b"sharding_constraint" in content
    np.testing.assert_allclose(tensorkiln.load(content)(x)["output_0"], x * 2 + 1, 1e-6)


def test_bytecode_that_is_not_portable_is_rejected():
    module = jax.jit(jnp.sin).lower(1.0).compiler_ir()
    with pytest.raises(tensorkiln.UnsupportedError, match="portable artifact"):
        tensorkiln.load(jax.interpreters.mlir.module_to_bytecode(module))


def test_corrupt_bytecode_raises_only_model_errors():
    small_weights = [WEIGHTS[0][..., :1], WEIGHTS[1][:1, :3]]
    content = encode_bytecode(jax.jit(lambda images: classify_images(small_weights, images)).lower(IMAGES).as_text())
    generator, error_count = random.Random(0), 0
    for _ in range(300):
        corrupted = bytearray(content)
        for _ in range(generator.choice((1, 1, 3))):
            corrupted[generator.randrange(4, len(content))] = generator.randrange(256)
        try:
            reader.read_model(bytes(corrupted), "f")
        except tensorkiln.ModelError:
            error_count += 1
    assert error_count > 100


@pytest.mark.filterwarnings("ignore::DeprecationWarning:gast")
@pytest.mark.parametrize(
    ("has_variables", "batch_size", "options"),
    [
        (False, 3, {"with_gradient": False}),
        (True, None, {"with_gradient": True}),
        (True, 3, {"with_gradient": False, "native_serialization_platforms": ("tpu", "cuda", "cpu")}),
    ],
)
def test_saved_model(has_variables, batch_size, options, tmp_path):
    tf, jax2tf = pytest.importorskip("tensorflow"), pytest.importorskip("jax.experimental.jax2tf")
    module = tf.Module()
    module.weights = [tf.Variable(array) for array in WEIGHTS if has_variables]
    converted = jax2tf.convert(
        lambda variables, images: classify_images(variables or WEIGHTS, images),
        polymorphic_shapes=[None, None if batch_size else "batch, ..."],
        **options,
    )
    signature = [tf.TensorSpec([batch_size, 6, 6, 2])]
    module.serve = tf.function(lambda images: converted(list(module.weights), images), signature, autograph=False)
    tf.saved_model.save(module, tmp_path, module.serve)
    model = tensorkiln.load(tmp_path)
    for images in [IMAGES] if batch_size else [IMAGES, IMAGES[:1]]:
        assert_classifies(model, images)
