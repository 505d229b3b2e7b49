"""Each decomposition, run by the evaluator, against NumPy, SciPy or the op that it replaces."""

import itertools

import numpy as np
import pytest
from support.arrays import assert_outputs_equal
from support.hlo import (
    build_and_evaluate,
    build_and_expand,
    compute_ulp_distance,
    expand_and_evaluate,
    generate_exact_sample,
    get_main,
)
from support.modules import build_module

import tensorkiln
from tensorkiln.compiler import pass_manager, pass_table
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.ir import Trait, build_value, create_op
from tensorkiln.ir.types import (
    BF16,
    BOOL,
    C64,
    C128,
    F16,
    F32,
    F64,
    I4,
    I8,
    I32,
    U2,
    U4,
    Opaque,
    Tensor,
    make_quantized_type,
)

special = pytest.importorskip("scipy.special")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_arguments(rng, dtype):
    samples = [rng.normal(size=2000) * scale for scale in (1e-8, 0.3, 3, 30)]
    edge_cases = [0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan, 1e30, 1e-30, 0.999999, 710]
    return np.concatenate([*samples, edge_cases]).astype(dtype)


REAL = {
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh, "tan": np.tan,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
}  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", REAL)
def test_real_function(rng, name, dtype):
    with np.errstate(all="ignore"):
        x = generate_arguments(rng, dtype)
        expected = REAL[name](x.astype(np.float64)).astype(dtype)
    (actual,) = build_and_expand(lambda x: hlo.apply_op(f"chlo.{name}", x), x)
    if dtype is np.float32 and name in ("sinh", "cosh"):  # CHLO defines them by exp(x + log(1/2)), which rounds the sum
        np.testing.assert_allclose(actual, expected, 4.1e-6)
    else:
        assert compute_ulp_distance(actual, expected) <= 3


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 1e-13)])
@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("erf", "erf"),
        ("erfc", "erfc"),
        ("erf_inv", "erfinv"),
        ("bessel_i1e", "i1e"),
        ("lgamma", "gammaln"),
        ("digamma", "psi"),
    ],
)
def test_special_function(rng, name, oracle, dtype, tolerance):
    x = generate_arguments(rng, dtype)
    has_zeros_and_poles = name in ("lgamma", "digamma")
    if has_zeros_and_poles:  # SciPy itself loses precision just above a negative integer
        x = x[np.isfinite(x)]
        x = x[(x > 0) | (abs(x - np.round(x)) > 0.01)]
    (actual,) = build_and_expand(lambda x: hlo.apply_op(f"chlo.{name}", x), x)
    expected = getattr(special, oracle)(x.astype(np.float64))
    np.testing.assert_allclose(
        actual, expected, tolerance, 50 * tolerance if has_zeros_and_poles else np.finfo(dtype).tiny
    )


def test_exact_values_of_special_functions():
    x = np.array([1, 2, 0, -3, np.inf], np.float32)
    assert build_and_expand(lambda x: hlo.apply_op("chlo.lgamma", x), x)[0].tolist() == [0, 0, np.inf, np.inf, np.inf]
    x = np.array([-np.inf, -4, 0, 4, 9], np.float32)
    assert build_and_expand(lambda x: hlo.apply_op("chlo.erf", x), x)[0].tolist() == [-1, -1, 0, 1, 1]


def test_zeta_and_polygamma(rng):
    n, x = rng.integers(0, 6, 200).astype(np.float64), rng.uniform(0.1, 30, 200)
    zeta, polygamma = build_and_expand(
        lambda n, x: [hlo.apply_op("chlo.zeta", n + 1.5, x), hlo.apply_op("chlo.polygamma", n, x)], n, x
    )
    np.testing.assert_allclose(zeta, special.zeta(n + 1.5, x), 1e-12)
    np.testing.assert_allclose(polygamma, special.polygamma(n, x), 1e-12)


@pytest.mark.parametrize("element", [F16, F32, F64])
def test_next_after(element):
    x, y = np.array(list(itertools.product([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], repeat=2)), element.dtype).T
    assert_outputs_equal(
        build_and_expand(lambda x, y: hlo.apply_op("chlo.next_after", x, y), x, y), [np.nextafter(x, y)]
    )


def test_broadcasting_op_follows_broadcast_dimensions(rng):
    x, y = generate_exact_sample(rng, (2, 3), F32), generate_exact_sample(rng, (2,), F32)
    (actual,) = build_and_expand(
        lambda x, y: build_value("chlo.broadcast_subtract", x, y, type=x.type, broadcast_dimensions=(0,)), x, y
    )
    np.testing.assert_array_equal(actual, x - y[:, None])


@pytest.mark.parametrize("element", [BF16, F32, I8])
def test_top_k(rng, element):
    x, build_top_k = (
        generate_exact_sample(rng, (3, 40), element),
        lambda x: create_op("chlo.top_k", [x], None, {"k": 5}).results,
    )
    assert_outputs_equal(build_and_expand(build_top_k, x), build_and_evaluate(build_top_k, x))


COMPLEX = (
    "abs sign negate sqrt rsqrt cbrt exponential exponential_minus_one log log_plus_one logistic tanh sine cosine tan"
)


@pytest.mark.parametrize("element", [C64, C128])
@pytest.mark.parametrize("name", [*COMPLEX.split(), *(f"chlo.{name}" for name in REAL)])
def test_complex_function(rng, name, element):
    z = generate_exact_sample(rng, (300,), element) * 2
    function = lambda z: hlo.apply_op(name, z)  # noqa: E731
    expected = REAL[name[5:]](z.astype(complex)) if "." in name else build_and_evaluate(function, z)[0]
    np.testing.assert_allclose(build_and_expand(function, z)[0], expected, 100 * np.finfo(z.dtype).eps)


COMPLEX_PROGRAMS = {
    **{
        name: lambda z, w, name=name: hlo.apply_op(name, z, w)
        for name in ("multiply", "divide", "power", "maximum", "LT", "NE", "atan2")
    },
    "movement": lambda z, w: hlo.pad(hlo.concatenate([z, hlo.reverse(w, [0])], 1), [(1, 0), (0, 2)], 2j) + 1j,
    "sum": lambda z, w: hlo.reduce(z, [1]),
    "product": lambda z, w: hlo.reduce_window(z, "multiply", (2, 2)),
    "dot": lambda z, w: hlo.dot(z, w, ([0, 1], [0, 1])),
    "short dots": lambda z, w: [hlo.dot(z, w, ([1], [1])), hlo.dot(z, hlo.expand_dims(w, 0), ([0], [1]), ([1], [2]))],
    "sort": lambda z, w: hlo.sort([z, hlo.apply_op("real", w)], 1, lambda a, b, *_: a < b),
    "loop": lambda z, w: hlo.counted_loop(3, [z], lambda i, z: z * w + hlo.convert(i, C64)),
    "branch": lambda z, w: hlo.branch(hlo.reduce(z < w, [0, 1], "or"), lambda: z, lambda: w),
    "bits": lambda z, w: hlo.bitcast(hlo.bitcast(hlo.bitcast(z, I32), F64), C64),
    "convert": lambda z, w: [hlo.convert(z, element) for element in (C128, F32, BOOL)],
}


@pytest.mark.parametrize("name", COMPLEX_PROGRAMS)
def test_complex_program(rng, name):
    z, w = generate_exact_sample(rng, (2, 3, 4), C64)
    for actual, expected in zip(
        build_and_expand(COMPLEX_PROGRAMS[name], z, w), build_and_evaluate(COMPLEX_PROGRAMS[name], z, w), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-5, strict=True)


@pytest.mark.parametrize("kind", ["FFT", "IFFT", "RFFT", "IRFFT"])
@pytest.mark.parametrize("lengths", [(1,), (2,), (31,), (400,), (512,), (257,), (1042,), (4096,), (6, 45), (3, 4, 66)])
def test_fft(rng, kind, lengths):
    shape = (2, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = generate_exact_sample(rng, shape, F64 if kind == "RFFT" else C128)
    transform = lambda x: build_value("stablehlo.fft", x, fft_type=kind, fft_length=lengths)  # noqa: E731
    np.testing.assert_allclose(
        build_and_expand(transform, x)[0], build_and_evaluate(transform, x)[0], atol=1e-11, strict=True
    )


NARROW = {
    **dict.fromkeys([F16, BF16], "add multiply divide remainder maximum LT abs sqrt is_finite"),
    **dict.fromkeys([I4, U4, U2], "add multiply divide remainder LT popcnt count_leading_zeros not shift_left "
                                  "shift_right_logical shift_right_arithmetic"),
}  # fmt: skip


@pytest.mark.parametrize("element", NARROW)
def test_narrow_types_are_only_converted(rng, element):
    def build_program(x, y):
        unary = ("abs", "sqrt", "is_finite", "popcnt", "count_leading_zeros", "not")
        mapped = [hlo.apply_op(name, *((x,) if name in unary else (x, y))) for name in NARROW[element].split()]
        return [*mapped, hlo.dot(x, y, ([1], [1])), hlo.reduce(x, [0], "maximum"), hlo.iota((3,), 0, element)]

    x, y = generate_exact_sample(rng, (2, 40, 3), element)
    module = build_module(build_program, x, y)
    assert_outputs_equal(expand_and_evaluate(module, x, y), build_and_evaluate(build_program, x, y))
    mapped = [op for op in module.walk() if Trait.ELEMENTWISE in op.definition.traits]
    assert {op.name for op in mapped if op.operands[0].element is element} == {"stablehlo.convert"}


@pytest.mark.parametrize(("wide_type", "narrow_type"), [(F32, I8), (F64, F16), (I8, I4), (I32, U2), (U4, BOOL)])
def test_bitcast_between_widths(rng, wide_type, narrow_type):
    def bitcast_round_trip(x):
        parts = hlo.bitcast(x, narrow_type)
        return [parts, hlo.bitcast(hlo.reverse(parts, [0]), wide_type)]

    x = generate_exact_sample(rng, (3, 5), wide_type)
    assert_outputs_equal(build_and_expand(bitcast_round_trip, x), build_and_evaluate(bitcast_round_trip, x))


def test_batch_groups_and_window_reversal(rng):
    x, kernel = generate_exact_sample(rng, (4, 5, 5, 2), F32), generate_exact_sample(rng, (2, 3, 2, 6), F32)
    build_program = lambda x, kernel: hlo.convolution(x, kernel, batch_group_count=2, window_reversal=(True, False))  # noqa: E731
    assert_outputs_equal(build_and_expand(build_program, x, kernel), build_and_evaluate(build_program, x, kernel))


@pytest.mark.parametrize("lower", [True, False])
def test_cholesky(rng, lower):
    factor = generate_exact_sample(rng, (2, 5, 5), C128)
    a = factor @ factor.conj().swapaxes(1, 2)
    (actual,) = build_and_expand(
        lambda a: build_value("stablehlo.cholesky", a, lower=lower), np.tril(a) if lower else np.triu(a)
    )
    np.testing.assert_allclose(actual, np.linalg.cholesky(a, upper=not lower), 1e-9)


@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
@pytest.mark.parametrize(("left", "lower", "unit"), list(itertools.product([True, False], repeat=3)))
def test_triangular_solve(rng, left, lower, unit, transpose):
    a, b = generate_exact_sample(rng, (4, 4), C128), generate_exact_sample(rng, (4, 3) if left else (3, 4), C128)
    options = {"left_side": left, "lower": lower, "unit_diagonal": unit, "transpose_a": transpose}
    (x,) = build_and_expand(lambda a, b: build_value("stablehlo.triangular_solve", a, b, type=b.type, **options), a, b)
    a = np.where(np.eye(4) * unit, 1, np.tril(a) if lower else np.triu(a))
    a = {"NO_TRANSPOSE": a, "TRANSPOSE": a.T, "ADJOINT": a.conj().T}[transpose]
    np.testing.assert_allclose(a @ x if left else x @ a, b, 1e-9)


def test_batch_norm_and_its_gradient(rng):
    x, gradient = rng.normal(size=(2, 4, 3, 5))
    scale, offset = rng.normal(size=(2, 3))
    options = {"epsilon": 1e-3, "feature_index": 1}

    def build_program(x, scale, offset, gradient):
        types = [x.type, scale.type, scale.type]
        y, mean, variance = create_op("stablehlo.batch_norm_training", [x, scale, offset], types, options).results
        return [
            y,
            *create_op("stablehlo.batch_norm_grad", [x, scale, mean, variance, gradient], types, options).results,
        ]

    def normalize_batch(x):
        return (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-3)

    y, x_gradient, scale_gradient, offset_gradient = build_and_expand(build_program, x, scale, offset, gradient)
    np.testing.assert_allclose(y, normalize_batch(x) * scale[:, None] + offset[:, None])
    np.testing.assert_allclose(
        [scale_gradient, offset_gradient], [(gradient * normalize_batch(x)).sum((0, 2)), gradient.sum((0, 2))]
    )
    step = 1e-6 * rng.normal(size=x.shape)
    output_delta = (normalize_batch(x + step) - normalize_batch(x - step)) * scale[:, None] * gradient
    np.testing.assert_allclose((x_gradient * step).sum(), output_delta.sum() / 2, 1e-6)


def test_tuples_barriers_annotations_and_map(rng):
    def build_tuple(*values):
        return build_value("stablehlo.tuple", *values, type=Opaque("tuple", tuple(value.type for value in values)))

    def get_tuple_element(tuple_value, index):
        return build_value(
            "stablehlo.get_tuple_element", tuple_value, type=tuple_value.type.parameters[index], index=index
        )

    def build_program(x):
        (x,) = create_op("stablehlo.optimization_barrier", [x]).results
        x = build_value("stablehlo.custom_call", x, type=x.type, call_target_name="Sharding")
        x = create_op("stablehlo.map", [x], [x.type], None, [hlo.build_scalar_body([F32], lambda a: a * a + 1)]).result
        (tuple_value,) = hlo.counted_loop(
            3,
            [build_tuple(x, build_tuple(x))],
            lambda _, t: build_tuple(get_tuple_element(t, 0) * 2, get_tuple_element(t, 1)),
        )
        return [get_tuple_element(tuple_value, 0), get_tuple_element(get_tuple_element(tuple_value, 1), 0)]

    x = generate_exact_sample(rng, (5,), F32)
    assert_outputs_equal(build_and_expand(build_program, x), [8 * (x * x + 1), x * x + 1])


def test_shapes_as_operands(rng):
    def build_program(x):
        rows = build_value("stablehlo.get_dimension_size", x, type=Tensor((), I32), dimension=0)
        flat = build_value("stablehlo.dynamic_reshape", x, hlo.reshape(rows * 3, [1]), type=Tensor((None,), F32))
        return build_value("stablehlo.add", flat, flat, type=flat.type)

    x = generate_exact_sample(rng, (2, 3), F32)
    assert_outputs_equal(build_and_expand(build_program, x), [2 * x.ravel()])


def test_quantized_arithmetic():
    def build_program(x):
        q = build_value("stablehlo.uniform_quantize", x, type=Tensor(x.shape, make_quantized_type(I8, 0.5, 3)))
        total = build_value(
            "stablehlo.add", q, q, type=Tensor(x.shape, make_quantized_type(I8, [2, 2, 0.25], -1, axis=0))
        )
        return build_value("stablehlo.uniform_dequantize", total, type=x.type)

    assert build_and_expand(build_program, np.array([1.2, -3.7, 100], np.float32))[0].tolist() == [2, -6, 32]


def test_unknown_ops_are_listed_together():
    def build_program(x):
        return build_value(
            "stablehlo.custom_call", build_value("stablehlo.infeed", x, type=x.type), type=x.type, call_target_name="f"
        )

    with pytest.raises(UnsupportedError, match=r"stablehlo.infeed.*stablehlo.custom_call @f"):
        build_and_expand(build_program, np.zeros(2, np.complex64))


def test_region_in_a_wider_type(rng):
    def build_program(x, initial):
        return create_op(
            "stablehlo.reduce", [x, initial], None, {"dimensions": (0,)}, [hlo.build_scalar_body([I32] * 2, "add")]
        ).results

    x = generate_exact_sample(rng, (50,), I8)
    assert_outputs_equal(build_and_expand(build_program, x, np.array(1, np.int8)), [np.array(1 + x.sum(), np.int32)])


def test_region_of_other_types_is_rejected():
    def build_program(x):
        return create_op("stablehlo.sort", [x], None, None, [hlo.build_scalar_body([F64] * 2, "LT")]).results

    with pytest.raises(ModelError, match="region signatures do not match"):
        build_and_expand(build_program, np.zeros(3, np.float32))


@pytest.mark.parametrize(("name", "element"), [("tanh", I32), ("not", F16), ("popcnt", BOOL)])
def test_op_on_an_invalid_element_type_is_rejected(name, element):
    with pytest.raises(ModelError, match=r"not defined on|must have integral elements"):
        build_and_expand(lambda x: hlo.apply_op(name, x), np.zeros(3, element.dtype))


def test_each_element_of_a_returned_tuple_is_an_output():
    text = b"""func.func @main(%a: tensor<f32>) -> tuple<tensor<f32>, tensor<f32>> {
      %b = stablehlo.negate %a : tensor<f32>
      %t = stablehlo.tuple %a, %b : tuple<tensor<f32>, tensor<f32>>
      return %t : tuple<tensor<f32>, tensor<f32>>
    }"""
    assert list(tensorkiln.load(text)(np.float32(2)).values()) == [2, -2]


def test_a_module_of_primitive_ops_is_unchanged():
    module = build_module(lambda x: hlo.reduce(x * x, [0]), np.zeros(4, np.float32))
    original_ops = list(get_main(module).walk())
    pass_manager.run_pipeline(module, pass_table.DECOMPOSE_STABLEHLO)
    assert list(get_main(module).walk()) == original_ops
