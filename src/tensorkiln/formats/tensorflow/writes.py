"""Finding the variables that a signature writes, without importing it."""

import re
from collections.abc import Iterable, Iterator, Mapping

from tensorkiln.formats.tensorflow.initializers import get_resource_name
from tensorkiln.formats.tensorflow.nodes import CONTROL_PORT, Nodes, Port
from tensorkiln.formats.tensorflow.schema import Message
from tensorkiln.ir.limits import MAX_NESTING_DEPTH

_WRITE_OPS = re.compile(r"Assign|(Resource)?(Scatter|(Sparse)?Apply|StridedSliceAssign)")  # of their first input
_FORWARDING_OPS = re.compile(r"(Ref)?(Identity|Enter|Switch|Merge|Exit)|Assign(Add|Sub)?")  # of their first input
_POSITIONAL_OPS = ("IdentityN", "While", "StatelessWhile")  # a handle's result index equals its operand index


def find_written_variables(nodes: Nodes, fetches: Iterable[Port], library: Mapping[str, Message]) -> set[str]:
    """The resource names of the variables that computing `fetches` may write."""
    written_arguments: dict[str, list[int]] = {}  # by function; negative, since `If` and `Case` have an extra input
    variables: set[str] = set()

    def find_written_arguments(name: str, depth: int) -> list[int]:
        if name not in written_arguments and name in library and depth < MAX_NESTING_DEPTH:
            written_arguments[name], function = [], library[name]
            body = Nodes(function.node_def)
            written = find_written_handles(body, body.by_name, depth + 1)
            arguments = function.signature.input_arg
            written_arguments[name] = [
                i - len(arguments) for i, argument in enumerate(arguments) if argument.name in written
            ]
        return written_arguments.get(name, [])

    def find_written_handles(scope: Nodes, names: Iterable[str], depth: int) -> set[str]:
        origins = set()
        for node in map(scope.__getitem__, names):
            indices = [0] if _WRITE_OPS.match(node.op) else []
            indices += [index for callee in _list_callees(node) for index in find_written_arguments(callee, depth)]
            inputs = _get_data_inputs(node) if indices else []
            origins |= {_find_origin(scope, inputs[i]) for i in indices if -len(inputs) <= i < len(inputs)}
        variables.update(get_resource_name(scope[name]) for name in origins if name in scope.by_name)
        return origins

    find_written_handles(nodes, nodes.find_required(fetches, ()), 0)
    return variables


def _list_callees(node: Message) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)


def _get_data_inputs(node: Message) -> list[Port]:
    return [port for port in map(Port.parse, node.input) if port.position != CONTROL_PORT]


def _find_origin(scope: Nodes, port: Port) -> str:
    """The name of the node or the argument that produces a variable's handle."""
    for _ in range(MAX_NESTING_DEPTH):
        if (node := scope.by_name.get(port.node)) is None:
            break
        index = port.position if node.op in _POSITIONAL_OPS else 0 if _FORWARDING_OPS.fullmatch(node.op) else -1
        if not 0 <= index < len(inputs := _get_data_inputs(node)):
            break
        port = inputs[index]
    return port.node
