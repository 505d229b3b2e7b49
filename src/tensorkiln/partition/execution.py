"""Runs a partitioned function, transferring a value only when it is used on another device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Array
from tensorkiln.partition.description import get_subgraph_calls
from tensorkiln.partition.xla import XlaFunction

Runner = Callable[[Sequence[Array]], Sequence[Array]]


class Step(NamedTuple):
    runner: Runner
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dead_values: list[Value]  # inputs whose last use is this step


class Partitioned:
    """`runners` maps each callee's name to its runner."""

    def __init__(self, function: Operation, runners: Mapping[str, Runner]) -> None:
        body, calls = function.body, get_subgraph_calls(function)
        self._inputs, self._outputs = body.arguments, body.terminator.operands
        self._constants = {x: x.constant for op in body for x in op.results if x.constant is not None}
        last_user = {operand: op for op in body for operand in op.operands}
        self._steps = [
            Step(runners[op["callee"].name], op.operands, op.results, [x for x in op.operands if last_user[x] is op])
            for op in calls
        ]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        on_host: dict[Value, Any] = {**self._constants, **dict(zip(self._inputs, arrays, strict=True))}
        on_device: dict[Value, Any] = {}
        transfer: Callable[[Any], Any]
        for runner, inputs, outputs, dead_values in self._steps:
            if isinstance(runner, XlaFunction):
                local_values, remote_values, transfer = on_device, on_host, runner.to_device
            else:
                local_values, remote_values, transfer = on_host, on_device, np.asarray
            local_values.update(
                {value: transfer(remote_values[value]) for value in inputs if value not in local_values}
            )
            local_values.update(zip(outputs, runner([local_values[value] for value in inputs]), strict=True))
            for value in dead_values:
                local_values.pop(value, None)
                remote_values.pop(value, None)
        return [np.array(on_host[value] if value in on_host else on_device[value]) for value in self._outputs]
