"""Decomposes lists, stacks, TensorArrays, maps and optionals into dense tensors."""

from tensorkiln.ir import Operation
from tensorkiln.transforms.tf import resources
from tensorkiln.transforms.tf.canonicalize import canonicalize
from tensorkiln.transforms.tf.functional import inline_functions
from tensorkiln.transforms.tf.lists import Lists
from tensorkiln.transforms.tf.maps import Maps
from tensorkiln.transforms.tf.optionals import Optionals
from tensorkiln.transforms.tf.regions import get_function_bodies
from tensorkiln.transforms.tf.shape_inference import infer_block, infer_shapes
from tensorkiln.transforms.tf.variants import find_variant_groups

KINDS = (Lists, Maps, Optionals)
_CREATORS = {*resources.CREATORS, *(name for kind in KINDS for name in kind.CREATORS)}


def decompose_variants(module: Operation) -> None:
    """Decomposes all kinds in one pass, because a value read from one may determine the item shape of another."""
    if not any(op.name in _CREATORS for op in module.walk()):
        return
    inline_functions(module)
    canonicalize(module)
    resources.convert_to_lists(module)
    canonicalize(module)
    for body in get_function_bodies(module):
        while pending := find_variant_groups(body, KINDS):
            pending[0].decompose_values()
            infer_block(body)
            canonicalize(module)
    infer_shapes(module)
