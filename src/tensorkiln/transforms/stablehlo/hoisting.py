"""Hoisting a recurrent layer's input projection out of its loop.

A loop's computation on one slice of a loop-invariant tensor, and on constants, can be done for all slices before
the loop. That replaces many memory-bound matrix-vector products with one matrix product.
"""

from typing import NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Block, Operation, Trait, Value, build_value, create_op, insert_before
from tensorkiln.ir.types import Tensor
from tensorkiln.loader.lengths import GROWTH
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.stablehlo.axes import DOTS, build_batched_dot, get_zero_points

MAX_ELEMENTS = 1 << 22


class Sliced(NamedTuple):
    """A value in a loop, as entry `iteration` of the tensor `stacked`, which is defined outside it."""

    stacked: Value
    iteration: Value
    is_costly: bool
    dynamic_size: Value | None  # number of valid entries, or None if all are


def hoist_projections(module: Operation) -> None:
    for loop in [op for op in module.walk() if op.name == "stablehlo.while"]:
        _hoist_from_loop(loop)
    erase_dead_code(module)


def _hoist_from_loop(loop: Operation) -> None:
    inside = {op.block for op in loop.walk() if op is not loop}
    sliced: dict[Value, Sliced] = {}
    for op in loop.regions[1].block:
        if len(op.results) != 1:
            continue
        varying = [sliced.get(x) for x in op.operands if x.constant is None]
        sliced_operands = [operand for operand in varying if operand]
        with insert_before(loop):
            if op.name == "stablehlo.dynamic_slice" and _is_outside(op.operands[0], loop, inside):
                sliced_result = _match_slice(op)
            elif (
                sliced_operands
                and len(sliced_operands) == len(varying)
                and len({(s.iteration, s.stacked.shape[0]) for s in sliced_operands}) == 1
            ):
                stacked = _vectorize_op(op, sliced_operands[0], sliced)
                is_costly = op.name in DOTS or any(operand.is_costly for operand in sliced_operands)
                sliced_result = sliced_operands[0]._replace(stacked=stacked, is_costly=is_costly) if stacked else None
            else:
                sliced_result = None
        if sliced_result:
            sliced[op.result] = sliced_result
    for value, (stacked, iteration, is_costly, dynamic_size) in sliced.items():
        assert value.op
        if is_costly:
            with insert_before(loop):
                needed = hlo.prefix(stacked, 0, dynamic_size) if dynamic_size else stacked
            with insert_before(value.op):
                entry = hlo.dynamic_slice(needed, [iteration, *[0] * value.rank], (1, *value.shape))
                value.replace_uses(hlo.reshape(entry, value.shape))


def _is_outside(x: Value, loop: Operation, inside: set[Block | None]) -> bool:
    return x.op.block not in inside if x.op else all(x not in region.block.arguments for region in loop.regions)


def _match_slice(op: Operation) -> Sliced | None:
    (x, *starts), sizes = op.operands, op.result.shape
    sliced_axes = [axis for axis, extent in enumerate(x.shape) if sizes[axis] != extent]
    if len(sliced_axes) != 1 or sizes[axis := sliced_axes[0]] != 1:
        return None
    leading = hlo.transpose(x, [axis, *(other for other in range(x.rank) if other != axis)])
    dynamic_size = prefix.operands[1] if (prefix := x.get_defining_op("tk.prefix")) and prefix["axis"] == axis else None
    return Sliced(hlo.reshape(leading, (x.shape[axis], *sizes)), starts[axis], False, dynamic_size)


def _vectorize_op(op: Operation, prototype: Sliced, sliced: dict[Value, Sliced]) -> Value | None:
    """Builds `op` on operands with an extra leading axis. Returns None if that is unsupported or too large."""
    count, max_elements = (
        prototype.stacked.shape[0],
        MAX_ELEMENTS * (GROWTH if prototype.dynamic_size else 1),
    )  # a padded tensor is only partly used
    if not isinstance(op.result.type, Tensor) or count * op.result.size > max_elements:
        return None
    shape, first = (count, *op.result.shape), sliced.get(op.operands[0])
    if Trait.ELEMENTWISE in op.definition.traits:
        operands = [sliced[x].stacked if x in sliced else hlo.constant(x.constant, None, shape) for x in op.operands]
        return build_value(op.name, *operands, type=Tensor(shape, op.result.element), **op.attributes)
    if first is None or any(x.constant is None for x in op.operands[1:]):
        return None
    x, constants = first.stacked, [hlo.constant(x.constant) for x in op.operands[1:]]
    if op.name == "stablehlo.reshape":
        return hlo.reshape(x, shape)
    if op.name == "stablehlo.broadcast_in_dim":
        return hlo.broadcast_to(x, shape, [0, *np.add(op["broadcast_dimensions"], 1)])
    if op.name == "stablehlo.reduce":
        axes = {"dimensions": tuple(axis + 1 for axis in op["dimensions"])}
        return create_op(op.name, [x, *constants], None, axes, [op.regions[0].clone({})]).result
    if op.name in DOTS and op.result.shape[0] == 1:
        rows = hlo.reshape(x, (1, -1, x.shape[-1]))
        return hlo.reshape(
            build_batched_dot(rows, *constants, result_element=op.result.scalar, zero_points=get_zero_points(op)), shape
        )
    return None
