"""Replaces aggregate values by their parts, in the ops that only forward values into and out of regions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.ir import Block, Operation, Value, create_op, insert_into
from tensorkiln.ir.types import Type


@dataclass(frozen=True, slots=True)
class Flattening:
    part_types: Callable[[Type], Sequence[Type] | None]  # None for a type that is not split
    split: Callable[[Value], Sequence[Value]]
    join: Callable[[Sequence[Value]], Value]

    def flatten_types(self, aggregates: Sequence[Type]) -> list[Type]:
        parts = [(aggregate, self.part_types(aggregate)) for aggregate in aggregates]
        return [
            leaf for aggregate, inner in parts for leaf in ([aggregate] if inner is None else self.flatten_types(inner))
        ]

    def flatten_values(self, aggregates: Sequence[Value]) -> list[Value]:
        return [
            leaf
            for x in aggregates
            for leaf in ([x] if self.part_types(x.type) is None else self.flatten_values(self.split(x)))
        ]

    def unflatten_value(self, aggregate: Type, leaves: Iterator[Value]) -> Value:
        parts = self.part_types(aggregate)
        return next(leaves) if parts is None else self.join([self.unflatten_value(part, leaves) for part in parts])

    def flatten_block(self, block: Block) -> None:
        """Flattens a block's arguments."""
        aggregates = block.arguments
        block.arguments = [Value(type) for type in self.flatten_types([aggregate.type for aggregate in aggregates])]
        leaves = iter(block.arguments)
        with insert_into(block, block.first):
            for aggregate in aggregates:
                aggregate.replace_uses(self.unflatten_value(aggregate.type, leaves))

    def flatten_op(self, op: Operation) -> list[Value] | None:
        """Rewrite rule for an op with variadic operands, results and block arguments."""
        if all(self.part_types(value.type) is None for value in (*op.operands, *op.results)):
            return None
        regions, op.regions = op.regions, ()
        for region in regions:
            self.flatten_block(region.block)
        types = [result.type for result in op.results]
        leaves = iter(
            create_op(
                op.name, self.flatten_values(op.operands), self.flatten_types(types), op.attributes, regions
            ).results
        )
        return [self.unflatten_value(type, leaves) for type in types]
