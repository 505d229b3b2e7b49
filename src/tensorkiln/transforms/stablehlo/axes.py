"""Canonical axis order for contractions: (batch, M, K) by (batch, K, N), and channels-last convolutions.

The inserted transposes are mostly folded into weights or become views.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_extents, get_other_axes, get_window_axes
from tensorkiln.evaluate import folding_rules
from tensorkiln.ir import Operation, Value
from tensorkiln.rewrite import RuleSet

DOTS = ("stablehlo.dot_general", "tk.quantized_dot")
CONVOLUTIONS = ("stablehlo.convolution", "tk.quantized_convolution", "tk.sparse_convolution")
ABSENT_TAP = -0.0  # in the kernel of a tk.sparse_convolution
NARROW_COLUMN_LIMIT = 8
RULES = RuleSet(folding_rules.RULES, is_input_verified=True)


def order_axes(module: Operation) -> None:
    RULES.apply(module)


def get_zero_points(op: Operation) -> tuple[int, int]:
    return op.attributes.get("lhs_zero_point", 0), op.attributes.get("rhs_zero_point", 0)


def get_window_attributes(op: Operation) -> dict[str, Any]:
    return {name: op[name] for name in ("window_strides", "padding", "rhs_dilation", "feature_group_count")}


def build_batched_dot(lhs: Value, rhs: Value, **options: Any) -> Value:
    return hlo.dot(lhs, rhs, ([2], [1]), ([0], [0]), **options)


def _merge_axes(x: Value, *groups: Sequence[int]) -> Value:
    ordered = hlo.transpose(x, [axis for group in groups for axis in group])
    return hlo.reshape(ordered, [math.prod(get_extents(x.shape, group)) for group in groups])


@RULES.on(*DOTS)
def _canonicalize_dot(op: Operation) -> Value | None:
    lhs, rhs = op.operands
    left, right = ([op[f"{side}_{role}_dimensions"] for role in ("batching", "contracting")] for side in ("lhs", "rhs"))
    rows, columns = get_other_axes(lhs.rank, *left), get_other_axes(rhs.rank, *right)
    is_narrow = math.prod(get_extents(rhs.shape, columns)) < NARROW_COLUMN_LIMIT
    if lhs.constant is not None and rhs.constant is None and (is_narrow or lhs.scalar.is_integer):
        # Weights are packed only when they are the rhs operand.
        x, weights = _merge_axes(rhs, right[0], columns, right[1]), _merge_axes(lhs, *left, rows)
        swapped = build_batched_dot(x, weights, result_element=op.result.scalar, zero_points=get_zero_points(op)[::-1])
        return hlo.reshape(hlo.transpose(swapped, (0, 2, 1)), op.result.shape)
    if (left, rows, right, columns) == ([(0,), (2,)], (1,), [(0,), (1,)], (2,)):
        return None
    x, weights = _merge_axes(lhs, left[0], rows, left[1]), _merge_axes(rhs, *right, columns)
    return hlo.reshape(
        build_batched_dot(x, weights, result_element=op.result.scalar, zero_points=get_zero_points(op)), op.result.shape
    )


@RULES.on(*CONVOLUTIONS)
def _move_channels_last(op: Operation) -> Value | None:
    (x, kernel), identity = op.operands, tuple(range(op.result.rank))
    source, result = ((axes[0], *axes[2:], axes[1]) for axes in (op["input_layout"], op["output_layout"]))
    taps = (*op["kernel_layout"][2:], *op["kernel_layout"][1::-1])
    if source == taps == result == identity:
        return None
    x, kernel = hlo.transpose(x, source), hlo.transpose(kernel, taps)
    ordered = hlo.convolution(
        x, kernel, op.result.scalar, get_zero_points(op), lhs_dilation=op["lhs_dilation"], **get_window_attributes(op)
    )
    return hlo.transpose(ordered, np.argsort(result))


@RULES.on(*CONVOLUTIONS)
def _decompose_polyphase(op: Operation) -> Value | None:
    """Polyphase decomposition, since a dilated input is mostly zeros. Each output phase is an ordinary convolution
    with a subset of the taps, so the phases are computed as channels and then interleaved."""
    (x, kernel), axes, (x_zero, kernel_zero) = op.operands, get_window_axes(op), get_zero_points(op)
    phases, count = [axis.base_dilation for axis in axes], len(axes)
    if max(phases, default=1) == 1 or not x.size * kernel.size * op.result.size:
        return None
    if op["feature_group_count"] > 1 or any(axis.stride * axis.dilation > 1 for axis in axes):
        dilated_input = hlo.pad(x, [(0, 0)] * x.rank, x_zero, [0, *(phase - 1 for phase in phases), 0])
        return hlo.convolution(
            dilated_input, kernel, op.result.scalar, get_zero_points(op), **get_window_attributes(op)
        )
    skipped = [(phase - 1 - axis.low) % phase for axis, phase in zip(axes, phases, strict=True)]
    padding, tap_shape = [], []
    for axis, phase, skip in zip(axes, phases, skipped, strict=True):
        low, taps, positions = (
            (axis.low + skip) // phase,
            -(-axis.size // phase),
            -(-(axis.output_size + skip) // phase),
        )
        padding.append((low, positions + taps - 1 - low - axis.extent))
        tap_shape += [taps, phase]
    *_, inputs, outputs = kernel.shape
    edges = [*((0, -axis.size % axis.base_dilation) for axis in axes), (0, 0), (0, 0)]
    # Phases with fewer taps are padded. Adding 0.0 normalizes any -0.0 in the original kernel to 0.0.
    is_sparse = x.scalar.is_float and x.element is kernel.element and bool(np.any(edges))
    padded_kernel = hlo.pad(kernel + 0.0, edges, ABSENT_TAP) if is_sparse else hlo.pad(kernel, edges, kernel_zero)
    by_phase = hlo.reverse(hlo.reshape(padded_kernel, (*tap_shape, inputs, outputs)), range(1, 2 * count, 2))
    taps_first = _merge_axes(by_phase, *([axis] for axis in range(0, 2 * count + 1, 2)), range(1, 2 * count + 2, 2))
    y = hlo.convolution(x, taps_first, op.result.scalar, get_zero_points(op), is_sparse, padding=tuple(padding))
    y = _merge_axes(
        hlo.reshape(y, (*y.shape[:-1], *phases, outputs)), [0], *([1 + i, 1 + count + i] for i in range(count)), [-1]
    )
    starts = np.array([0, *skipped, 0])
    return hlo.slice(y, starts, starts + op.result.shape)


@RULES.on(*CONVOLUTIONS)
def _canonicalize_depthwise(op: Operation) -> Value | None:
    """The window generator requires two spatial axes, and one output per channel."""
    (x, kernel), groups = op.operands, op["feature_group_count"]
    outputs, window = kernel.shape[-1], get_window_attributes(op)
    if groups == 1 or groups != x.shape[-1] or x.rank not in (3, 4) or (x.rank, outputs) == (4, groups) or not outputs:
        return None
    x = hlo.reshape(hlo.broadcast_to(x, (*x.shape, outputs // groups), range(x.rank)), (*x.shape[:-1], outputs))
    if x.rank == 3:
        x, kernel = hlo.expand_dims(x, 2), hlo.expand_dims(kernel, 1)
        neutral = {"window_strides": 1, "padding": (0, 0), "rhs_dilation": 1}
        window |= {name: (*window[name], value) for name, value in neutral.items() if window[name]}
    window["feature_group_count"] = outputs
    return hlo.reshape(hlo.convolution(x, kernel, op.result.scalar, get_zero_points(op), **window), op.result.shape)
