"""Replaces a chain of elementwise ops from one 8-bit value to another with a 256-entry lookup table."""

from typing import NamedTuple

import numpy as np

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.evaluate import evaluate_op
from tensorkiln.ir import Operation, Trait, Value, get_splat_value, insert_before
from tensorkiln.ir.types import I8, U8, Array, Tensor
from tensorkiln.rewrite import erase_dead_code

BYTE_TYPES = (I8, U8)
COSTS = {"tk.lookup": 10, "tk.requantize": 10, "stablehlo.divide": 10}  # others cost 1
MAX_OPS = 64


class Chain(NamedTuple):
    start: Value
    ops: tuple[Operation, ...]  # in order


def tabulate_chains(module: Operation) -> None:
    chains: dict[Value, Chain] = {}
    for op in list(module.walk()):
        if Trait.ELEMENTWISE not in op.definition.traits:
            continue
        varying = [x for x in op.operands if get_splat_value(x.constant) is None]
        operand_chains = [chains.get(x) or Chain(x, ()) for x in varying]
        if len({chain.start for chain in operand_chains}) != 1 or operand_chains[0].start.element not in BYTE_TYPES:
            continue
        chain = Chain(
            operand_chains[0].start, (*dict.fromkeys(inner for chain in operand_chains for inner in chain.ops), op)
        )
        if (
            op.result.element in BYTE_TYPES
            and sum(COSTS.get(inner.name, 1) for inner in chain.ops) > COSTS["tk.lookup"]
        ):
            with insert_before(op):
                lookup_result = hlo.lookup(chain.start, _evaluate_table(chain))
            op.result.replace_uses(lookup_result)
            assert lookup_result.op
            chains[lookup_result] = Chain(chain.start, (lookup_result.op,))
        elif len(chain.ops) < MAX_OPS:
            chains[op.result] = chain
    erase_dead_code(module)


def _evaluate_table(chain: Chain) -> Array:
    low, high = chain.start.scalar.limits
    arrays = {chain.start: np.arange(low, high + 1).astype(chain.start.scalar.dtype)}
    for op in chain.ops:
        operands = [
            arrays[x] if x in arrays else np.full(256, get_splat_value(x.constant), x.scalar.dtype) for x in op.operands
        ]
        placeholders = [Value(Tensor((256,), x.element)) for x in op.operands]
        table_op = Operation(op.name, placeholders, [Tensor((256,), op.result.element)], op.attributes)
        (arrays[op.result],) = evaluate_op(table_op, operands)
    return arrays[chain.ops[-1].result]
