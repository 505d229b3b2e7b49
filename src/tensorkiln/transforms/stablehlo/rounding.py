"""Marking the float products that must not be contracted into a fused multiply-add.

Where a product is converted to an integer, its last bit can change the result by one. It must therefore be the same
on targets with and without the instruction.
"""

import itertools

from tensorkiln.ir import Operation, Trait

MAX_VISITED_OPS = 24  # after one product


def mark_rounded_products(module: Operation) -> None:
    for op in module.walk():
        if op.name == "stablehlo.multiply" and op.result.scalar.is_float and _reaches_integer(op):
            op.attributes["tk.rounds"] = True


def _reaches_integer(product: Operation) -> bool:
    worklist = [product]
    for op in itertools.islice(worklist, MAX_VISITED_OPS):
        if op.result.scalar.is_integer:
            return True
        for user in op.result.users:
            is_elementwise = Trait.ELEMENTWISE in user.definition.traits or user.name == "stablehlo.reshape"
            if is_elementwise and user not in worklist:
                worklist.append(user)
    return False
