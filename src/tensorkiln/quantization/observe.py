"""Runs a function and records its intermediate values, including those in loops and branches.

A block becomes a function that also returns `requested_values`. Values inside a loop cannot be returned, so the loop
is replayed from its operands, one iteration at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tensorkiln.dialects import func
from tensorkiln.ir import Block, Operation, Value, insert_op
from tensorkiln.ir.types import Array, get_storage_type

Runnable = Callable[[Sequence[Array]], Sequence[Array]]
Runner = Callable[[Operation], Runnable]  # compiles a module with one entry point, for any input shapes
Observation = dict[Value, list[Array]]  # one array for each time that a value was computed

MAX_ITERATIONS = 10_000  # per loop; later iterations are not observed


class Probe:
    def __init__(self, block: Block, requested_values: Collection[Value], runner: Runner) -> None:
        self.block = block
        self.captured = _get_captured_arguments(block)
        self.observed_values = [
            value for value in (*block.arguments, *(r for op in block for r in op.results)) if value in requested_values
        ]
        self.nested = {
            op: [Probe(region.block, requested_values, runner) for region in op.regions]
            for op in block
            if _can_replay(op)
        }
        replayed = [
            x for op, probes in self.nested.items() for x in (*op.operands, *(c for p in probes for c in p.captured))
        ]
        self.inputs = [*block.arguments, *self.captured]
        needed = dict.fromkeys((*self.observed_values, *replayed, *block.terminator.operands))
        self.outputs = [value for value in needed if value not in self.inputs]
        self.runnable = runner(self._build_module()) if self.outputs else lambda arrays: ()

    def __call__(self, arguments: Sequence[Array]) -> Observation:
        observation: Observation = defaultdict(list)
        self._run_block(arguments, {}, observation)
        return observation

    def _run_block(
        self, arguments: Sequence[Array], outer: dict[Value, Array], observation: Observation
    ) -> list[Array]:
        inputs = [*arguments, *(outer[value] for value in self.captured)]
        arrays_by_value = dict(zip([*self.inputs, *self.outputs], [*inputs, *self.runnable(inputs)], strict=True))
        for value in self.observed_values:
            observation[value].append(arrays_by_value[value])
        for op, (first, second) in self.nested.items():
            operands = [arrays_by_value[operand] for operand in op.operands]
            if op.name == "tfl.if":
                (first if operands[0].all() else second)._run_block((), arrays_by_value, observation)
                continue
            for _ in range(MAX_ITERATIONS):
                if not first._run_block(operands, arrays_by_value, observation)[0].all():
                    break
                operands = second._run_block(operands, arrays_by_value, observation)
        return [arrays_by_value[value] for value in self.block.terminator.operands]

    def _build_module(self) -> Operation:
        """Returns a module with the block as its only entry point, and the original state and private functions."""

        def build_body(*arguments: Value) -> list[Value]:
            mapping = dict(zip(self.inputs, arguments, strict=True))
            sources = [value.op for value in self.block.get_captures() if value not in mapping and value.op]
            for op in (*sources, *list(self.block)[:-1]):
                insert_op(op.clone(mapping))
            return [mapping[value] for value in self.outputs]

        module = func.create_module()
        for op in func.get_module(self.block.terminator).body:
            if op.name != "func.func" or op["sym_visibility"] != "public":
                module.body.insert(op.clone({}))
        func.define_function(module, "tk.probe", [value.type for value in self.inputs], build_body)
        return module


def _get_captured_arguments(block: Block) -> list[Value]:
    """Returns the captured values that must be passed as arguments. Pure ops without operands are cloned instead."""
    return [value for value in block.get_captures() if not value.op or value.op.operands or value.op.has_effect]


def _can_replay(op: Operation) -> bool:
    """A replayed `op` must have no side effects, and all its operands and captures must be arrays."""
    if op.name not in ("tfl.while", "tfl.if") or op.has_effect:
        return False
    inputs = (*op.operands, *(value for region in op.regions for value in _get_captured_arguments(region.block)))
    return all(get_storage_type(value.element) for value in inputs)
