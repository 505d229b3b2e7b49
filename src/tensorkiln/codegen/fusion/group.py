"""A fusion group: the ops of one dispatch, whose intermediate values stay in registers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tensorkiln.codegen.layout import Layout, is_divisibility_chain
from tensorkiln.codegen.memory import View
from tensorkiln.ir import Operation, Trait, Value


def skip_reshapes(value: Value) -> Value:
    """Returns the value before any reshapes, which do not change a layout."""
    while reshape := value.get_defining_op("stablehlo.reshape"):
        value = reshape.operands[0]
    return value


def is_elementwise(op: Operation) -> bool:
    if op.name == "stablehlo.bitcast_convert":
        return op.operands[0].size == op.result.size
    return Trait.ELEMENTWISE in op.definition.traits


class AnchorOp(Protocol):
    """An op that defines a loop nest, and passes each tile of its result to the ops that are fused after it."""

    @property
    def generator(self) -> str:
        """The name of the backend's kernel generator."""

    @property
    def op(self) -> Operation: ...

    @property
    def operands(self) -> Sequence[View | Fusion | None]:
        """For each operand: its view, the ops fused before the anchor, or None for a constant that needs no view."""

    @property
    def suffix_products(self) -> frozenset[int]:
        """The suffix products of its loop nest over the result."""

    def supports_layout(self, layout: Layout) -> bool:
        """Whether a fused op's input or output may have `layout`."""


@dataclass(slots=True, eq=False)
class Fusion:
    """All its values have `size` elements, which correspond in row-major order."""

    size: int
    anchor: AnchorOp | None = None
    ops: dict[Operation, None] = field(default_factory=dict)  # in topological order
    inputs: dict[Value, View] = field(default_factory=dict)
    outputs: list[tuple[Value, View]] = field(default_factory=list)

    @property
    def layouts(self) -> list[Layout]:
        return [view.layout for _, view in (*self.outputs, *self.inputs.items())]

    @property
    def suffix_products(self) -> frozenset[int]:
        base_products = self.anchor.suffix_products if self.anchor else frozenset((1, self.size))
        return base_products.union(*(layout.suffix_products for layout in self.layouts))

    def supports_layouts(self, layouts: Iterable[Layout]) -> bool:
        """Whether one loop nest can traverse `layouts` together with `self.layouts`."""
        added = list(layouts)
        if self.anchor and not all(map(self.anchor.supports_layout, added)):
            return False
        return is_divisibility_chain(self.suffix_products.union(*(layout.suffix_products for layout in added)))
