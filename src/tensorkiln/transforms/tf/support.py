"""Reports all the unsupported ops of a model in one error."""

from collections.abc import Iterable

from tensorkiln.dialects import func, tf
from tensorkiln.dialects.tf.state_ops import DECLARED, STRING
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Operation, Value

MAX_LISTED_OPS = 40
MAX_SUGGESTED_INPUTS = 6


def _describe_unsupported(op: Operation) -> str | None:
    name = op.name.removeprefix("tf.")[:60]
    if op.dialect != "tf" or op.name in ("tf.Const", "tf.Assert"):
        return None
    if op.name not in tf.RESULTS and op.name not in DECLARED:
        return name
    has_strings = STRING in (value.element for value in op.operands + op.results)
    return f"{name} of strings" if has_strings and not op.regions and op.results else None


def _compute_backward_slice(values: Iterable[Value], boundary: set[Value]) -> set[Value]:
    """Returns `values` and their transitive operands, without traversing past `boundary`."""
    visited: set[Value] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in visited:
            visited.add(value)
            if value.op and value not in boundary:
                pending += [operand for op in value.op.walk() for operand in op.operands]
    return visited


def _suggest_inputs(function: Operation, unsupported_ops: list[Operation]) -> list[str]:
    """Returns the names of inputs with which the outputs need none of `unsupported_ops`, or [] if there are none."""
    boundary = {result for op in unsupported_ops for result in op.results}
    outputs = function.body.terminator.operands
    needed = _compute_backward_slice(outputs, boundary)
    names = [
        name for name, x in zip(func.get_input_names(function), function.body.arguments, strict=True) if x in needed
    ]
    for op in unsupported_ops:
        for index, result in enumerate(op.results):
            if result in needed:
                is_node = op.location.name and "@" not in op.location.name and op.block is function.body
                if not is_node or result in outputs or result.element == STRING:
                    return []
                names.append(op.location.name[:100] + (f":{index}" if index else ""))
    return names if len(names) <= MAX_SUGGESTED_INPUTS and needed & boundary else []


def check_support(module: Operation) -> None:
    descriptions = {op: description for op in module.walk() if (description := _describe_unsupported(op))}
    if not descriptions:
        return
    names = sorted(set(descriptions.values()))
    message = "unsupported TensorFlow ops: " + ", ".join(names[:MAX_LISTED_OPS])
    if len(names) > MAX_LISTED_OPS:
        message += f" and {len(names) - MAX_LISTED_OPS} more"
    message += f" (the first is at {str(next(iter(descriptions)).location)[:150]})"
    entries = list(func.get_entry_points(module).values())
    is_graph = len(entries) == 1 and not any(op.dialect == "tfl" for op in module.walk())
    if is_graph and (input_names := _suggest_inputs(entries[0], list(descriptions))):
        message += "; to run the rest, cut the graph with --inputs " + ",".join(input_names)
    raise UnsupportedError(message)
