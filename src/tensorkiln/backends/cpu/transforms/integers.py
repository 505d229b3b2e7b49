"""Integer contractions in the types that the target multiplies fastest, with the same exact result.

With constant weights W (zero point subtracted), sum((x - z) * W) is sum(x * W) minus a constant per channel, so
activations are used unchanged, and the padding value is z.
"""

import numpy as np

from tensorkiln.analysis.stablehlo import bound_contraction, bound_magnitude
from tensorkiln.backends.cpu.generators.window import is_depthwise
from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.backends.cpu.transforms.products import ContractionBuilder
from tensorkiln.codegen.fusion.group import skip_reshapes
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, build_value, compact_array, get_splat_value, insert_before
from tensorkiln.ir.types import BOOL, F64, I8, I16, I32, U8, Array, Scalar, Tensor
from tensorkiln.transforms.stablehlo.axes import get_zero_points

BYTES = (I8, U8)
DATA_MOVEMENT_OPS = tuple(f"stablehlo.{name}" for name in ("reshape", "transpose", "slice", "pad", "concatenate"))
MAX_FLIP_DEPTH = 8


def _is_representable(low: int, high: int, element: Scalar) -> bool:
    return bool(element.limits[0] <= low and high <= element.limits[1])


def _match_widened_i8(widened: Value) -> Value | None:
    op = skip_reshapes(widened).get_defining_op("stablehlo.convert")
    return op.operands[0] if op and op.operands[0].element is I8 else None


def _match_zero_point_subtraction(x: Value, is_dot: bool) -> tuple[Value, Value] | None:
    """Matches `x` as 8-bit values minus run-time zero points, and returns both.

    A convolution requires a single zero point, its padding value. A dot may have one per row.
    """
    difference = skip_reshapes(x).get_defining_op("stablehlo.subtract")
    broadcast = difference and difference.operands[1].get_defining_op("stablehlo.broadcast_in_dim")
    if not (difference and broadcast and x.scalar is I16):
        return None
    quantized, zero_values = _match_widened_i8(difference.operands[0]), broadcast.operands[0]
    if not (quantized and _match_widened_i8(zero_values)):
        return None
    narrow = hlo.reshape(quantized, x.shape)
    if zero_values.size == 1:
        return narrow, hlo.convert(hlo.reshape(zero_values, ()), I32)
    varies = (
        dict(zip(broadcast["broadcast_dimensions"], zero_values.shape, strict=True)).get(broadcast.result.rank - 1, 1)
        > 1
    )
    if not is_dot or varies or broadcast.result.shape[-1] != x.shape[-1]:
        return None
    return narrow, hlo.convert(hlo.slice_axis(hlo.reshape(broadcast.result, x.shape), 2, 0, 1), I32)


class IntegerLegalizer:
    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self._flipped: dict[Value, Value] = {}

    def legalize_contraction(self, op: Operation) -> Value:
        (x, weights), product, element = op.operands, ContractionBuilder(op, self.target), op.result.scalar
        x_zero, weight_zero = get_zero_points(op)
        if x.element in (*BYTES, I16) and weights.constant is not None and element is not BOOL:
            stored = compact_array(weights.constant)
            low, high = int(stored.min()) - weight_zero, int(stored.max()) - weight_zero
            if _is_representable(low, high, I16):
                taps = weights.constant.astype(np.int16) - np.int16(weight_zero) if weight_zero else weights.constant
                if element.bits <= 32 or self._can_accumulate_in_i32(op, taps):
                    return hlo.convert(self._build_with_constant_weights(op, product, taps, low, high), element)
        is_bytes = x.element in BYTES and weights.element in BYTES and max(abs(x_zero), abs(weight_zero)) < 1 << 14
        bound = bound_contraction(op, bound_magnitude(x), bound_magnitude(weights))
        if product.is_dot and is_bytes and (element.bits <= 32 or bound < 1 << 31):
            odd = x.shape[2] % 2
            left = hlo.pad(hlo.convert(x, I16) - x_zero, [(0, 0), (0, 0), (0, odd)])
            right = hlo.pad(hlo.convert(weights, I16) - weight_zero, [(0, 0), (0, odd), (0, 0)])
            return hlo.convert(product.build_contraction(left, right, I32), element)
        # Doubles multiply faster than 64-bit integers do, and are exact below 2**53.
        wide = (
            I32 if element.bits <= 32 else F64 if bound < 1 << 53 and self.target.get_lane_count(F64) > 1 else element
        )
        right = hlo.convert(weights, wide) - weight_zero
        if weights.constant is not None:
            right = hlo.constant(weights.constant.astype(wide.dtype) - wide.dtype.type(weight_zero))
        return hlo.convert(product.build_contraction(hlo.convert(x, wide) - x_zero, right, wide), element)

    @staticmethod
    def _compute_column_sums(op: Operation, taps: Array) -> Array:
        if "kernel_layout" not in op.attributes:  # a dot product
            return taps.sum(1, np.int64, keepdims=True)
        return np.asarray(taps.sum(tuple(range(taps.ndim - 1)), np.int64))

    def _can_accumulate_in_i32(self, op: Operation, taps: Array) -> bool:
        largest = bound_magnitude(op.operands[0]) + abs(get_zero_points(op)[0])
        return int(self._compute_column_sums(op, np.abs(taps, dtype=np.int32)).max()) * largest < 1 << 31

    def _build_with_constant_weights(
        self, op: Operation, product: ContractionBuilder, taps: Array, low: int, high: int
    ) -> Value:
        x, dot = op.operands[0], self.target.vectors.dot
        zero: int | Value = get_zero_points(op)[0]
        if (
            dot.weights is I8
            and not zero
            and _is_representable(low, high, I8)
            and (match := _match_zero_point_subtraction(x, product.is_dot))
        ):
            x, zero = match
        is_window = not product.is_dot and is_depthwise(op)
        # Weights whose range fits 8 bits but exceeds i8 are shifted into it; the row sums compensate for the shift.
        excess = max(high - 127, 0) + min(low + 128, 0)
        can_shift = high - low < 256 and product.groups == 1 and taps.shape[-1] > 2 * self.target.get_lane_count(I32)
        if dot.weights is I8 and x.element in BYTES and (_is_representable(low, high, I8) or can_shift):
            if x.element is not dot.activations:
                x, zero = self._flip_signedness(x), zero + (128 if x.element is I8 else -128)
            narrow = (taps - np.int16(excess) if excess else taps).astype(np.int8, copy=False)
            total = product.build_contraction(x, hlo.constant(narrow), I32, zero)
            if excess:
                ones = hlo.constant(np.ones((*taps.shape[:-1], 1), np.int8))
                row_sums = product.build_contraction(x, ones, I32, zero) * excess
                return total - zero * self._compute_column_sums(op, taps) + row_sums
        else:
            x = x if is_window else hlo.convert(x, I16)
            total = product.build_contraction(x, hlo.constant(taps.astype(np.int16, copy=False)), I32, zero)
        return total - zero * self._compute_column_sums(op, taps)

    def _flip_signedness(self, x: Value, depth: int = MAX_FLIP_DEPTH) -> Value:
        """Returns `x` plus or minus 128, in the 8-bit type of the opposite signedness. Where possible, the producer
        is rewritten to compute that value, and the other users of `x` are redirected to it."""
        if x in self._flipped:
            return self._flipped[x]
        op, other, shift = x.op, U8 if x.element is I8 else I8, 128 if x.element is I8 else -128
        if x.constant is not None:
            return hlo.constant((compact_array(x.constant).astype(np.int16) + shift), other, x.shape)
        if op is None or op.name not in (*DATA_MOVEMENT_OPS, "tk.lookup", "stablehlo.convert") or not depth:
            return hlo.bitcast(x ^ (128 if x.element is U8 else -128), other)
        with insert_before(op):
            if op.name in DATA_MOVEMENT_OPS:
                parts = [self._flip_signedness(part, depth - 1) for part in op.operands]
                flipped = build_value(op.name, *parts, type=Tensor(x.shape, other), **op.attributes)
            elif op.name == "tk.lookup":
                flipped = hlo.lookup(op.operands[0], (op["table"].astype(np.int16) + shift).astype(other.dtype))
            elif op.operands[0].element is I32:
                flipped = hlo.convert(_add_inside_clamp(op.operands[0], shift), other)
            else:
                flipped = hlo.bitcast(hlo.convert(op.operands[0], x.scalar) ^ (128 if x.element is U8 else -128), other)
        for user in list(x.users):
            with insert_before(user):
                if user.name == "tk.lookup":
                    user.set_operands([flipped])
                elif (
                    user.name == "stablehlo.convert"
                    and user.result.scalar.kind in "if"
                    and user.result.scalar.bits > 16
                ):
                    user.replace([hlo.convert(flipped, user.result.scalar) - shift])
        self._flipped[x] = flipped
        return flipped


def _add_inside_clamp(x: Value, shift: int) -> Value:
    """Adds `shift` inside any clamp, where it folds into a zero point."""
    op = x.get_defining_op("stablehlo.minimum", "stablehlo.maximum")
    if (
        op is None
        or (bound := get_splat_value(op.operands[1].constant)) is None
        or bound_magnitude(x) >= (1 << 31) - 256
    ):
        return x + shift
    return hlo.apply_op(op.name, _add_inside_clamp(op.operands[0], shift), bound + shift)
