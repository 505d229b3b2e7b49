"""Converts nodes to functions that each contain one `tf_executor.graph`, with an island per non-control-flow op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.dialects import func, tf
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tf.executor_ops import CONTROL, SINK, SOURCE, TOKEN
from tensorkiln.dialects.tf.state_ops import HANDLES, TYPE_LISTS
from tensorkiln.errors import ModelError, RequirementError
from tensorkiln.formats.tensorflow.attributes import decode_attributes, decode_element_type
from tensorkiln.formats.tensorflow.initializers import get_resource_name
from tensorkiln.formats.tensorflow.nodes import BACK_EDGES, CONTROL_PORT, Nodes, Port
from tensorkiln.formats.tensorflow.schema import Message
from tensorkiln.ir import OPS, Block, Location, Operation, Region, Symbol, Value, create_op, insert_into
from tensorkiln.ir.constraints import INTEGER
from tensorkiln.ir.types import F32, I32, Array, Opaque, Tensor, Type
from tensorkiln.ir.verify import verify_attributes

Results = list[tuple[str, Type]]  # (label, element type) per result
UNKNOWN_ELEMENT = Opaque("!tf_type.unknown")
VARIABLES = ("VarHandleOp", "Variable", "VariableV2")

# Result labels of the executor's control flow nodes. All but `value_index` have the type of the data input.
_CONTROL_FLOW_LABELS = {
    "Switch": ("output_false", "output_true"),
    "_SwitchN": ("outputs",),
    "Merge": ("output", "value_index"),
    "Enter": ("output",),
    "Exit": ("output",),
    "LoopCond": ("output",),
    "ControlTrigger": (),
}
_ALIASES = {f"Ref{name}": name for name in ("Switch", "Merge", "Enter", "Exit", "Identity")}


class Importer:
    """Imports a graph into a module, followed by the functions and variables that it references."""

    def __init__(self, library: Mapping[str, Message], initial_values: Callable[[str], list[Array]]) -> None:
        self.module = func.create_module()
        self.library = library
        self._initial_values = initial_values
        self._callees: dict[str, bool] = {}  # function name -> whether it has been imported
        self._variables: set[str] = set()

    def add_entry_point(
        self, name: str, nodes: Nodes, feeds: Mapping[Port, Type], fetches: Sequence[Port], **attributes: Any
    ) -> None:
        self._define_function(name, _Graph(self, nodes, ""), feeds, fetches, attributes)
        while pending := [callee for callee, is_imported in self._callees.items() if not is_imported]:
            for callee in pending:
                self._callees[callee] = True
                self._add_function(callee)

    def _add_function(self, name: str) -> None:
        if name not in self.library or name in func.get_entry_points(self.module):
            raise ModelError(f"there is no function {name[:200]!r}")
        function = self.library[name]
        feeds = {Port(arg.name): Tensor(None, decode_element_type(arg.type)) for arg in function.signature.input_arg}
        fetches = [Port.parse(function.ret.get(arg.name, "")) for arg in function.signature.output_arg]
        fetches += [Port(node, CONTROL_PORT) for node in sorted(function.control_ret.values())]
        graph = _Graph(self, Nodes(function.node_def), f"@{name}")
        self._define_function(name, graph, feeds, fetches, {"sym_visibility": "private"})

    def _define_function(
        self, name: str, graph: _Graph, feeds: Mapping[Port, Type], fetches: Sequence[Port], attributes: dict[str, Any]
    ) -> None:
        def build_body(*arguments: Value) -> Sequence[Value]:
            return graph.build_graph(dict(zip(feeds, arguments, strict=True)), fetches)

        func.define_function(self.module, name, feeds.values(), build_body, **attributes)

    def import_attributes(self, node: Message) -> dict[str, Any]:
        """Returns the attributes of `node`, and imports the functions and the variable that it references."""
        attributes = decode_attributes(node)
        if node.op in self.library:
            attributes = {"f": Symbol(node.op)}
        for value in attributes.values():
            for symbol in value if isinstance(value, tuple) else (value,):
                if isinstance(symbol, Symbol):
                    self._callees.setdefault(symbol.name, False)
        if node.op in VARIABLES:
            name = attributes["shared_name"] = get_resource_name(node)
            if name not in self._variables and _is_numeric_type(attributes.get("dtype")):
                self._variables.add(name)
                for initial in self._initial_values(name)[:1]:
                    self.module.body.insert(Operation("tk.state", attributes={"name": name, "initial": initial}))
        elif node.op == "HashTableV2" and all(
            _is_numeric_type(attributes.get(f"{key}_dtype")) for key in ("key", "value")
        ):
            attributes.update(zip(("keys", "values"), self._initial_values(get_resource_name(node)), strict=False))
        return attributes


def _is_numeric_type(element: object) -> bool:
    return isinstance(element, Type) and not isinstance(element, Opaque)


def infer_node_results(
    node: Message, attributes: Mapping[str, Any], elements: Sequence[Type], library: Mapping[str, Message]
) -> Results | None:
    """Returns the label and element type of each result of `node`, or None for an unknown op."""
    kind = _ALIASES.get(node.op, node.op)
    name = f"tf.{kind}"
    try:
        if kind in library:
            return [(arg.name, decode_element_type(arg.type)) for arg in library[kind].signature.output_arg]
        if kind in _CONTROL_FLOW_LABELS:
            output_count = attributes.get("num_outs") if kind == "_SwitchN" else 1
            require(
                INTEGER.accepts(output_count), f"the attribute num_outs must be an integer, got {output_count!r:.80}"
            )
            require(elements or not _CONTROL_FLOW_LABELS[kind], "expected at least 1 data input, got 0")
            output_count = min(output_count or 0, tf.MAX_RESULT_COUNT)
            return [
                (label, I32 if label == "value_index" else elements[0]) for label in _CONTROL_FLOW_LABELS[kind]
            ] * output_count
        if name in TYPE_LISTS:
            type_list = attributes.get(TYPE_LISTS[name], ())
            is_valid = isinstance(type_list, tuple) and all(isinstance(element, Type) for element in type_list)
            require(is_valid, f"the attribute {TYPE_LISTS[name]} must be a list of types, got {type_list!r:.80}")
            return [("output", element) for element in type_list]
        return tf.infer_results(name, {**attributes, **HANDLES}, elements) if name in tf.RESULTS else None
    except RequirementError as error:
        raise ModelError(f"{name} at {node.name}: {error}") from None


class _Graph:
    def __init__(self, importer: Importer, nodes: Nodes, suffix: str) -> None:
        self._importer = importer
        self._nodes = nodes
        self._location_suffix = suffix  # appended to location names
        self._values: dict[Port, Value] = {}
        self._tokens: dict[str, Value] = {}
        self._used_ports: dict[str, set[Port]] = {}

    def build_graph(self, feeds: dict[Port, Value], fetches: Sequence[Port]) -> Sequence[Value]:
        inputs = self._nodes.find_required(fetches, feeds)
        for port in (*fetches, *(port for ports in inputs.values() for port in ports)):
            self._used_ports.setdefault(port.node, set()).add(port)
        self._values.update(feeds)
        back_edges = [name for name in inputs if self._nodes[name].op in BACK_EDGES]
        block = Block()
        with insert_into(block):
            for name in back_edges:
                self._add_back_edge_source(self._nodes[name])
            for name in self._nodes.sort_topologically(inputs, feeds):
                with insert_into(block, location=Location(name + self._location_suffix)):
                    self._add_node(self._nodes[name], inputs[name])
            fetched = create_op("tf_executor.fetch", map(self._get_value, fetches), ()).operands
        types = [value.type for value in fetched if value.type is not CONTROL]
        return create_op("tf_executor.graph", (), types, None, [Region(block)]).results

    def _get_value(self, port: Port) -> Value:
        if port not in self._values:
            raise ModelError(f"the node {port.node[:200]!r} has no result {port.label[:100]}:{port.position}")
        return self._values[port]

    def _record_results(self, name: str, labels: Iterable[str], results: Sequence[Value]) -> None:
        """Maps ports to `results`, the last of which is the control token. A fed port retains its feed value."""
        counts: dict[str, int] = {}
        for position, (label, result) in enumerate(zip(labels, results, strict=False)):
            self._values.setdefault(Port(name, position), result)
            self._values.setdefault(Port(name, counts.get(label, 0), label), result)
            counts[label] = counts.get(label, 0) + 1
        if len(counts) == 1:  # a single label is redundant, so the op table's label need not match the file's
            for port in self._used_ports.get(name, ()):
                if 0 <= port.position < len(results) - 1:
                    self._values.setdefault(port, results[port.position])
        self._values[Port(name, CONTROL_PORT)] = results[-1]

    def _add_back_edge_source(self, node: Message) -> None:
        source = create_op(SOURCE, (), [Tensor(None, decode_element_type(node.attr["T"].type)), TOKEN, CONTROL])
        self._tokens[node.name] = source.results[1]
        self._record_results(node.name, ["output"], source.results[::2])

    def _add_node(self, node: Message, inputs: list[Port]) -> None:
        data = [self._get_value(port) for port in inputs if port.position != CONTROL_PORT]
        controls = [self._get_value(port) for port in inputs if port.position == CONTROL_PORT]
        kind = _ALIASES.get(node.op, node.op)
        if kind in BACK_EDGES:
            check_node(create_op(SINK, [self._tokens[node.name], *data, *controls], ()), len(data) + 1)
            return
        if kind in ("Placeholder", "PlaceholderV2"):
            raise ModelError(f"the outputs need the placeholder {node.name[:200]!r}, which is not among the inputs")
        attributes = self._importer.import_attributes(node)
        results = infer_node_results(node, attributes, [value.element for value in data], self._importer.library)
        if results is None:
            results = self._guess_results(node, attributes)
        is_constant = kind == "Const" and hasattr(attributes.get("value"), "strides")
        types = [Tensor(attributes["value"].shape if is_constant else None, element) for _, element in results]
        if kind in _CONTROL_FLOW_LABELS:
            outer = create_op(f"tf_executor.{kind}", [*data, *controls], [*types, CONTROL], attributes)
            check_node(outer, len(data))
        else:
            island = Block()
            with insert_into(island):
                op = create_op(
                    "tf.LegacyCall" if kind in self._importer.library else f"tf.{kind}", data, types, attributes
                )
                create_op("tf_executor.yield", op.results, ())
            check_node(op, len(data))
            if kind == "Const" and not (is_constant and node.attr["value"].tensor.dtype == node.attr["dtype"].type):
                raise op.make_error("its value does not have its type")
            outer = create_op("tf_executor.island", controls, [*types, CONTROL], None, [Region(island)])
        self._record_results(node.name, [label for label, _ in results], outer.results)

    def _guess_results(self, node: Message, attributes: Mapping[str, Any]) -> Results:
        """Returns enough results for an unknown op's users. If it stays live, it is reported later with any others."""
        counts: dict[str, int] = {}
        for port in sorted(self._used_ports.get(node.name, ())):
            counts[port.label] = min(port.position + 1, tf.MAX_RESULT_COUNT)
        element = get_declared_element(node, attributes) or UNKNOWN_ELEMENT
        return [(label, element) for label, count in counts.items() for _ in range(count)]


def get_declared_element(node: Message, attributes: Mapping[str, Any]) -> Type | None:
    """Returns the result type implied by TensorFlow's attribute naming conventions, or None."""
    if node.op == "Dequantize" and "dtype" not in attributes:
        return F32
    candidates = (attributes.get(name) for name in ("dtype", "out_type", "Tout", "T"))
    return next((element for element in candidates if isinstance(element, Type)), None)


def check_node(op: Operation, operand_count: int) -> None:
    """Checks the input count and the attribute kinds, which passes rely on."""
    if (definition := OPS.get(op.name)) is None:
        return
    if not definition.accepts_operand_count(operand_count) or definition.regions != 0 or op.name == "tf.Yield":
        raise op.make_error(f"expected the inputs ({', '.join(definition.operands)}), not {operand_count}")
    verify_attributes(op)
