"""Control flow, calls, checks and state."""

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.errors import InputError
from tensorkiln.evaluate.machine import Interpreter, register_evaluator
from tensorkiln.ir import Block, Operation, compact_array
from tensorkiln.ir.types import Array


def select_branch(op: Operation, selector: Array) -> Block:
    """Returns the block of an `if` or `case` that `selector` selects. An out-of-range index selects the last."""
    index = int(not selector) if op.name == "stablehlo.if" else int(selector)
    return op.regions[index if 0 <= index < len(op.regions) else -1].block


@register_evaluator("if case", needs_interpreter=True)
def _evaluate_branch(interpreter: Interpreter, op: Operation, selector: Array) -> list[Array]:
    return interpreter.run_block(select_branch(op, selector), ())


@register_evaluator("while", needs_interpreter=True)
def _evaluate_while(interpreter: Interpreter, op: Operation, *initial: Array) -> list[Array]:
    condition, body = (region.block for region in op.regions)
    carried = list(initial)
    while interpreter.run_block(condition, carried)[0]:
        carried = interpreter.run_block(body, carried)
        interpreter.run_op(body.terminator, ())  # counts a step, so that an empty loop also reaches the limit
    return carried


@register_evaluator("func.call composite", needs_interpreter=True)
def _evaluate_call(interpreter: Interpreter, op: Operation, *arguments: Array) -> list[Array]:
    callee = func.resolve_symbol(op, op["callee" if op.name == "func.call" else "decomposition"])
    return interpreter.run_block(callee.body, arguments)


@register_evaluator("optimization_barrier return")
def _forward_operands(op: Operation, *values: Array) -> list[Array]:
    return list(values)


@register_evaluator("tk.prefix")
def _evaluate_prefix(op: Operation, x: Array, used: Array) -> Array:
    return x


@register_evaluator("tk.uninitialized")
def _evaluate_uninitialized(op: Operation) -> Array:
    return np.zeros(op.result.shape, op.result.scalar.dtype)


@register_evaluator("tk.check")
def _evaluate_check(op: Operation, condition: Array) -> list[Array]:
    if not compact_array(condition).all():
        raise InputError(op["message"])
    return []


@register_evaluator("tk.read_state", needs_interpreter=True)
def _read_state(interpreter: Interpreter, op: Operation) -> Array:
    return interpreter.state[op["name"]]


@register_evaluator("tk.write_state", needs_interpreter=True)
def _write_state(interpreter: Interpreter, op: Operation, value: Array) -> list[Array]:
    interpreter.state[op["name"]] = value.copy()
    return []
