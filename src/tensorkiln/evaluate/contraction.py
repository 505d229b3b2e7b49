"""Dot products, convolutions and Fourier transforms."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import WindowAxis, get_extents, get_other_axes, get_window_axes
from tensorkiln.evaluate.elementwise import convert_array, to_widest_type
from tensorkiln.evaluate.machine import register_evaluator
from tensorkiln.evaluate.movement import pad_array, slice_array
from tensorkiln.ir import Operation
from tensorkiln.ir.types import Array, Shape

EXACT_IN_F64 = 2**53


def iterate_taps(x: Array, axes: Sequence[WindowAxis], padding_value: Array | int) -> Iterator[tuple[Shape, Array]]:
    """Yields each offset within the window, with the element at that offset of every window."""
    padded = pad_array(x, padding_value, [(axis.low, axis.high, axis.base_dilation) for axis in axes])
    for tap in np.ndindex(*(axis.size for axis in axes)):
        shifted = slice_array(
            padded, (slice(offset * axis.dilation, None, axis.stride) for offset, axis in zip(tap, axes, strict=True))
        )
        yield tap, slice_array(shifted, (slice(axis.output_size) for axis in axes))


def _widen_factors(op: Operation, lhs: Array, rhs: Array, term_count: int) -> list[Array]:
    """Subtracts the zero points and widens, so that a sum of `term_count` products is exact or has excess precision."""
    if not (op.result.scalar.kind in "biu" and all(x.scalar.kind in "biu" for x in op.operands)):
        return [to_widest_type(lhs), to_widest_type(rhs)]
    zero_points = [op.attributes.get(f"{operand_name}_zero_point", 0) for operand_name in ("lhs", "rhs")]
    factors = [x.astype(np.int64) - zero for x, zero in zip((lhs, rhs), zero_points, strict=True)]
    bound = term_count * math.prod(max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in factors)
    return [x.astype(np.float64) for x in factors] if bound < EXACT_IN_F64 else factors


def _convert_accumulators(op: Operation, accumulators: Array) -> Array:
    element = op.result.scalar
    return convert_array(accumulators.astype(np.int64) if element.is_integer else accumulators, element)


@register_evaluator("dot_general tk.quantized_dot")
def _evaluate_dot(op: Operation, lhs: Array, rhs: Array) -> Array:
    term_count = math.prod(get_extents(lhs.shape, op["lhs_contracting_dimensions"]))
    matrices = []
    for x, operand_name in zip(_widen_factors(op, lhs, rhs, term_count), ("lhs", "rhs"), strict=True):
        batch, contracting = op[f"{operand_name}_batching_dimensions"], op[f"{operand_name}_contracting_dimensions"]
        groups = batch, get_other_axes(x.ndim, batch, contracting), contracting
        extents = [math.prod(get_extents(x.shape, group)) for group in groups]
        matrices.append(x.transpose([axis for group in groups for axis in group]).reshape(extents))
    return _convert_accumulators(op, matrices[0] @ matrices[1].swapaxes(1, 2)).reshape(op.result.shape)


@register_evaluator("convolution tk.quantized_convolution tk.sparse_convolution")
def _evaluate_convolution(op: Operation, x: Array, kernel: Array) -> Array:
    (batch_axis, feature_axis, *spatial), (output_axis, input_axis, *window) = op["input_layout"], op["kernel_layout"]
    x, kernel = x.transpose(batch_axis, *spatial, feature_axis), kernel.transpose(*window, input_axis, output_axis)
    x, kernel = _widen_factors(op, x, kernel, math.prod(kernel.shape[:-1]))
    kernel = np.flip(kernel, tuple(np.flatnonzero(op["window_reversal"] or ())))
    x = np.concatenate(np.split(x, op["batch_group_count"]), -1)
    groups, axes = op["feature_group_count"] * op["batch_group_count"], get_window_axes(op)
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    output_shape = (len(x), *(axis.output_size for axis in axes))
    accumulators = np.zeros((math.prod(output_shape), groups, outputs), np.result_type(x, kernel))
    for (_, *tap, _), tap_values in iterate_taps(x, [WindowAxis(len(x), 1), *axes, WindowAxis(x.shape[-1], 1)], 0):
        rows, weights = (
            tap_values.reshape(len(accumulators), groups, inputs),
            kernel[*tap].reshape(inputs, groups, outputs),
        )
        if op.name == "tk.sparse_convolution":
            for column, row in zip(np.moveaxis(rows, -1, 0), weights, strict=True):
                accumulators += np.where((row == 0) & np.signbit(row), 0, column[..., None] * row)
        else:
            accumulators += (
                rows * weights if inputs == 1 else (rows.swapaxes(0, 1) @ weights.swapaxes(0, 1)).swapaxes(0, 1)
            )
    result = np.moveaxis(_convert_accumulators(op, accumulators).reshape(*output_shape, groups * outputs), -1, 1)
    return result.transpose(np.argsort(op["output_layout"]))


@register_evaluator("fft")
def _evaluate_fft(op: Operation, x: Array) -> Array:
    lengths = tuple(op["fft_length"])
    if not x.size or not op.result.size:
        return np.zeros(op.result.shape, op.result.scalar.dtype)
    transform = getattr(np.fft, f"{op['fft_type'].lower()}n")
    return convert_array(transform(to_widest_type(x), lengths, range(-len(lengths), 0)), op.result.scalar)
