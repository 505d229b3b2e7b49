"""The nodes of a graph or of a function, and the references between them."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tensorkiln.errors import ModelError
from tensorkiln.formats.tensorflow.schema import Message

CONTROL_PORT = -1
BACK_EDGES = ("NextIteration", "RefNextIteration")


class Port(NamedTuple):
    """A reference to a node's result. In a function, `position` indexes the result group named `label`."""

    node: str
    position: int = 0
    label: str = ""

    @staticmethod
    def parse(text: str) -> Port:
        if text.startswith("^"):
            return Port(text[1:], CONTROL_PORT)
        node, *suffixes = text.split(":")
        position = int(suffixes.pop()) if suffixes and suffixes[-1].isdecimal() and len(suffixes[-1]) < 10 else 0
        return Port(node, position, ":".join(suffixes))


class Nodes:
    def __init__(self, nodes: Iterable[Message]) -> None:
        self.by_name: dict[str, Message] = {}
        for node in nodes:
            if self.by_name.setdefault(node.name, node) is not node:
                raise ModelError(f"two nodes are named {node.name[:200]!r}")

    def __getitem__(self, name: str) -> Message:
        if name not in self.by_name:
            raise ModelError(f"there is no node {name[:200]!r}")
        return self.by_name[name]

    def find_required(self, fetches: Iterable[Port], feeds: Collection[Port]) -> dict[str, list[Port]]:
        """Maps each node required to compute `fetches` from `feeds` to its inputs, in file order."""
        inputs: dict[str, list[Port]] = {}
        fed_ports = {*feeds, *(Port(port.node, CONTROL_PORT) for port in feeds)}
        pending = [port for port in fetches if port not in fed_ports]
        while pending:
            if (name := pending.pop().node) not in inputs:
                ports = [Port.parse(text) for text in self[name].input]
                inputs[name] = [port for port in ports if port.position != CONTROL_PORT or port not in fed_ports]
                pending += [port for port in ports if port not in fed_ports]
        return {name: inputs[name] for name in self.by_name if name in inputs}

    def sort_topologically(self, inputs: dict[str, list[Port]], feeds: Collection[Port]) -> Iterator[str]:
        """Yields node names in topological order, ignoring loop back edges. Ties follow file order."""
        finished: dict[str, bool] = {}
        for root in inputs:
            if root in finished:
                continue
            finished[root] = False
            path = [(root, iter(inputs[root]))]
            while path:
                port = next(path[-1][1], None)
                if port is None:
                    name = path.pop()[0]
                    finished[name] = True
                    yield name
                elif port not in feeds and not finished.get(port.node) and self[port.node].op not in BACK_EDGES:
                    if port.node in finished:
                        raise ModelError(f"the node {port.node[:200]!r} depends on itself")
                    finished[port.node] = False
                    path.append((port.node, iter(inputs[port.node])))
