"""Decomposes a variant into its component tensors, through loops and branches."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar

from tensorkiln.dialects.tf.state_ops import is_handle
from tensorkiln.ir import Block, Operation, Value, insert_before
from tensorkiln.ir.types import Tensor
from tensorkiln.ir.verify import verify_operands
from tensorkiln.transforms.tf import regions
from tensorkiln.transforms.tf.hoisting import sink_op
from tensorkiln.transforms.tf.regions import BRANCHES, LOOP

Components = tuple[Value, ...]
Links = dict[Value, list[Sequence[Value]]]  # for each variant, the sets of values that must be in its group
Results = Sequence[Value | Components]
Rule = Callable[..., Results]


class Rules(dict[str, Rule]):
    def on(self, names: str) -> Callable[[Rule], Rule]:
        def register_rule(rule: Rule) -> Rule:
            self.update({f"tf.{name}": rule for name in names.split()})
            return rule

        return register_rule


class VariantGroup:
    """A group of variants that flow into one another, and so must have components of the same types.

    A subclass has a rule for each op, which takes the op and its operands and returns its results. In a rule, a
    variant of the group is represented by the tuple of its components.
    """

    RULES: ClassVar[Rules]
    CREATORS: ClassVar[Collection[str]]

    def __init__(self, body: Block, seed: Value, links: Links, order: Mapping[Operation, int]) -> None:
        self.body = body
        self.values = {seed}
        pending = [seed]
        while pending:
            new = {value for group in links.get(pending.pop(), ()) for value in group} - self.values
            self.values |= new
            pending += new
        self.ops = sorted({op for value in self.values for op in (value.op, *value.users) if op}, key=order.__getitem__)
        self.components: dict[Value, Components] = {}

    def get_type_source(self) -> Operation:
        """Returns the op whose operand types determine the component types. It sets the decomposition order."""
        return self.ops[0]

    def decompose_values(self) -> None:
        for op in self.ops:
            if op.name not in (*self.RULES, LOOP, *BRANCHES, regions.YIELD):
                raise op.make_unsupported_error("a list, a map or an optional as an operand")
            if op.name in self.CREATORS:
                sink_op(op)
        self._rewrite_block(self.body)
        for op in reversed(self.ops):
            if op.regions:
                regions.drop_results(op, {index for index, result in enumerate(op.results) if result in self.values})
            elif op.name != regions.YIELD:
                op.erase()

    def _rewrite_block(self, block: Block) -> None:
        for op in block:
            if op.name in (LOOP, *BRANCHES):
                self._rewrite_regions(op)
            elif op.name in self.RULES and not self.values.isdisjoint(op.operands + op.results):
                verify_operands(op)
                with insert_before(op), op.locate_errors():
                    results = self.RULES[op.name](self, op, *map(self._map_operand, op.operands))
                for old, new in zip(op.results, results, strict=False):
                    if isinstance(new, Value):
                        old.replace_uses(new)
                    else:
                        self.components[old] = new

    def _map_operand(self, value: Value) -> Value | Components:
        return self._get_components(value) if value in self.values else value

    def _get_components(self, value: Value) -> Components:
        if value not in self.components:
            raise self.ops[0].make_unsupported_error(
                "a list, a map or an optional that is an input or nested in another"
            )
        return self.components[value]

    def _rewrite_regions(self, op: Operation) -> None:
        indices = [index for index, result in enumerate(op.results) if result in self.values]
        for index in indices if op.name == LOOP else ():
            carried = [
                regions.add_loop_variable(op, component) for component in self._get_components(op.operands[index])
            ]
            old_values = (*(block.arguments[index] for block in regions.get_blocks(op)), op.results[index])
            self.components.update(zip(old_values, zip(*carried, strict=True), strict=True))
        for block in regions.get_blocks(op):
            self._rewrite_block(block)
        for index in indices:
            for terminator in regions.get_yields(op):
                regions.add_yield_operands(terminator, components := self._get_components(terminator.operands[index]))
            if op.name != LOOP:
                types = [Tensor(None, component.element) for component in components]
                self.components[op.results[index]] = tuple(regions.add_result(op, type) for type in types)


def _build_links(body: Block, ops: Collection[str], creators: Collection[str]) -> Links:
    def iter_linked_values() -> Iterator[Sequence[Value]]:
        for op in body.walk():
            if op.name in (LOOP, *BRANCHES):
                yield from (
                    regions.get_tied_values(op, index)
                    for index, result in enumerate(op.results)
                    if is_handle(result.element)
                )
            elif op.name in ops and op.name not in creators and op.name != "tf.OptionalGetValue":
                operands = op.operands if op.name == "tf.AddN" else op.operands[:1]
                yield [value for value in (*operands, *op.results[:1]) if is_handle(value.element)]

    links: Links = {}
    for group in iter_linked_values():
        for value in group:
            links.setdefault(value, []).append(group)
    return links


def find_variant_groups(body: Block, kinds: Sequence[type[VariantGroup]]) -> list[VariantGroup]:
    """Returns the groups in decomposition order, since the shapes read from one may determine those of the next."""
    order = {op: index for index, op in enumerate(body.walk())}
    groups = []
    for kind in kinds:
        creators = [op for op in order if op.name in kind.CREATORS]
        if invalid := next((op for op in creators if len(op.results) != 1), None):
            raise invalid.make_error(f"expected 1 result, got {len(invalid.results)}")
        if seeds := [op.result for op in creators]:
            links = _build_links(body, kind.RULES, kind.CREATORS)
            groups += [kind(body, seed, links, order) for seed in seeds]
    return sorted(groups, key=lambda group: order[group.get_type_source()])
