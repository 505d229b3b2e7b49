"""The pass that assigns quantized types, and inserts casts between integer and float ops."""

import math
from collections.abc import Collection

import numpy as np

from tensorkiln.dialects import func, tfl
from tensorkiln.errors import InputError
from tensorkiln.ir import Block, Operation, Value, build_value, insert_before, insert_into
from tensorkiln.ir.types import F32, I8, U8, Quantized, Scalar, Tensor, Type, make_quantized_type
from tensorkiln.quantization import table
from tensorkiln.quantization.calibrate import Statistics
from tensorkiln.quantization.groups import Groups, Slot, is_activation
from tensorkiln.quantization.layers import Layer
from tensorkiln.quantization.options import QuantizationOptions
from tensorkiln.quantization.parameters import Rounder, create_symmetric_constant
from tensorkiln.quantization.ranges import create_covering_type, quantize_array
from tensorkiln.rewrite import erase_dead_code

MAX_SCALE_RATIO = 1 << 6  # above this ratio, an int8 add can overflow the 16 bits of LiteRT's vector kernel


def quantize_module(module: Operation, options: QuantizationOptions) -> None:
    plan = _Plan(module, options.storage, options.statistics, options.float_ops)
    for function in func.get_entry_points(module).values():
        plan.assign_io_types(function, options.input_type, options.output_type)
    plan.assign_movement_types()
    plan.assign_operand_types(options.errors)
    plan.apply_types()


class _Plan:
    def __init__(
        self, module: Operation, storage: Scalar, statistics: Statistics, retained_ops: Collection[Operation]
    ) -> None:
        self.module, self.storage, self.statistics = module, storage, statistics
        self.groups = Groups(module, storage)
        excluded_ops = {*retained_ops, *_find_shape_arithmetic(module)}
        self.integer_ops = {
            op: Layer.from_op(op) for op in module.walk() if op not in excluded_ops and self._has_kernel(op)
        }
        self.value_types: dict[Value, Quantized] = {}  # the values that become integers
        self.operand_types: dict[Slot, Quantized] = {}  # the operands that must be integers
        self.casts: dict[tuple[Value, Type, Block | None], Value] = {}

    def get_quantized_type(self, value: Value) -> Quantized | None:
        return self.groups[value].required_type or self.statistics.types.get(value)

    def _has_kernel(self, op: Operation) -> bool:
        activations = list(filter(is_activation, op.operands + op.results))
        if (
            op.name not in table.RESCALING[self.storage]
            or not activations
            or not all(map(self.get_quantized_type, activations))
        ):
            return False
        if op.name in table.LAYERS:
            return Layer.from_op(op) is not None
        constants = [x.constant for x in op.operands if x.constant is not None]
        is_hybrid = any(isinstance(x.element, Quantized) for x in op.operands)
        if is_hybrid or not all(np.isfinite(constant).all() for constant in constants):
            return False
        return op.name not in ("tfl.add", "tfl.sub") or self._preserves_precision(op)

    def _preserves_precision(self, op: Operation) -> bool:
        """An add computes at its coarser operand's scale, so with an attention mask the other operand rounds to 0."""
        *operands, result = (element.scale for x in (*op.operands, op.result) if (element := self._get_value_type(x)))
        return max(operands) < MAX_SCALE_RATIO * result

    def assign_io_types(self, function: Operation, input_type: Scalar, output_type: Scalar) -> None:
        terminator = function.body.terminator
        for name, argument in zip(func.get_input_names(function), function.body.arguments, strict=True):
            if argument.element is F32 and input_type is not F32:
                self.value_types[argument] = self._get_io_type(name, argument, input_type)
        for position, (name, result) in enumerate(
            zip(func.get_output_names(function), terminator.operands, strict=True)
        ):
            if result.element is F32 and output_type is not F32:
                self.operand_types[terminator, position] = self._get_io_type(name, result, output_type)

    def _get_io_type(self, name: str, value: Value, storage: Scalar) -> Quantized:
        if (element := self._get_value_type(value)) is None:
            raise InputError(f"{name} cannot be an integer, since it has no calibrated or trained range")
        return make_quantized_type(U8, element.scale, element.zero_point + 128) if storage is U8 else element

    def _get_value_type(self, value: Value) -> Quantized | None:
        if (array := value.constant) is None:
            return self.get_quantized_type(value)
        return create_covering_type(float(array.min(initial=0)), float(array.max(initial=0)), self.storage)

    def assign_movement_types(self) -> None:
        """Quantizes data movement ops if their source is an integer, or if no consumer needs floats."""
        constrained_slots = {slot for constraint in self.groups.constraints for slot in constraint.slots}

        def is_integer(op: Operation) -> bool:
            return op in self.integer_ops or op.name in table.CASTS

        integer_groups = {
            group
            for group in self.groups
            if any(map(is_integer, group.producers))
            or any(member in self.value_types for member in group.members)
            or all(
                is_integer(use[0]) or use in constrained_slots or use in self.operand_types
                for use in self.groups.get_numeric_uses(group)
            )
        }
        for constraint in self.groups.constraints:
            if self.groups[constraint.values[0]] in integer_groups and (
                element := self.get_quantized_type(constraint.values[0])
            ):
                self.value_types.update(dict.fromkeys(constraint.values, element))
                self.operand_types.update(dict.fromkeys(constraint.slots, element))

    def assign_operand_types(self, errors: dict[Operation, float]) -> None:
        rounder = Rounder(self.statistics.moments)
        for op, layer in self.integer_ops.items():
            self.value_types.update(
                {x: result_type for x in op.results if x.element is F32 and (result_type := self.get_quantized_type(x))}
            )
            variance = 0.0
            with insert_before(op):
                if layer and (x := self._get_value_type(layer.x)):
                    *parameters, variance = rounder.quantize_parameters(layer, x, self.value_types[op.result])
                    for role, value in zip(("filter", "bias"), parameters, strict=True):
                        _set_operand(op, layer.positions[role], value)
                elif (
                    op.name == "tfl.batch_matmul"
                    and (weights := op.operands[1].constant) is not None
                    and self.storage is I8
                ):
                    _set_operand(op, 1, create_symmetric_constant(weights))
            for position, operand in enumerate(op.operands):
                if operand.element is F32 and (element := self._get_value_type(operand)):
                    self.operand_types[op, position] = element
            op.attributes.pop("pot_scale_int16", None)
            op.attributes.pop("asymmetric_quantize_inputs", None)
            errors[op] = self._estimate_error(op, variance)

    def _estimate_error(self, op: Operation, variance: float) -> float:
        """Returns the relative error from rounding the weights, the results, and operands that have no producer."""
        inputs = [x for x in op.operands if is_activation(x) and not self.groups[x].producers]
        squares = 0.0
        for value in (*op.results, *inputs):
            if (histogram := self.statistics.histograms.get(value)) and histogram.power:
                noise = histogram.estimate_noise(self.statistics.types[value]) + (variance if value.op is op else 0)
                squares += noise / histogram.power
        return math.sqrt(squares)

    def apply_types(self) -> None:
        for value, element in self.value_types.items():
            value.type = Tensor(value.partial_shape, element)
        for op in self.module.walk():
            if op.name not in table.SHAPE_ONLY | table.CASTS:
                for position, operand in enumerate(op.operands):
                    if operand in self.value_types or (op, position) in self.operand_types:
                        with insert_before(op):
                            _set_operand(
                                op,
                                position,
                                self._insert_cast(operand, self.operand_types.get((op, position), F32), op),
                            )
        for op in self.module.walk():
            if op.name == "tfl.quantize" and op.operands[0].element == op.result.element:
                op.replace(op.operands)
        erase_dead_code(self.module)
        for function in func.get_functions(self.module).values():
            func.update_type(function)

    def _insert_cast(self, value: Value, element: Type, user: Operation) -> Value:
        if value.constant is not None and isinstance(element, Quantized):
            return tfl.constant(quantize_array(value.constant, element), element)
        if (source := value.get_defining_op("tfl.dequantize")) and isinstance(
            source_type := source.operands[0].element, Quantized
        ):
            value = source.operands[0] if source_type.scales.size == 1 and source_type.storage.bits >= 8 else value
        if value.element == element:
            return value
        anchor = _find_outermost_user(value, user)
        if (key := (value, element, anchor.block)) not in self.casts:
            assert anchor.block is not None
            type = Tensor(value.partial_shape, element)
            with insert_into(anchor.block, anchor, value.op.location if value.op else None):
                is_float = element is F32
                self.casts[key] = (
                    build_value("tfl.dequantize", value, type=type)
                    if is_float
                    else build_value("tfl.quantize", value, type=type, qtype=type)
                )
        return self.casts[key]


def _find_shape_arithmetic(module: Operation) -> set[Operation]:
    """Returns the ops that compute on shapes only. Their cost is negligible, and quantization would change shapes."""
    shape_ops: set[Operation] = set()
    for op in module.walk():
        sources = [x.op for x in op.operands if x.constant is None]
        if op.name in table.SHAPE_ONLY or (sources and not op.regions and shape_ops.issuperset(sources)):
            shape_ops.add(op)
    return shape_ops


def _find_outermost_user(value: Value, user: Operation) -> Operation:
    """Returns the ancestor of `user` in the block that defines `value`, so that a cast stays out of loops."""
    while (
        user.block
        and user.parent
        and value not in user.block.arguments
        and not (value.op and value.op.block is user.block)
    ):
        user = user.parent
    return user


def _set_operand(op: Operation, position: int, value: Value) -> None:
    op.set_operands([*op.operands[:position], value, *op.operands[position + 1 :]])


def find_float_ops(module: Operation) -> list[Operation]:
    """The ops that still read or write floats, other than the casts and the control flow."""
    exempt = table.CASTS | table.SHAPE_ONLY | {"tfl.yield"}
    return [
        op
        for op in module.walk()
        if op.dialect == "tfl" and op.name not in exempt and not op.regions
        if any(map(is_activation, op.operands + op.results))
    ]
