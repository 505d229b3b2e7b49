"""Decomposes a TensorMap with integer keys into a key buffer, a value buffer and a size. Lookup is a linear scan."""

import functools
from typing import ClassVar

import numpy as np

from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import I32
from tensorkiln.transforms.tf import buffers
from tensorkiln.transforms.tf.building import build_assert, build_tf, constant
from tensorkiln.transforms.tf.hoisting import Hoister, NotHoistableError
from tensorkiln.transforms.tf.variants import Components, Results, Rules, VariantGroup

_RULES = Rules()


class Maps(VariantGroup):
    RULES: ClassVar = _RULES
    CREATORS = ("tf.EmptyTensorMap",)

    @property
    def inserts(self) -> list[Operation]:
        return [op for op in self.ops if op.name == "tf.TensorMapInsert"]

    def get_type_source(self) -> Operation:
        return (self.inserts or self.ops)[0]


def _find_key(components: Components, key: Value) -> tuple[Value, Value]:
    """Returns whether the map contains `key`, and its index if so."""
    keys, _, size = components
    matches = build_tf("LogicalAnd", build_tf("Equal", keys, key), buffers.build_occupancy_mask(keys, size))
    return build_tf("Any", matches, [0]), build_tf("ArgMax", build_tf("Cast", matches, DstT=I32), 0, output_type=I32)


def _require_key_index(components: Components, key: Value) -> Value:
    has_key, index = _find_key(components, key)
    build_assert(has_key, "the key is not in the map")
    return index


@_RULES.on("EmptyTensorMap")
def _lower_empty(maps: Maps, op: Operation) -> Results:
    if not maps.inserts or not maps.inserts[0].operands[1].scalar.is_integer:
        raise op.make_unsupported_error("a map in which no integer key is inserted")
    hoister = Hoister(maps.body, op, maps.values)
    try:
        capacity = functools.reduce(
            functools.partial(build_tf, "AddV2"), map(hoister.bound_execution_count, maps.inserts)
        )
    except NotHoistableError:
        raise op.make_unsupported_error("a map that grows in a loop with no bound") from None
    capacity = build_tf("Maximum", capacity, 1)  # ArgMax needs a non-empty axis
    _, key, value = maps.inserts[0].operands
    extents = buffers.infer_item_extents(op, (), [(insert.operands[2], 0) for insert in maps.inserts], hoister)
    keys, values = (
        buffers.allocate_buffer(op, capacity, (), key.element),
        buffers.allocate_buffer(op, capacity, extents, value.element),
    )
    return [(keys, values, constant(0, np.int32))]


@_RULES.on("TensorMapInsert")
def _lower_insert(maps: Maps, op: Operation, components: Components, key: Value, value: Value) -> Results:
    keys, values, size = components
    index = build_tf("SelectV2", *_find_key(components, key), size)
    new_size = build_tf("Maximum", size, build_tf("AddV2", index, 1))
    return [(buffers.write_item(keys, index, key), buffers.write_item(values, index, value), new_size)]


@_RULES.on("TensorMapErase")
def _lower_erase(maps: Maps, op: Operation, components: Components, key: Value) -> Results:
    """Overwrites the erased entry with the last one."""
    index, last = _require_key_index(components, key), build_tf("Sub", components[2], 1)
    return [
        (*(buffers.write_item(buffer, index, build_tf("GatherV2", buffer, last, 0)) for buffer in components[:2]), last)
    ]


@_RULES.on("TensorMapLookup")
def _lower_lookup(maps: Maps, op: Operation, components: Components, key: Value) -> Results:
    return [build_tf("GatherV2", components[1], _require_key_index(components, key), 0)]


_RULES["tf.TensorMapHasKey"] = lambda maps, op, components, key: [_find_key(components, key)[0]]
_RULES["tf.TensorMapSize"] = lambda maps, op, components: [components[2]]
_RULES["tf.TensorMapStackKeys"] = lambda maps, op, components: [buffers.slice_prefix(components[0], components[2])]
