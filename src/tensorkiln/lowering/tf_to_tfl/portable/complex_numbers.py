"""Complex arithmetic and Fourier transforms on real and imaginary parts, since LiteRT can only extract those."""

import functools
from collections.abc import Callable

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import COMPLEX_TYPES, COMPONENT_TYPES, require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_shape, require_static
from tensorkiln.dialects.tfl.lite import add, build_op, div, equal, logical_and, maximum, mul, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import BOOL, Array
from tensorkiln.lowering.tf_to_tfl.exact.signals import TRANSFORMS, get_fft_parameters, is_builtin
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
Parts = tuple[Value, Value]
MAX_FFT_LENGTH = 2048  # each length puts two square matrices in the file


def _join_parts(real: Value, imaginary: Value) -> Value:
    require(real.element in COMPLEX_TYPES, f"the parts of a complex number must be f32 or f64, got {real.element}")
    pair = lite.broadcast_operands(real, imaginary)
    return build_op("bitcast", lite.pack(pair, pair[0].rank), element=COMPLEX_TYPES[real.element])


def _split_parts(z: Value) -> Parts:
    if z.scalar.kind != "c":
        return z, build_op("zeros_like", z)
    if z.constant is not None:
        return lite.constant(z.constant.real), lite.constant(z.constant.imag)
    pair = (bitcast := z.get_defining_op("tfl.bitcast")) and bitcast.operands[0].get_defining_op("tfl.pack")
    if pair and len(pair.operands) == 2 and pair["axis"] == z.rank and pair.result.scalar.is_float:
        return pair.operands[0], pair.operands[1]
    return build_op("real", z), build_op("imag", z)


def _multiply_complex(a: Value, b: Value, c: Value, d: Value, multiply: Callable[..., Value] = mul) -> Parts:
    return sub(multiply(a, c), multiply(b, d)), add(multiply(a, d), multiply(b, c))


def _divide_complex(a: Value, b: Value, c: Value, d: Value) -> Parts:
    scale = maximum(build_op("abs", c), build_op("abs", d))  # scaling by it keeps the squares finite
    c, d = div(c, scale), div(d, scale)
    real, imaginary = _multiply_complex(a, b, c, build_op("neg", d))
    norm = mul(add(mul(c, c), mul(d, d)), scale)
    return div(real, norm), div(imaginary, norm)


# Each formula maps the parts of an op's operands to the parts of its result, or to a real result.
FORMULAS: dict[str, Callable[..., Parts | Value]] = {
    "tf.Real": lambda a, b: a,
    "tf.Imag": lambda a, b: b,
    "tf.Conj": lambda a, b: (a, build_op("neg", b)),
    "tf.Neg": lambda a, b: (build_op("neg", a), build_op("neg", b)),
    "tf.Square": lambda a, b: _multiply_complex(a, b, a, b),
    "tf.Exp": lambda a, b: (mul(build_op("exp", a), build_op("cos", b)), mul(build_op("exp", a), build_op("sin", b))),
    **dict.fromkeys(("tf.Add", "tf.AddV2"), lambda a, b, c, d: (add(a, c), add(b, d))),
    "tf.Sub": lambda a, b, c, d: (sub(a, c), sub(b, d)),
    "tf.Mul": _multiply_complex,
    **dict.fromkeys(("tf.Div", "tf.RealDiv"), _divide_complex),
    "tf.Equal": lambda a, b, c, d: logical_and(equal(a, c), equal(b, d)),
}


@RULES.op(" ".join(name.removeprefix("tf.") for name in FORMULAS))
def _lower_arithmetic(op: Operation, *operands: Value) -> Results:
    if operands[0].scalar.kind != "c":
        return None
    result = FORMULAS[op.name](*(part for z in operands for part in _split_parts(z)))
    return result if isinstance(result, Value) else _join_parts(*result)


@RULES.op("Complex")
def _lower_complex(op: Operation, real: Value, imaginary: Value) -> Results:
    return _join_parts(real, imaginary)


@RULES.op("Cast")
def _lower_cast(op: Operation, x: Value) -> Results:
    if (target := op.result.element) in COMPONENT_TYPES:
        return (
            x
            if x.element is target
            else _join_parts(*(lite.cast(part, COMPONENT_TYPES[target]) for part in _split_parts(x)))
        )
    return lite.cast(_split_parts(x)[0], target) if x.element in COMPONENT_TYPES and target is not BOOL else None


@functools.lru_cache(4)
def _compute_dft_matrix(length: int, is_inverse: bool) -> Array:
    """Returns the DFT matrix for `length`."""
    phases = np.outer(np.arange(length), np.arange(length)) % length / length
    roots: Array = np.exp(2j * np.pi * phases) / length if is_inverse else np.exp(-2j * np.pi * phases)
    return roots


def _apply_dft_matrix(z: Value, matrix: Array) -> Parts:
    """Multiplies `z` by `matrix`, truncating or implicitly zero-padding the rows of `z` to `len(matrix)`."""
    (count,) = require_static(get_shape(z)[-1:])
    a, b = (lite.slice_axis(part, -1, 0, min(count, len(matrix))) for part in _split_parts(z))
    c, d = (lite.constant(part[:count], a.scalar) for part in (matrix.real, matrix.imag))
    return (
        _multiply_complex(a, b, c, d, lite.matmul) if z.scalar.kind == "c" else (lite.matmul(a, c), lite.matmul(a, d))
    )


def _transform_rows(kind: str, x: Value, length: int) -> Value:
    roots, half = _compute_dft_matrix(length, kind.startswith("I")), length // 2 + 1
    if kind == "IRFFT":  # each bin except DC and Nyquist also represents its conjugate
        mirrored = np.arange(half) * 2 % length != 0
        return _apply_dft_matrix(x, roots[:half] * (1 + mirrored[:, None]))[0]
    return _join_parts(*_apply_dft_matrix(x, roots[:, :half] if kind == "RFFT" else roots))


@RULES.op(TRANSFORMS)
def _lower_fft(op: Operation, x: Value, fft_length: Value | None = None) -> Results:
    """Transforms one axis at a time. In an RFFT or IRFFT, only the last axis uses the real transform."""
    kind, lengths = get_fft_parameters(op, x, fft_length)
    if is_builtin(kind, x, lengths) or not all(0 < length <= MAX_FFT_LENGTH for length in lengths):
        return None
    axes = list(enumerate(lengths, -len(lengths)))
    for axis, length in axes if kind == "IRFFT" else reversed(axes):
        axis_kind = kind if axis == -1 else kind.replace("R", "")
        x = lite.move_axis(_transform_rows(axis_kind, lite.move_axis(x, axis, -1), length), -1, axis)
    return x
