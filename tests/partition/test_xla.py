import pickle
import sys

import numpy as np
import pytest
from support.modules import build_module
from support.paths import SHARED

import tensorkiln
from tensorkiln import evaluate
from tensorkiln.cli.inputs import get_inputs
from tensorkiln.compiler import placement
from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.engine import Engine
from tensorkiln.formats.mlir.parser import parse_module
from tensorkiln.formats.mlir.printer import print_op
from tensorkiln.ir import build_value, create_op, insert_into
from tensorkiln.ir.types import I8, I32
from tensorkiln.loader.executable import Executable

jax = pytest.importorskip("jax")
jnp = jax.numpy
rng = np.random.default_rng(0)


def assign_devices(module, device):
    engine = Engine(module)
    return placement.assign_devices(module, device, 1, engine.shared, engine.build_executable)


def sample_floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def sample_integers(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def export_from_jax(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text().encode()


SHIFTS, MULTIPLIERS = np.arange(-31, 9, dtype=np.int32), sample_integers(np.int32, 40) & 0x7FFFFFFF
TABLE, WEIGHTS, KERNEL = (
    sample_integers(np.int16, 256),
    sample_integers(np.int8, 40, 7),
    sample_integers(np.int8, 3, 40, 5),
)
EXACT = {
    "requantize twice rounded": (
        lambda x: hlo.requantize(x >> 9, MULTIPLIERS, SHIFTS),
        sample_integers(np.int32, 99, 40),
    ),
    "requantize once rounded": (
        lambda x: hlo.requantize(x >> 9, MULTIPLIERS, SHIFTS, "single"),
        sample_integers(np.int32, 99, 40),
    ),
    "multiply_high": (lambda x: build_value("tk.multiply_high", x, ~x), sample_integers(np.int32, 99)),
    "lookup": (lambda x: hlo.lookup(x, TABLE), sample_integers(np.int8, 9, 40)),
    "dot": (
        lambda x: hlo.dot(x, hlo.constant(WEIGHTS), ([1], [0]), result_element=I32, zero_points=(-3, 0)),
        sample_integers(np.int8, 9, 40),
    ),
    "convolution": (
        lambda x: hlo.convolution(x, hlo.constant(KERNEL), I32, (7, 1), padding=((1, 2),)),
        sample_integers(np.int8, 2, 9, 40),
    ),
    "division": (lambda x: x / 0.3, sample_floats(999)),
    "64 bits": (lambda x: x + 1, sample_integers(np.int64, 9)),
    "saturation": (lambda x: hlo.convert(x, I8), np.float32([np.nan, 1e9, -np.inf, -1.9])),
    "NaN in maximum": (lambda x: hlo.maximum(x, 0), np.float32([np.nan, -1, 1])),
}


@pytest.mark.parametrize("name", EXACT)
def test_xla_is_bit_exact(name):
    body, x = EXACT[name]
    module = build_module(body, x)
    (expected,) = evaluate.call_function(module.body.first, [x])
    (row,) = placement.explain_placement(placement.plan_placement(module, "xla:cpu", 1, 1))
    assert row["device"] == "xla:cpu:0"
    (actual,) = assign_devices(module, "xla:cpu")([x])
    np.testing.assert_array_equal(actual, expected, strict=True)


def create_accumulator_model():
    def build_body(x):
        hlo.check(x >= 0, "x is negative")
        total = build_value("tk.read_state", type=x.type, name="total") + x * x
        create_op("tk.write_state", [total], attributes={"name": "total"})
        return total + 1

    module = build_module(build_body, np.zeros(2, np.float32))
    with insert_into(module.body):
        create_op("tk.state", attributes={"name": "total", "initial": np.float32([0, 10])})
    return print_op(module).encode()


def test_state_and_checks_are_assigned_to_the_host():
    model, x = tensorkiln.load(create_accumulator_model(), device="xla"), np.float32([1, 2])
    assert [model(x)["output_0"].tolist() for _ in range(2)] == [[2, 15], [3, 19]]
    with pytest.raises(tensorkiln.InputError, match="x is negative"):
        model(-x)
    assert pickle.loads(pickle.dumps(model))(x)["output_0"].tolist() == [4, 23]
    model.reset()
    assert model(x)["output_0"].tolist() == [2, 15]


def test_auto_does_not_partition_a_small_model():
    module = build_module(lambda x: x * x, sample_floats(4))
    assert (
        "no part of it is faster"
        in placement.explain_placement(placement.plan_placement(module, "auto", 1, 1))[0]["reason"]
    )
    assert isinstance(assign_devices(module, "auto"), Executable)


W, FILTER, EMBEDDINGS = sample_floats(4, 4), sample_floats(3, 4, 4), sample_floats(10, 4)


def apply_rnn(x):
    def apply_cell(state, row):
        return (jnp.tanh(state @ W + row),) * 2

    return jax.lax.scan(apply_cell, jnp.zeros((len(x), 4)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


INDEPENDENT = {
    "dense": lambda x: jax.nn.softmax(x.reshape(-1, 4) @ W + W[0]).reshape(len(x), -1),
    "convolution": lambda x: jax.lax.conv_general_dilated(
        x, FILTER, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "attention": lambda x: jnp.einsum("btc,bsc->bts", x, x)[:, 1:, ::-1],
    "rows last": lambda x: jnp.concatenate([x.T, jnp.ones_like(x.T)], 1).max(0),
    "embedding": lambda x: jnp.take(EMBEDDINGS, jnp.argsort(x[..., 0]), 0, mode="clip"),
    "recurrent": apply_rnn,
}
DEPENDENT = {
    "mean": lambda x: x - x.mean(0),
    "pairs": lambda x: x[:, 0] @ x[:, 0].T,
    "reversed": lambda x: x[::-1],
    "first row": lambda x: x + x[0],
    "row index": lambda x: x[:, 0, 0] + jnp.arange(len(x)),
    "constant per row": lambda x: x[:, 0] * EMBEDDINGS[:5],
    "regrouped": lambda x: x.reshape(3, 5, 4).sum(0),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_replicas_split_an_uneven_batch(name):
    x = sample_floats(5, 3, 4)
    model = tensorkiln.load(export_from_jax(INDEPENDENT[name], x), device="xla:cpu", replicas=2)
    np.testing.assert_allclose(model(x)["output_0"], INDEPENDENT[name](x), 1e-5, 1e-5)


def test_each_replica_has_a_device_and_a_shard():
    plan = placement.plan_placement(build_module(lambda x: x * x, sample_floats(5, 3)), "xla:cpu", 2, 1)
    assert len(set(plan.devices)) == 2
    assert func.get_functions(plan.module)["main"].body.arguments[0].shape == (3, 3)


@pytest.mark.parametrize("name", DEPENDENT)
def test_replicas_reject_dependent_rows(name):
    with pytest.raises(tensorkiln.UnsupportedError, match="independent rows"):
        tensorkiln.load(export_from_jax(DEPENDENT[name], sample_floats(5, 3, 4)), device="xla:cpu", replicas=2)


def test_replicas_reject_state():
    with pytest.raises(tensorkiln.UnsupportedError, match="carries state"):
        tensorkiln.load(create_accumulator_model(), device="xla:cpu", replicas=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "choose from cpu, auto, xla"),
        ({"device": "xla:tpu"}, "no tpu device"),
        ({"device": "xla:cpu", "replicas": 999}, "999 replicas need 999 XLA devices"),
        ({"replicas": 0}, "positive integer"),
    ],
)
def test_an_unavailable_device_is_reported(options, message):
    with pytest.raises(tensorkiln.InputError, match=message):
        tensorkiln.load(create_accumulator_model(), **options)


def test_without_jax_the_error_names_the_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(tensorkiln.UnsupportedError, match=r'pip install "\.\[xla\]"'):
        tensorkiln.load(create_accumulator_model(), device="xla")
    assert tensorkiln.load(create_accumulator_model(), device="auto")(np.float32([0, 0]))["output_0"].tolist() == [
        1,
        11,
    ]


def test_stablehlo_text_round_trips_with_jax():
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context

    def apply_all_ops(x):
        results = [function(x) for function in (*INDEPENDENT.values(), *DEPENDENT.values())]
        results += [jnp.fft.rfft(x).real, x.at[jnp.array([1, 3])].add(1.0), jax.lax.top_k(x, 2)[0], jnp.cumsum(x, 1)]
        results += [jax.lax.cond(x.sum() > 0, jnp.sin, jax.lax.erf, x), jnp.pad(x, 1), jnp.clip(x, 0, 1)]
        return results

    x = sample_floats(5, 3, 4)
    text = jax.jit(apply_all_ops).lower(x).as_text(debug_info=True)
    for actual, expected in zip(tensorkiln.load(text.encode())(x).values(), jax.jit(apply_all_ops)(x), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
    with make_ir_context():
        assert str(ir.Module.parse(print_op(parse_module(text), locations=True))).count("stablehlo.") == str(
            ir.Module.parse(text)
        ).count("stablehlo.")


@pytest.mark.parametrize(("name", "tolerance"), [("face_detection_short_f16", 1e-3), ("mnist_lstm_int8", 0)])
def test_trained_models_match_the_cpu_backend(name, tolerance):
    if not (path := SHARED / f"models/tflite/{name}.tflite").exists():
        pytest.skip("needs the shared models")
    cpu_model, xla_model = tensorkiln.load(path), tensorkiln.load(path, device="xla")
    arrays = get_inputs(cpu_model, (), 0)
    for actual, expected in zip(xla_model(*arrays).values(), cpu_model(*arrays).values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)
