"""Legalizes contractions and pools for the target: operand types, explicit padding, and full vectors."""

from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.generators.window import find_pooled_axis
from tensorkiln.backends.cpu.transforms.integers import IntegerLegalizer
from tensorkiln.backends.cpu.transforms.products import ContractionBuilder
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import get_window_axes
from tensorkiln.ir import Operation, Value, create_op, insert_before
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.stablehlo.axes import CONVOLUTIONS, DOTS


def legalize_for_target(module: Operation, target: targets.CpuTarget) -> None:
    integer_legalizer = IntegerLegalizer(target)
    for op in [op for op in module.walk() if op.name in (*DOTS, *CONVOLUTIONS, "stablehlo.reduce_window")]:
        with insert_before(op):
            if op.name == "stablehlo.reduce_window":
                legalized = _legalize_pool(op)
            elif op.result.scalar.is_float:
                x, weights = (hlo.convert(operand, op.result.scalar) for operand in op.operands)
                legalized = ContractionBuilder(op, target).build_contraction(x, weights, op.result.scalar)
            else:
                legalized = integer_legalizer.legalize_contraction(op)
        if legalized:
            op.replace([legalized])
    erase_dead_code(module)


def _legalize_pool(op: Operation) -> Value | None:
    if find_pooled_axis(op) is None:
        return None
    (x, initial), axes, regions = op.operands, get_window_axes(op), [op.regions[0].clone({})]
    if all(
        axis.size in (1, axis.extent)
        and axis[2:] == (axis.stride, 0, 0, 1, 1)
        and axis.output_size * axis.size == axis.extent
        for axis in axes
    ):
        reduced = {"dimensions": tuple(index for index, axis in enumerate(axes) if axis.size > 1)}
        return hlo.reshape(create_op("stablehlo.reduce", [x, initial], None, reduced, regions).result, op.result.shape)
    padded = hlo.pad(x, [(axis.low, axis.high) for axis in axes], initial)
    return create_op(op.name, [padded, initial], None, op.attributes | {"padding": None}, regions).result
