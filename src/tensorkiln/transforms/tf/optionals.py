"""Decomposes an optional into a flag and its components, which are zeros if it has no value."""

from typing import ClassVar

from tensorkiln.ir import Operation, Value
from tensorkiln.transforms.tf.buffers import infer_item_extents
from tensorkiln.transforms.tf.building import build_assert, build_tf, build_vector, constant
from tensorkiln.transforms.tf.hoisting import Hoister
from tensorkiln.transforms.tf.variants import Components, Results, Rules, VariantGroup

_RULES = Rules()


class Optionals(VariantGroup):
    RULES: ClassVar = _RULES
    CREATORS = ("tf.OptionalFromValue", "tf.OptionalNone")

    def get_type_source(self) -> Operation:
        return next((op for op in self.ops if op.name == "tf.OptionalFromValue"), self.ops[0])


@_RULES.on("OptionalNone")
def _lower_none(optionals: Optionals, op: Operation) -> Results:
    hoister = Hoister(optionals.body, op, optionals.values)

    def build_zeros(like: Value) -> Value:
        return build_tf(
            "Fill", build_vector(infer_item_extents(op, (), [(like, 0)], hoister)), constant(0, like.scalar.dtype)
        )

    return [(constant(False), *map(build_zeros, optionals.get_type_source().operands))]


@_RULES.on("OptionalGetValue")
def _lower_get_value(optionals: Optionals, op: Operation, components: Components) -> Results:
    if len(components) - 1 != len(op.results):
        raise op.make_error(f"the optional has {len(components) - 1} components")
    build_assert(components[0], "an optional has no value")
    return components[1:]


_RULES["tf.OptionalFromValue"] = lambda optionals, op, *components: [(constant(True), *components)]
_RULES["tf.OptionalHasValue"] = lambda optionals, op, components: [components[0]]
