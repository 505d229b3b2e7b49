"""Fourier transforms, as Cooley-Tukey stages of small matrix products.

A signal here is a real tensor of (rows, parts, samples). It has two parts, or one if it is real. A signal that is
shorter than its transform is implicitly zero-padded, and only the requested frequencies are computed; that halves the
cost of real transforms in either direction.
"""

import math

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Array
from tensorkiln.rewrite import RuleSet

PREFERRED_RADIX = 32  # a larger radix needs more multiplies, and a smaller one more passes over memory
MAX_RADIX = 256  # a length with only larger prime factors uses Bluestein's algorithm
FORWARD, BACKWARD = -1, 1

RULES = RuleSet()


def decompose_fft(module: Operation) -> None:
    RULES.apply(module)


@RULES.on("stablehlo.fft")
def _lower_fft(op: Operation) -> Value:
    (x,), kind, lengths = op.operands, op["fft_type"], op["fft_length"]
    if not x.size or not op.result.size:
        return hlo.full_like(op.result, 0)
    parts = [hlo.apply_op(name, x) for name in (("real",) if kind == "RFFT" else ("real", "imag"))]
    sign, axes = BACKWARD if kind in ("IFFT", "IRFFT") else FORWARD, range(-len(lengths), 0)
    for axis in axes if kind == "IRFFT" else reversed(axes):
        length, is_real = lengths[axis], kind == "IRFFT" and axis == -1
        if sign == BACKWARD:  # a frequency whose conjugate is not stored counts twice
            frequencies = np.arange(parts[0].shape[axis]).reshape(-1, *(1,) * (-1 - axis))
            parts = [part * ((1 + (is_real & (2 * frequencies % length != 0))) / length) for part in parts]
        parts = _transform_axis(parts, axis % x.rank, length, sign, (1 if is_real else 2, op.result.shape[axis]))
    return hlo.apply_op("complex", *parts) if len(parts) == 2 else parts[0]


def _transform_axis(
    parts: list[Value], axis: int, length: int, sign: int, output_shape: tuple[int, int]
) -> list[Value]:
    order = [*range(axis), *range(axis + 1, parts[0].rank), axis]
    transposed = [hlo.transpose(part, order) for part in parts]
    *outer, samples = transposed[0].shape
    signal = hlo.concatenate([hlo.reshape(part, (-1, 1, samples)) for part in transposed], 1)
    spectrum = _transform_signal(signal, length, sign, output_shape)
    results = [
        hlo.reshape(hlo.slice_axis(spectrum, 1, i, i + 1), (*outer, output_shape[1])) for i in range(output_shape[0])
    ]
    return [hlo.transpose(part, np.argsort(order)) for part in results]


def _compute_roots_of_unity(exponents: Array, length: int, sign: int) -> Array:
    """Returns exp(sign * 2 pi i * exponents / length), with exact zeros."""
    roots = np.exp(sign * 2j * np.pi * (exponents % length) / length)
    return np.asarray(np.where(4 * exponents % length == 0, np.round(roots), roots))


def _build_dft_matrix(signal: Value, length: int, sign: int, output_shape: tuple[int, int]) -> Value:
    """Returns the DFT matrix for axes 1 and 2 of `signal`, as (parts, samples, parts, frequencies)."""
    roots = _compute_roots_of_unity(np.outer(np.arange(signal.shape[2]), np.arange(output_shape[1])), length, sign)
    blocks = np.array([[roots.real, roots.imag], [-roots.imag, roots.real]])[: signal.shape[1], : output_shape[0]]
    return hlo.constant(np.ascontiguousarray(blocks.swapaxes(1, 2)), signal.scalar)


def _apply_twiddle_factors(signal: Value, factors: Array) -> Value:
    """Multiplies `signal` by the complex constants `factors`, which broadcast with one of its parts."""
    if signal.shape[-2] == 1:
        return signal * np.stack([factors.real, factors.imag], -2)
    cross_terms = hlo.reverse(signal, [-2]) * np.stack([-factors.imag, factors.imag], -2)
    return signal * factors.real[..., None, :] + cross_terms


def _choose_radix(length: int) -> int | None:
    """Returns the divisor of `length` that best balances the stages, or None if none is at most `MAX_RADIX`."""
    ideal = math.log(length) / max(1, math.ceil(math.log2(length) / math.log2(PREFERRED_RADIX)))
    divisors = [divisor for divisor in range(MAX_RADIX, min(length, 2) - 1, -1) if length % divisor == 0]
    return min(divisors, key=lambda divisor: round(abs(math.log(divisor) - ideal), 6), default=None)


def _transform_signal(signal: Value, length: int, sign: int, output_shape: tuple[int, int]) -> Value:
    """`output_shape` is (part count, frequency count)."""
    (rows, parts, samples), radix = signal.shape, _choose_radix(length)
    if radix is None:
        return _transform_by_bluestein(signal, length, sign, output_shape)
    if radix == length:
        return hlo.dot(signal, _build_dft_matrix(signal, length, sign, output_shape), ((1, 2), (0, 1)))
    inner_length = length // radix
    columns = hlo.reshape(
        hlo.pad(signal, ((0, 0), (0, 0), (0, -samples % inner_length))), (rows, parts, -1, inner_length)
    )
    stage = hlo.dot(columns, _build_dft_matrix(columns, radix, sign, (2, radix)), ((1, 2), (0, 1)))
    stage = _apply_twiddle_factors(
        stage, _compute_roots_of_unity(np.outer(np.arange(inner_length), np.arange(radix)), length, sign)
    )
    inner = hlo.reshape(hlo.transpose(stage, (0, 3, 2, 1)), (rows * radix, 2, inner_length))
    inner = _transform_signal(inner, inner_length, sign, (output_shape[0], -(-output_shape[1] // radix)))
    spectrum = hlo.transpose(hlo.reshape(inner, (rows, radix, output_shape[0], -1)), (0, 2, 3, 1))
    return hlo.slice_axis(hlo.reshape(spectrum, (rows, output_shape[0], -1)), 2, 0, output_shape[1])


def _transform_by_bluestein(signal: Value, length: int, sign: int, output_shape: tuple[int, int]) -> Value:
    """Bluestein's algorithm: a convolution between two chirp multiplications, which may be padded to any length."""
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _compute_roots_of_unity(np.arange(length) ** 2, 2 * length, sign)
    response = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform_signal(_apply_twiddle_factors(signal, chirp[: signal.shape[2]]), padded, FORWARD, (2, padded))
    convolved = _transform_signal(
        _apply_twiddle_factors(spectrum, np.fft.fft(response) / padded), padded, BACKWARD, (2, output_shape[1])
    )
    return hlo.slice_axis(_apply_twiddle_factors(convolved, chirp[: output_shape[1]]), 1, 0, output_shape[0])
