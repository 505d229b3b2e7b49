"""Programs that JAX exports: the evaluator, and then native code, against XLA."""

import numpy as np
import pytest
from support.compiling import run_passes
from support.hlo import expand_and_evaluate

import tensorkiln
from tensorkiln.formats.mlir.parser import parse_module

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def compute_attention(x, y):
    heads = x.reshape(6, 2, 4)
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", heads, y.reshape(6, 2, 4)))
    return jax.nn.gelu(jax.nn.standardize(jnp.einsum("hqk,khd->qhd", weights, heads)), approximate=False)


def compute_convolution(x, y):
    image, kernel = x.reshape(1, 4, 4, 3), y.reshape(4, 2, 3, 2)
    return lax.conv_general_dilated(image, kernel, (2, 1), ((1, 2), (-1, 1)), (1, 2), (2, 1), feature_group_count=2)


def compute_pooling_gradient(x, y):
    return jax.grad(lambda x: (lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (1, 2), "SAME") * y[:, :4]).sum())(x)


def run_indexing_ops(x, y):
    indices = jnp.argsort(y, 1)
    return jnp.take_along_axis(x, indices, 1), x.at[indices[0, :3]].add(y[:3]), lax.top_k(x, 3)[1], jnp.argmin(x, 0)


def run_integer_ops(x, y):
    a, b = (x * 1e9).astype(jnp.int32), (y * 3).astype(jnp.int32)
    return lax.div(a, b), lax.rem(a, b), lax.shift_right_logical(a, b), lax.clz(a), a.view(jnp.uint8), a * a


def run_control_flow(x, y):
    last, sums = lax.scan(lambda h, row: (jnp.tanh(h + row), h.sum()), x[0], y)
    return lax.switch(jnp.argmax(last), [jnp.sin, jnp.cos, jnp.exp], sums), lax.cumsum(x, 1, reverse=True)


def compute_ffts(x, y):
    return jnp.abs(jnp.fft.rfft(x.ravel() * y.ravel())), jnp.fft.irfft2(x + 1j * y), jnp.fft.fft(x, axis=0)


def solve_with_cholesky(x, y):
    factor = jnp.linalg.cholesky(x @ x.T + jnp.eye(6))
    return jax.scipy.linalg.cho_solve((factor, True), y), jnp.linalg.cholesky(-x @ x.T)


def compute_factorizations(x, y):
    z = (x + 1j * y).reshape(2, 6, 4)
    return (
        jnp.linalg.solve(x[:, :6] + 4 * jnp.eye(6)[::-1], y),
        [jax.scipy.linalg.lu_factor(a) for a in (x.at[:, 1].set(0), z)],
        [jnp.linalg.qr(a, "complete") for a in (x.at[1:, 0].set(0), z)],
    )


def generate_random_numbers(x, y):
    seed = (x[0, :4] * 1e6).astype(jnp.int32).astype(jnp.uint32)
    state, bits = lax.rng_bit_generator(seed, (10,), algorithm=lax.RandomAlgorithm.RNG_PHILOX)
    return jax.random.normal(jax.random.key(seed[0]), (20,)), state, bits


@pytest.mark.parametrize(
    "function",
    [
        compute_attention,
        compute_convolution,
        compute_pooling_gradient,
        run_indexing_ops,
        run_integer_ops,
        run_control_flow,
        compute_ffts,
        solve_with_cholesky,
        compute_factorizations,
        generate_random_numbers,
    ],
)
def test_export(function, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
    lowered = jax.jit(function, keep_unused=True).lower(x, y)
    expected_results = jax.tree.leaves(lowered.compile()(x, y))
    module = parse_module(lowered.as_text(), "exported.mlir")
    run_passes(module, ["inline"])
    (path := tmp_path / "exported.mlir").write_text(lowered.as_text())
    for results in (expand_and_evaluate(module, x, y), tensorkiln.load(path)(x, y).values()):
        for actual, expected in zip(results, map(np.asarray, expected_results), strict=True):
            tolerance = 2e-5 if expected.dtype.kind in "fc" else 0
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def run_shape_arithmetic(x):
    return jnp.concatenate([x, x[:1] * jnp.arange(x.shape[0])[:, None]]).reshape(-1) / x.shape[0]


def run_dynamic_custom_calls(x):
    return (
        lax.reduce_window(x, -jnp.inf, lax.max, (3, 1), (2, 1), "SAME"),
        jnp.cumsum(x, 0),
        lax.top_k(x.T, x.shape[0]),
        lax.approx_min_k(x, 2),
        jax.random.bits(jax.random.key(1, impl="rbg"), x.shape) >> 20,
        jnp.linalg.inv(jnp.eye(3) * 9 + x[:, None]),
    )


@pytest.mark.parametrize("function", [run_shape_arithmetic, run_dynamic_custom_calls])
def test_export_with_dynamic_shapes(function):
    model = load_with_dynamic_rows(function)
    for rows in (2, 5):
        x = np.random.default_rng(rows).normal(size=(rows, 3)).astype(np.float32)
        for actual, expected in zip(model(x).values(), jax.tree.leaves(jax.jit(function)(x)), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-6, 1e-7)


def test_the_error_names_an_unknown_call_with_dynamic_shapes():
    with pytest.raises(tensorkiln.UnsupportedError, match="lapack_sgeev"):
        load_with_dynamic_rows(lambda x: jnp.linalg.eigvals(x @ x.T))(np.ones((2, 3), np.float32))


def load_with_dynamic_rows(function):
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    return tensorkiln.load(jax.export.export(jax.jit(function))(argument).mlir_module().encode())
