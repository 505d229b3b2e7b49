"""A sample of jax.nn, jax.numpy, jax.random and jax.scipy.special, through text and through `jax.export`."""

import numpy as np
import pytest

import tensorkiln

jax = pytest.importorskip("jax")
jnp, lax, special = jax.numpy, jax.lax, jax.scipy.special


def apply_each(module, names, *arguments):
    return {name: getattr(module, name)(*arguments) for name in names.split()}


def call_nn(x, unit):
    return apply_each(jax.nn, "celu gelu glu log_sigmoid log_softmax mish selu silu softplus sparse_plus", x)


def call_numpy(x, unit):
    unary = "arccos arcsinh arctanh cosh cumprod exp2 frexp log2 median sinc sort unwrap"
    integers = (x * 1e8).astype(jnp.int32)
    return [
        apply_each(jnp, unary, unit),
        apply_each(jnp, "floor_divide heaviside hypot logaddexp2 nextafter", x, unit),
        [jnp.exp2(x + 1j * unit), jnp.log2(x + 1j * unit), jnp.partition(x, 2), lax.top_k(x, 2, is_stable=False)],
        [lax.mulhi(integers, integers[::-1]), lax.fma(x, unit, x)],
    ]


def call_random(x, unit):
    key = jax.random.key((x[0, 0] * 1000).astype(jnp.int32))
    return [
        apply_each(jax.random, "bits exponential gumbel normal", key, (5,)),
        apply_each(jax.random, "bernoulli categorical permutation", key, unit),
        jax.random.randint(key, (5,), 0, 1000),
    ]


def call_special(x, unit):
    return [
        apply_each(special, "digamma erf erfc gammaln i1e", x),
        apply_each(special, "erfinv logit", unit),
        apply_each(special, "gammainc zeta", unit * 4 + 1, unit),
    ]


SERIALIZERS = {
    "text": lambda function, *arguments: function.lower(*arguments).as_text().encode(),
    "export": lambda function, *arguments: jax.export.export(function)(*arguments).mlir_module_serialized,
}


@pytest.mark.parametrize("serialize", SERIALIZERS.values(), ids=SERIALIZERS)
@pytest.mark.parametrize("function", [call_nn, call_numpy, call_random, call_special])
def test_library_functions(function, serialize, tmp_path):
    random = np.random.default_rng(0)
    x, unit = np.float32([random.normal(size=(3, 4)) * 2, random.uniform(0.05, 0.95, (3, 4))])
    jitted = jax.jit(function, keep_unused=True)
    (path := tmp_path / "model").write_bytes(serialize(jitted, x, unit))
    results = tensorkiln.load(path)(x, unit).values()
    for actual, (name, expected) in zip(results, jax.tree.leaves_with_path(jitted(x, unit)), strict=True):
        tolerance = 2e-5 if expected.dtype.kind in "fc" else 0
        np.testing.assert_allclose(actual, np.asarray(expected), tolerance, tolerance, err_msg=str(name), strict=True)


def make_matrices(shape, dtype):
    """Return a random matrix, one of rank 1, the first scaled by 1e30 and by 1e-30, and a zero matrix."""
    random = np.random.default_rng(0)
    a = random.normal(size=shape) + (1j * random.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)
    return np.array([a, a[:, :1] * a[:1], a * 1e30, a * 1e-30, a * 0], dtype)


def assert_close_per_matrix(actual, expected):
    scale = abs(expected).max(tuple(range(1, expected.ndim)), keepdims=True).clip(1e-35)
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=3e-6)


def assert_orthonormal_columns(q):
    assert_close_per_matrix(q.conj().mT @ q, np.broadcast_to(np.eye(q.shape[-1]), (len(q), *q.shape[-1:] * 2)))


@pytest.mark.parametrize(("size", "dtype", "triangle"), [(1, "f", "L"), (12, "f", "U"), (5, "F", "L")])
def test_eigh(size, dtype, triangle):
    a = make_matrices((size, size), dtype)
    function = jax.jit(lambda a: jnp.linalg.eigh(a, triangle, symmetrize_input=False))
    model = tensorkiln.load(SERIALIZERS["text"](function, a))
    values, vectors = model(a).values()
    expected_values, expected_vectors = np.linalg.eigh(a.astype(complex), triangle)
    assert_close_per_matrix(values, expected_values)
    assert_orthonormal_columns(vectors)
    hermitian = expected_vectors * expected_values[:, None] @ expected_vectors.conj().mT
    assert_close_per_matrix(vectors * values[:, None] @ vectors.conj().mT, hermitian)
    assert all(np.isnan(result).all() for result in model(a * np.nan).values())


@pytest.mark.parametrize(
    ("shape", "dtype", "is_full"), [((3, 1), "f", True), ((9, 6), "f", False), ((3, 5), "F", True)]
)
def test_svd(shape, dtype, is_full):
    a, count = make_matrices(shape, dtype), min(shape)
    function = jax.jit(lambda a: jnp.linalg.svd(a, is_full))
    u, values, v_adjoint = tensorkiln.load(SERIALIZERS["export"](function, a))(a).values()
    expected = np.linalg.svd(a.astype(complex), is_full)
    assert (u.shape, v_adjoint.shape) == (expected.U.shape, expected.Vh.shape)
    assert_close_per_matrix(values, expected.S)
    assert_orthonormal_columns(u)
    assert_orthonormal_columns(v_adjoint.mT)
    assert_close_per_matrix(u[..., :count] * values[:, None] @ v_adjoint[:, :count], a)
