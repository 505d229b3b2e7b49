"""The elementary functions and the narrow conversions as native code, against the evaluator."""

import io
from fractions import Fraction

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from support.arrays import assert_outputs_equal
from support.hlo import build_and_evaluate, build_and_run, compute_ulp_distance, generate_exact_sample
from support.modules import build_module

from tensorkiln.backends.cpu import targets
from tensorkiln.compiler import code_generation
from tensorkiln.compiler.object_code import emit_single_object
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir.types import BF16, F16, F32, F64, I4, I8, I32, I64, U2, U8, U32, U64

UNARY = "exponential exponential_minus_one exp2 logistic tanh log log2 log_plus_one cbrt rsqrt sine cosine tan".split()  # noqa: SIM905
BINARY = ["power", "atan2", "remainder"]


def generate_arguments(element, count=3000):
    """Returns two arrays: all pairs of special values, normal samples at several scales, and random bit patterns."""
    random, info = np.random.default_rng(0), element.float_format
    special = np.array([0, 0.5, 1, 2, 3, np.pi, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal])
    pairs = np.reshape(np.meshgrid([*special, *-special], [*special, *-special]), (2, -1))
    normal_samples = [random.normal(size=(2, count)) * scale for scale in (1, 30, 500)]
    near_zeros = [1 + random.normal(size=(2, count)) / 100, np.pi / 2 * random.integers(1 << 22, size=(2, count))]
    bits = random.integers(256, size=(2, count * element.size), dtype=np.uint8).view(element.dtype)
    return np.concatenate([part.astype(element.dtype) for part in (pairs, *normal_samples, *near_zeros, bits)], 1)


def apply_all_functions(x, y):
    return [*(hlo.apply_op(name, x) for name in UNARY), *(hlo.apply_op(name, x, y) for name in BINARY)]


@pytest.mark.parametrize("element", [F32, F64])
def test_accuracy(cpu, element):
    x, y = generate_arguments(element)
    for name, actual, expected in zip(
        UNARY + BINARY,
        build_and_run(apply_all_functions, x, y),
        build_and_evaluate(apply_all_functions, x, y),
        strict=True,
    ):
        if name == "logistic":  # the evaluator's formula rounds three times in f64
            with np.errstate(all="ignore"):
                expected = (1 / (1 + np.exp(-x.astype(np.longdouble)))).astype(x.dtype)
            actual = np.where((actual == 0) & (expected < element.float_format.tiny), expected, actual)
        assert compute_ulp_distance(actual, expected) <= 3, name


@pytest.mark.parametrize("element", [F32, F64])
def test_powers_near_the_ends_of_the_range(cpu, element):
    random = np.random.default_rng(0)
    x = random.uniform(0.5, 2, 5000).astype(element.dtype)
    y = (random.uniform(-1, 1, 5000) * np.log(element.float_format.max) / np.log(x)).astype(element.dtype)

    def build_powers(x, y):
        return [hlo.apply_op("power", x, exponent) for exponent in (y, 3, 4)]

    assert (
        max(map(compute_ulp_distance, build_and_run(build_powers, x, y), build_and_evaluate(build_powers, x, y))) <= 3
    )


@pytest.mark.parametrize("element", [F32, F64])
def test_exp2_and_log2_are_exact_for_powers_of_two(cpu, element):
    info = element.float_format
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    x, powers = exponents.astype(element.dtype), np.ldexp(np.ones(1, element.dtype), exponents)
    actual = build_and_run(lambda x, powers: [hlo.apply_op("exp2", x), hlo.apply_op("log2", powers)], x, powers)
    np.testing.assert_array_equal(actual, [powers, x])


@pytest.mark.parametrize("element", [F32, F64])
def test_fma_rounds_once(cpu, element):
    random, epsilon = np.random.default_rng(0), float(element.float_format.eps)
    x, y, z = random.normal(size=(3, 600)).astype(element.dtype)
    z[:300] = -(x * y)[:300]
    # Rounding this sum to a wider float first produces a tie, and so a double-rounding error.
    x[0], y[0], z[0] = epsilon / 2 * (1 + epsilon), 1 - epsilon, 1 + epsilon
    special = np.reshape(np.meshgrid(*[[0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]] * 3), (3, -1))
    operands = np.concatenate([[x, y, z], special], 1).astype(element.dtype)
    (actual,), (expected,) = (
        run(lambda *xs: hlo.apply_op("fma", *xs), *operands) for run in (build_and_run, build_and_evaluate)
    )
    assert actual[0] == z[0]
    assert actual[1:300].tolist() == [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in operands.T[1:300].tolist()]
    assert compute_ulp_distance(actual, expected) == 0


@pytest.mark.parametrize("element", [I8, U8, I32, U32, I64, U64])
def test_mulhi(element):
    random, (low, high) = np.random.default_rng(0), element.limits
    x, y = random.integers(low, high, (2, 200), element.dtype, endpoint=True)
    x[:3], y[:3] = (low, low, high), (low, high, high)
    (actual,) = build_and_run(lambda x, y: hlo.apply_op("chlo.mulhi", x, y), x, y)
    assert actual.tolist() == [a * b >> element.bits for a, b in zip(x.tolist(), y.tolist(), strict=True)]


def test_the_double_that_is_nearest_to_a_multiple_of_half_pi(cpu):
    (cosine,) = build_and_run(lambda x: hlo.apply_op("cosine", x), np.array([6381956970095103 * 2.0**797]))
    assert compute_ulp_distance(cosine, np.array([-4.687165924254628e-19])) <= 1


@pytest.mark.parametrize("element", [I8, U8, I32])
def test_integer_power(element):
    random = np.random.default_rng(0)
    x, y = (
        random.integers(-3, 6, 500).astype(element.dtype),
        generate_exact_sample(random, 500, element) >> random.integers(8, size=500, dtype=element.dtype),
    )
    assert_outputs_equal(
        *(run(lambda x, y: hlo.apply_op("power", x, y), x, y) for run in (build_and_run, build_and_evaluate))
    )


@pytest.mark.parametrize("element", [F16, BF16])
def test_every_narrow_float_and_the_ties_between_them(element):
    narrow = np.arange(1 << 16, dtype=np.uint16).view(element.dtype)
    (wide,) = build_and_run(lambda x: hlo.convert(x, F32), narrow)
    assert compute_ulp_distance(wide, narrow.astype(np.float32)) == 0
    with np.errstate(all="ignore"):
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate(
            [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), *generate_arguments(F32)]
        )
        assert (
            compute_ulp_distance(build_and_run(lambda x: hlo.convert(x, element), x)[0], x.astype(element.dtype)) == 0
        )


def test_a_double_is_rounded_only_once():
    (half,) = build_and_run(lambda x: hlo.convert(x, F16), np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11]))
    assert half.tolist() == [1 + 2.0**-10, 1]


@pytest.mark.parametrize("element", [I4, U2])
def test_sub_byte_integers(element):
    def build_conversions(x, narrow):
        return [hlo.convert(x, element), hlo.convert(hlo.convert(x, I32), element), hlo.convert(narrow, F32)]

    x = generate_arguments(F32, 50)[0]
    assert_outputs_equal(
        *(
            run(build_conversions, x, generate_exact_sample(np.random.default_rng(0), 30, element))
            for run in (build_and_run, build_and_evaluate)
        )
    )


@pytest.mark.parametrize("element", [F16, BF16, F32, F64])
def test_reduce_precision(element):
    def build_reductions(x):
        formats = ((5, 10), (8, 7), (4, 3), (2, 1), (11, 52))
        return [hlo.apply_op("reduce_precision", x, exponent_bits=e, mantissa_bits=m) for e, m in formats]

    with np.errstate(all="ignore"):
        x = generate_arguments(element, 500)[0]
    assert (
        max(map(compute_ulp_distance, build_and_run(build_reductions, x), build_and_evaluate(build_reductions, x))) == 0
    )


@pytest.mark.parametrize("target", ["x86_64", "aarch64", "armv7", "ppc64le", "riscv64", "s390x"])
def test_no_target_calls_a_library(target):
    def build_all_ops(x, y, half):
        rounded = [hlo.apply_op(name, x) for name in ("floor", "ceil", "round_nearest_even", "round_nearest_afz")]
        return [
            *apply_all_functions(x, y),
            *apply_all_functions(hlo.convert(x, F64), hlo.convert(y, F64)),
            *rounded,
            half * half,
        ]

    x = np.zeros(4, np.float32)
    program = code_generation.generate_program(
        build_module(build_all_ops, x, x, x.astype(BF16.dtype)), targets.get_target(f"{target}-linux")
    )
    symbols = ELFFile(io.BytesIO(emit_single_object(program))).get_section_by_name(".symtab")
    undefined = {symbol.name for symbol in symbols.iter_symbols() if symbol["st_shndx"] == "SHN_UNDEF"}
    assert undefined <= {"", "constants", "parallel", ".TOC.", "_GLOBAL_OFFSET_TABLE_"}
