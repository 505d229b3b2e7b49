"""The interpreter, which executes blocks of ops on arrays."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.errors import InputError
from tensorkiln.ir import Block, Operation, Trait, Value
from tensorkiln.ir.types import Array

# Takes (op, *arrays), or (interpreter, op, *arrays) if `needs_interpreter`. Returns an array or a list of arrays.
OpEvaluator = Callable[..., Any]
EVALUATORS: dict[str, OpEvaluator] = {}


def register_evaluator[EvaluatorT: OpEvaluator](
    names: str, needs_interpreter: bool = False
) -> Callable[[EvaluatorT], EvaluatorT]:
    """Registers the decorated function as the evaluator of the ops `names`. The default dialect is StableHLO."""

    def register_function(function: EvaluatorT) -> EvaluatorT:
        for name in names.split():
            qualified_name = name if "." in name else f"stablehlo.{name}"
            EVALUATORS[qualified_name] = (
                function if needs_interpreter else lambda interpreter, *arguments: function(*arguments)
            )
        return function

    return register_function


class StepLimitError(Exception):
    """The interpreter has executed its maximum number of ops."""


class Interpreter:
    def __init__(self, state: dict[str, Array] | None = None, remaining_steps: float = math.inf) -> None:
        self.state = {} if state is None else state
        self.remaining_steps = remaining_steps
        self.values: dict[Value, Array] = {}

    def read_value(self, value: Value) -> Array:
        array = self.values.get(value)
        array = value.constant if array is None else array
        assert array is not None, f"{value} has not been computed"
        return array

    def run_op(self, op: Operation, arrays: Sequence[Array]) -> list[Array]:
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            raise StepLimitError
        if Trait.CONSTANT in op.definition.traits:
            return [op["value"]]
        if op.name not in EVALUATORS:
            raise op.make_unsupported_error("evaluating this op")
        with np.errstate(all="ignore"):
            results = EVALUATORS[op.name](self, op, *arrays)
        return [np.asarray(result) for result in (results if isinstance(results, list) else [results])]

    def run_block(self, block: Block, arguments: Iterable[Array]) -> list[Array]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        remaining_uses: Counter[Value] = Counter()
        for op in block:
            if op is block.last:
                break
            results = self.run_op(op, [self.read_value(operand) for operand in op.operands])
            self.values.update(zip(op.results, results, strict=True))
            remaining_uses.update({result: sum(result.users.values()) for result in op.results})
            for operand in op.operands:
                remaining_uses[operand] -= 1
                if remaining_uses[operand] == 0:
                    del self.values[operand]
        return [self.read_value(value) for value in block.terminator.operands]

    def run_scalar_block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        """Runs a scalar `block` at each index of the broadcast `arguments`."""
        shape = np.broadcast_shapes(*(argument.shape for argument in arguments))
        if all(op.definition.traits & (Trait.ELEMENTWISE | Trait.CONSTANT | Trait.TERMINATOR) for op in block):
            return [np.broadcast_to(result, shape) for result in self.run_block(block, arguments)]
        results = [np.empty(shape, value.scalar.dtype) for value in block.terminator.operands]
        broadcast = [np.broadcast_to(argument, shape) for argument in arguments]
        for index in np.ndindex(shape):
            for result, scalar in zip(results, self.run_block(block, [x[*index, ...] for x in broadcast]), strict=True):
                result[index] = scalar
        return results


def evaluate_op(op: Operation, arrays: Sequence[Array]) -> list[Array]:
    """The results of one op, which may be views of its operands."""
    return Interpreter().run_op(op, arrays)


def call_function(function: Operation, arrays: Sequence[Any], state: dict[str, Array] | None = None) -> list[Array]:
    """Runs `function`. `state` is updated in place; missing entries are initialized from the module's `tk.state`."""
    interpreter, arguments = Interpreter(state), [np.asarray(array) for array in arrays]
    expected = [(argument.shape, argument.scalar.dtype) for argument in function.body.arguments]
    if (actual := [(array.shape, array.dtype) for array in arguments]) != expected:
        raise InputError(f"@{function['sym_name']} expects the arguments {expected}, got {actual}")
    for op in func.get_module(function).body:
        if op.name == "tk.state":
            interpreter.state.setdefault(op["name"], op["initial"])
    return [np.array(result, order="C") for result in interpreter.run_block(function.body, arguments)]
