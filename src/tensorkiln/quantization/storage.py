"""Weight-only quantization, without calibration: constants use narrow types, and activations remain floats."""

import functools
from collections.abc import Callable

import numpy as np

from tensorkiln.dialects import tfl
from tensorkiln.ir import Operation, Value, build_value, insert_before
from tensorkiln.ir.types import F32, NONE, Array, Quantized, Tensor
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.options import QuantizationOptions
from tensorkiln.quantization.parameters import create_filter_constant, create_symmetric_constant
from tensorkiln.quantization.ranges import dequantize_array
from tensorkiln.quantization.rounding import compute_channel_scales, round_nearest
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.tfl.conditions import get_constant_array, is_finite

MIN_INT8_WEIGHTS = 1024  # smaller tensors save negligible space, and are often the most sensitive
MIN_FLOAT16_ELEMENTS = 128  # for smaller tensors, the cast op costs more bytes than it saves
LSTM_WEIGHTS = ("input_to_", "recurrent_to_", "cell_to_", "projection_weights")


def store_int8(module: Operation, options: QuantizationOptions) -> None:
    """LiteRT's hybrid kernels quantize their inputs dynamically in each call."""
    _narrow_constants(module, lambda op: _INT8.get(op.name, lambda op: None)(op), options)


def store_float16(module: Operation, options: QuantizationOptions) -> None:
    _narrow_constants(module, functools.partial(_narrow_to_float16, {}), options)


def _narrow_constants(
    module: Operation, narrow: Callable[[Operation], float | None], options: QuantizationOptions
) -> None:
    """`narrow` rewrites an op in place, and returns the relative error of its constants."""
    for op in module.body.walk():
        if op not in options.float_ops:
            with insert_before(op):
                if (error := narrow(op)) is not None:
                    options.errors[op] = error
    erase_dead_code(module)


def _compute_relative_error(exact: Array, rounded: Array) -> float:
    return float(np.linalg.norm(rounded - exact) / max(float(np.linalg.norm(exact)), 1e-30))


def _replace_operands(op: Operation, replacements: dict[Value, Value]) -> None:
    op.set_operands([replacements.get(operand, operand) for operand in op.operands])


def _emit_dequantize(narrow: Value) -> Value:
    return build_value("tfl.dequantize", narrow, type=Tensor(narrow.shape, F32))


def _narrow_to_float16(cache: dict[object, Value], op: Operation) -> float | None:
    errors = []
    for operand in op.operands:
        if not is_finite(operand) or operand.size < MIN_FLOAT16_ELEMENTS:
            continue
        if np.abs(array := get_constant_array(operand)).max() <= np.finfo(np.float16).max:
            if (operand, op.block) not in cache:
                cache[operand, op.block] = _emit_dequantize(tfl.constant(array.astype(np.float16)))
            _replace_operands(op, {operand: cache[operand, op.block]})
            errors.append(_compute_relative_error(array, array.astype(np.float16)))
    return max(errors, default=None)


def _narrow_layer(op: Operation) -> float | None:
    if (layer := Layer.from_op(op)) is None or layer.filter.size < MIN_INT8_WEIGHTS:
        return None
    scales = compute_channel_scales(layer.weights)[..., None]
    steps = round_nearest(layer.weights / scales)
    narrow = create_filter_constant(layer, steps, scales)
    is_grouped = layer.groups > 1 and not layer.is_depthwise
    has_kernel = op.name != "tfl.transpose_conv" and not is_grouped and layer.channels > 1
    _replace_operands(op, {layer.filter: narrow if has_kernel else _emit_dequantize(narrow)})
    if op.name == "tfl.fully_connected":
        op.attributes["asymmetric_quantize_inputs"] = has_kernel
    return _compute_relative_error(layer.weights, steps * scales)


def _narrow_per_tensor(op: Operation, operands: list[Value]) -> float | None:
    """Quantizes `operands` with per-tensor scales, if all are eligible. Returns the maximum relative error."""
    if not all(map(is_finite, operands)) or max(operand.size for operand in operands) < MIN_INT8_WEIGHTS:
        return None
    errors = []
    for operand in operands:
        narrow = create_symmetric_constant(get_constant_array(operand))
        _replace_operands(op, {operand: narrow})
        assert isinstance(narrow.element, Quantized)
        errors.append(
            _compute_relative_error(
                get_constant_array(operand), dequantize_array(get_constant_array(narrow), narrow.element)
            )
        )
    return max(errors)


def _narrow_hybrid_weights(op: Operation, weights: list[Value]) -> float | None:
    if (error := _narrow_per_tensor(op, weights)) is not None:
        op.attributes["asymmetric_quantize_inputs"] = True
    return error


def _narrow_lstm(op: Operation) -> float | None:
    named = zip(op.definition.operands, op.operands, strict=False)
    return _narrow_hybrid_weights(op, [x for name, x in named if name.startswith(LSTM_WEIGHTS) and x.type != NONE])


def _narrow_gather(op: Operation) -> float | None:
    """Gathers from the quantized table, and dequantizes only the gathered rows."""
    if (error := _narrow_per_tensor(op, [op.operands[0]])) is not None:
        rows = build_value(
            op.name, *op.operands, type=Tensor(op.result.partial_shape, op.operands[0].element), **op.attributes
        )
        op.name, op.attributes = "tfl.dequantize", {}
        op.set_operands([rows])
    return error


_INT8: dict[str, Callable[[Operation], float | None]] = {
    **dict.fromkeys(
        ("tfl.conv_2d", "tfl.depthwise_conv_2d", "tfl.fully_connected", "tfl.transpose_conv"), _narrow_layer
    ),
    **dict.fromkeys(("tfl.lstm", "tfl.unidirectional_sequence_lstm"), _narrow_lstm),
    "tfl.batch_matmul": lambda op: _narrow_hybrid_weights(op, [op.operands[1]]),
    "tfl.gather": _narrow_gather,
}
