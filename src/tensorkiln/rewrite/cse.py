"""Common subexpression elimination, for every dialect."""

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorkiln.ir import OPS, Block, Operation, Trait, compact_array

MAX_COMPARED_BYTES = 1 << 10  # larger arrays are equal only if they are the same memory


def eliminate_common_subexpressions(op: Operation) -> None:
    _eliminate_in_block(op.body, ChainMap())


def _eliminate_in_block(block: Block, available: ChainMap[Hashable, Operation]) -> None:
    for op in block:
        for region in op.regions:
            may_capture = op.name in OPS and not op.definition.traits & (Trait.ISOLATED | Trait.KERNEL_REGIONS)
            for inner in region.blocks:
                _eliminate_in_block(inner, available.new_child() if may_capture else ChainMap())
        if not (op.regions or op.has_effect):
            attributes = _make_key({**op.definition.attributes, **op.attributes})
            key = op.name, op.operands, tuple(result.type for result in op.results), attributes
            if (earlier := available.setdefault(key, op)) is not op:
                op.replace(earlier.results)


def _make_key(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        stored = compact_array(attribute)
        contents = stored.tobytes() if stored.nbytes <= MAX_COMPARED_BYTES else (stored.ctypes.data, stored.strides)
        return stored.dtype, stored.shape, contents
    if isinstance(attribute, dict):
        return tuple((name, _make_key(value)) for name, value in attribute.items())
    if isinstance(attribute, list | tuple):
        return tuple(map(_make_key, attribute))
    return repr(attribute) if isinstance(attribute, float) else attribute  # -0.0 is not 0.0
