"""Estimates the execution time of a subgraph on its device."""

import math

from tensorkiln.dialects.stablehlo.shapes import get_extents
from tensorkiln.ir import Block, Operation, Trait, Value, get_splat_value
from tensorkiln.ir.types import Tensor
from tensorkiln.partition.description import COST, CPU, DEFAULT, Device, is_placeable
from tensorkiln.partition.subgraphs import get_alternatives

DEFAULT_TRIP_COUNT = 32  # of a loop whose bound is not a constant
_ZERO_COST_OPS = (
    "stablehlo.reshape",
    "stablehlo.broadcast_in_dim",
    "stablehlo.slice",
    "stablehlo.optimization_barrier",
)


def compute_costs(module: Operation, accelerator: Device = DEFAULT, host: Device = CPU) -> None:
    for variants in get_alternatives(module).values():
        for device in (host, accelerator):
            if function := variants.get(device.name):
                function.attributes[COST] = round(device.call + _estimate_block_cost(function.body, device), 2)


def estimate_transfer_cost(value: Value, accelerator: Device) -> float:
    return accelerator.latency + (_get_static_size(value) and value.size * value.scalar.size) / accelerator.bandwidth


def _get_static_size(value: Value) -> int:
    return value.size if isinstance(value.type, Tensor) and value.type.is_static else 0


def _estimate_block_cost(block: Block, device: Device) -> float:
    return sum(_estimate_op_cost(op, device) for op in block if is_placeable(op) and op.name not in _ZERO_COST_OPS)


def _estimate_op_cost(op: Operation, device: Device) -> float:
    if op.name == "stablehlo.while":
        return _estimate_trip_count(op) * (
            device.kernel + sum(_estimate_block_cost(region.block, device) for region in op.regions)
        )
    if op.name in ("stablehlo.if", "stablehlo.case"):
        return device.kernel + max(_estimate_block_cost(region.block, device) for region in op.regions)
    if count := _count_multiplies(op):
        return device.kernel + count / (
            device.integer_multiplies if op.result.scalar.is_integer else device.float_multiplies
        )
    elements = max(map(_get_static_size, op.results + (op.operands if op.regions else ())), default=0)
    if op.name == "stablehlo.reduce_window":
        elements = _get_static_size(op.results[0]) * math.prod(op["window_dimensions"])
    elif op.name in ("stablehlo.sort", "stablehlo.fft"):
        elements *= elements.bit_length()
    return (Trait.ELEMENTWISE not in op.definition.traits) * device.kernel + elements / device.elements


def _count_multiplies(op: Operation) -> int:
    if not op.results or not all(map(_get_static_size, op.operands + op.results)):
        return 0
    if "kernel_layout" in op.definition.attributes:
        return op.result.size * math.prod(get_extents(op.operands[1].shape, op["kernel_layout"][1:]))
    if "lhs_contracting_dimensions" in op.definition.attributes:
        return op.result.size * math.prod(get_extents(op.operands[0].shape, op["lhs_contracting_dimensions"]))
    return 0


def _estimate_trip_count(loop: Operation) -> int:
    comparison = loop.body.terminator.operands[0].get_defining_op("stablehlo.compare")
    bound = comparison and get_splat_value(comparison.operands[1].constant)
    return bound if isinstance(bound, int) and bound > 0 else DEFAULT_TRIP_COUNT
