"""StableHLO on quantized types, as its specification defines it: dequantize, compute in float, quantize."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Trait, Value, create_op, insert_before
from tensorkiln.ir.types import Quantized, Tensor, Type
from tensorkiln.transforms.decompose.predicates import iter_defined_values

CONVERSIONS = {"stablehlo.uniform_quantize", "stablehlo.uniform_dequantize"}
ARITHMETIC = {
    f"stablehlo.{name}"
    for name in ("dot", "dot_general", "convolution", "dynamic_conv", "iota", "cholesky", "triangular_solve",
                 "batch_norm_inference", "batch_norm_training", "batch_norm_grad")
}  # fmt: skip


def decompose_quantized(module: Operation) -> None:
    """Data movement ops operate directly on the storage integers."""
    elements = {value: value.element for value in iter_defined_values(module) if isinstance(value.element, Quantized)}
    worklist = [
        (op, [x.element for x in op.operands], [x.element for x in op.results])
        for op in module.walk()
        if any(value in elements for value in (*op.operands, *op.results))
    ]
    for value in elements:
        value.type = Tensor(value.partial_shape, value.scalar)
    for op, operand_elements, result_elements in worklist:
        if op.name in CONVERSIONS | ARITHMETIC or Trait.ELEMENTWISE in op.definition.traits:
            with insert_before(op):
                op.replace(_compute_in_float(op, operand_elements, result_elements))
        elif op.regions and op.name != "stablehlo.while":
            _check_region_types(op, operand_elements, elements)
    for function in func.get_functions(module).values():
        func.update_type(function)


def _check_region_types(op: Operation, operand_elements: Sequence[Type], elements: dict[Value, Quantized]) -> None:
    if any(elements.get(argument, operand_elements[0]) not in operand_elements for argument in op.body.arguments):
        raise op.make_unsupported_error("a region whose quantized types differ from the operands'")


def _compute_in_float(op: Operation, operand_elements: Sequence[Type], result_elements: Sequence[Type]) -> list[Value]:
    results: Sequence[Value] = [*map(_dequantize_value, op.operands, operand_elements)]
    if op.name not in CONVERSIONS:
        expressed = [element.expressed if isinstance(element, Quantized) else element for element in result_elements]
        types = [Tensor(result.shape, element) for result, element in zip(op.results, expressed, strict=True)]
        results = create_op(op.name, results, types, op.attributes).results
    return [*map(_quantize_value, results, result_elements)]


def _build_parameters(x: Value, element: Quantized) -> list[Value]:
    """The scale and the zero point of each of x's elements."""
    arrays = [element.scales, element.zero_points]
    if element.axis is not None:
        arrays = [array.reshape(-1, *(1,) * (x.rank - element.axis - 1)) for array in arrays]
    for axis, size in element.blocks:
        arrays = [np.repeat(array, size, axis) for array in arrays]
    return [hlo.constant(array, element.expressed, x.shape) for array in arrays]


def _dequantize_value(x: Value, element: Type) -> Value:
    if not isinstance(element, Quantized):
        return x
    scale, zero_point = _build_parameters(x, element)
    return (hlo.convert(x, element.expressed) - zero_point) * scale


def _quantize_value(x: Value, element: Type) -> Value:
    if not isinstance(element, Quantized):
        return x
    scale, zero_point = _build_parameters(x, element)
    clamped = hlo.clamp(
        hlo.convert(x, element.expressed) / scale + zero_point, *element.bounds or element.storage.limits
    )
    return hlo.convert(hlo.apply_op("round_nearest_even", clamped), element.storage)
