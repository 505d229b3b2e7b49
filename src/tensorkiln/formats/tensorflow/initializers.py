"""Initial values of a SavedModel's variables and tables.

Only the restore ops associate checkpoint entries with variables. They are traced from each assignment back to its
source and never executed, so their file name operand is ignored.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow.attributes import decode_tensor
from tensorkiln.formats.tensorflow.checkpoint import Checkpoint, FileReader
from tensorkiln.formats.tensorflow.nodes import CONTROL_PORT, Nodes, Port
from tensorkiln.formats.tensorflow.schema import Message
from tensorkiln.ir.limits import MAX_NESTING_DEPTH
from tensorkiln.ir.types import Array

INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_ASSIGNMENTS = ("Assign", "AssignVariableOp", "LookupTableImportV2", "InitializeTableV2")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IDENTITY_OPS = ("Identity", "PlaceholderWithDefault")


@dataclass(frozen=True, slots=True, eq=False)
class _Scope:
    """The top-level graph, or one function call with the caller's scope and port for each argument."""

    nodes: Nodes
    arguments: Mapping[Port, tuple[_Scope, Port]]

    def find_producer(self, port: Port) -> tuple[_Scope, Message, int]:
        """Returns the scope, node and result index that produce `port`, looking through copies and arguments."""
        scope = self
        for _ in range(MAX_NESTING_DEPTH):
            if port in scope.arguments:
                scope, port = scope.arguments[port]
            elif (node := scope.nodes[port.node]).op in _IDENTITY_OPS and node.input:
                port = Port.parse(node.input[0])
            else:
                return scope, node, port.position
        raise ModelError(f"the node {port.node[:200]!r} depends on itself")


def get_resource_name(node: Message) -> str:
    """Returns the name shared by all nodes that refer to the same variable or table."""
    return str(node.attr["shared_name"].s.decode(errors="replace") or node.name)


class Initializers:
    def __init__(
        self, meta_graph: Message, nodes: Nodes, library: Mapping[str, Message], read_file: FileReader | None
    ) -> None:
        self._read_file = read_file
        self._library = library
        self._visited_functions: set[str] = set()
        self._sources: dict[str, tuple[_Scope, list[Port]]] = {}
        self._constants: dict[tuple[str, _Scope], Array] = {}  # cached: one constant lists all variable names
        roots = [meta_graph.saver_def.restore_op_name]
        roots += [name for key in _INIT_COLLECTIONS for name in meta_graph.collection_def[key].node_list.value]
        if INIT_SIGNATURE in meta_graph.signature_def:
            roots += [info.name for info in meta_graph.signature_def[INIT_SIGNATURE].outputs.values()]
        for root in filter(None, roots):
            self._trace_assignments(_Scope(nodes, {}), [Port.parse(root)], 0)

    def get_initial_values(self, name: str) -> list[Array]:
        """Returns a variable's value or a table's keys and values, or an empty list if `name` has no initializer."""
        if name not in self._sources:
            return []
        scope, ports = self._sources[name]
        try:
            return [self._evaluate_port(scope, port) for port in ports]
        except (ValueError, IndexError, TypeError, AttributeError) as error:
            raise ModelError(f"the ops that restore {name[:200]!r} are corrupt: {error}") from None

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        if self._read_file is None:
            raise ModelError("the variables of a SavedModel are in its directory, so it must be given as a path")
        return Checkpoint("variables/variables", self._read_file)

    def _trace_assignments(self, scope: _Scope, roots: list[Port], depth: int) -> None:
        for name, inputs in scope.nodes.find_required(roots, scope.arguments).items():
            node, data = scope.nodes[name], [port for port in inputs if port.position != CONTROL_PORT]
            if node.op in _ASSIGNMENTS and data:
                self._sources[get_resource_name(scope.find_producer(data[0])[1])] = (scope, data[1:])
                continue
            callee = node.attr["f"].func.name if node.op in _CALLS else node.op
            if callee in self._library and callee not in self._visited_functions and depth < MAX_NESTING_DEPTH:
                self._visited_functions.add(callee)
                function = self._library[callee]
                pairs = zip(function.signature.input_arg, data, strict=False)
                inner = _Scope(Nodes(function.node_def), {Port(arg.name): (scope, port) for arg, port in pairs})
                results = [*function.ret.values(), *function.control_ret.values()]
                self._trace_assignments(inner, [Port.parse(text) for text in results], depth + 1)

    def _evaluate_port(self, scope: _Scope, port: Port, must_be_constant: bool = False) -> Array:
        scope, node, position = scope.find_producer(port)
        if node.op == "Const":
            if (node.name, scope) not in self._constants:
                self._constants[node.name, scope] = decode_tensor(node.attr["value"].tensor)
            return self._constants[node.name, scope]
        if node.op not in ("RestoreV2", "Fill") or must_be_constant:
            raise UnsupportedError(f"a variable or table that {node.op[:100]} initializes is not supported")
        first, second = (
            self._evaluate_port(scope, Port.parse(text), must_be_constant=True) for text in node.input[-2:]
        )
        if node.op == "Fill":
            return np.broadcast_to(second, first)
        return _slice_partition(self._checkpoint.read_tensor(first.flat[position]), second.flat[position].decode())


def _slice_partition(full_tensor: Array, slice_spec: str) -> Array:
    """Returns a variable's partition. `4 6 0,2:-` is the full shape, then `start,length` or `-` (all) per axis."""
    if not slice_spec:
        return full_tensor
    spans = [[int(n) for n in span.split(",")] if span != "-" else None for span in slice_spec.split()[-1].split(":")]
    return np.asarray(full_tensor[tuple(slice(span[0], sum(span)) if span else slice(None) for span in spans)])
