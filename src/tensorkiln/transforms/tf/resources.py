"""Converts stacks and TensorArrays, which are mutated in place, to TensorLists carried through loops and branches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects.tf.state_ops import VARIANT
from tensorkiln.ir import Block, Operation, Value, build_value, create_op, insert_before
from tensorkiln.ir.types import Tensor
from tensorkiln.transforms.tf import lists, regions
from tensorkiln.transforms.tf.building import constant

LIST = Tensor((), VARIANT)

# Maps (op, the op that created its resource, the resource's current list) to (the updated list, the op's results).
Rewrite = Callable[[Operation, Operation, Value], tuple[Value, Sequence[Value]]]


def _build_list_op(name: str, *operands: Value, **attributes: Any) -> Value:
    return build_value(f"tf.TensorList{name}", *operands, type=LIST, **attributes)


def _build_item_shape(op: Operation) -> Value:
    shape = op.attributes.get("element_shape")
    return constant(-1 if shape is None else [-1 if extent is None else extent for extent in shape], np.int32)


def _build_flow() -> list[Value]:
    return [constant(0, np.float32)]


def _create_read_rewrite(name: str) -> Rewrite:
    def rewrite(op: Operation, root: Operation, content: Value) -> tuple[Value, Sequence[Value]]:
        shape = [_build_item_shape(op)] if name in ("GetItem", "Gather") else []
        types = [result.type for result in op.results]
        return content, create_op(f"tf.TensorList{name}", [content, *op.operands[1:-1], *shape], types).results

    return rewrite


def _create_write_rewrite(name: str, *operand_indices: int) -> Rewrite:
    def rewrite(op: Operation, root: Operation, content: Value) -> tuple[Value, Sequence[Value]]:
        operands = [op.operands[index] for index in operand_indices]
        options = {
            lists.RESIZES: root["dynamic_size"],
            lists.ACCUMULATES: root.attributes.get(lists.ACCUMULATES, False),
        }
        return _build_list_op(name, content, *operands, **options), _build_flow()

    return rewrite


def _rewrite_pop(op: Operation, root: Operation, content: Value) -> tuple[Value, Sequence[Value]]:
    remaining_list, item = create_op(
        "tf.TensorListPopBack", [content, _build_item_shape(root)], [LIST, op.result.type]
    ).results
    return remaining_list, [item]


_ARRAY_REWRITES: dict[str, Rewrite] = {
    "tf.TensorArrayReadV3": _create_read_rewrite("GetItem"),
    "tf.TensorArrayGatherV3": _create_read_rewrite("Gather"),
    "tf.TensorArrayConcatV3": _create_read_rewrite("Concat"),
    "tf.TensorArraySizeV3": _create_read_rewrite("Length"),
    "tf.TensorArrayWriteV3": _create_write_rewrite("SetItem", 1, 2),
    "tf.TensorArrayScatterV3": _create_write_rewrite("ScatterIntoExistingList", 2, 1),
    "tf.TensorArraySplitV3": lambda op, root, _: (
        _build_list_op("Split", op.operands[1], constant(-1, np.int32), op.operands[2]),
        _build_flow(),
    ),
}
_STACK_REWRITES: dict[str, Rewrite] = {
    "tf.StackPushV2": lambda op, root, content: (_build_list_op("PushBack", content, op.operands[1]), op.operands[1:]),
    "tf.StackPopV2": _rewrite_pop,
}


def _thread_resource(
    block: Block, content: Value, root: Operation, rewrites: Mapping[str, Rewrite], enclosing_ops: set[Operation]
) -> Value:
    """Rewrites the uses of the resource `root` in `block`, and returns its list at the end of the block."""
    for op in block:
        if root.results[0] in op.operands:
            if op.name not in rewrites:
                raise op.make_unsupported_error("a stack or a TensorArray as an operand")
            with insert_before(op):
                content, results = rewrites[op.name](op, root, content)
            op.replace(results)
        elif op in enclosing_ops and op.name == regions.LOOP:
            condition, body = regions.get_blocks(op)
            condition_argument, body_argument, content = regions.add_loop_variable(op, content)
            if _thread_resource(condition, condition_argument, root, rewrites, enclosing_ops) is not condition_argument:
                raise op.make_unsupported_error("a condition that changes a stack or a TensorArray")
            regions.add_yield_operands(
                body.terminator, [_thread_resource(body, body_argument, root, rewrites, enclosing_ops)]
            )
        elif op in enclosing_ops:
            for branch in regions.get_blocks(op):
                regions.add_yield_operands(
                    branch.terminator, [_thread_resource(branch, content, root, rewrites, enclosing_ops)]
                )
            content = regions.add_result(op, LIST)
    return content


def _create_gradient_arrays(module: Operation) -> None:
    """Creates one accumulating clone of each TensorArray per gradient `source`."""
    gradient_arrays: dict[tuple[Operation, str], Operation] = {}
    for op in [op for op in module.walk() if op.name == "tf.TensorArrayGradV3"]:
        root = op.operands[0].get_defining_op("tf.TensorArrayV3")
        if root is None or root.block is None or root["dynamic_size"]:
            raise op.make_unsupported_error("the gradient of a TensorArray that grows or is selected at run time")
        if (key := (root, op["source"])) not in gradient_arrays:
            gradient_arrays[key] = root.block.insert(root.clone({}), root)
            gradient_arrays[key].attributes[lists.ACCUMULATES] = True
        op.replace([gradient_arrays[key].results[0], op.operands[1]])


# For each op that creates a resource: the op that creates its list, its element type attribute, and its rewrites.
CREATORS = {
    "tf.StackV2": ("tf.EmptyTensorList", "elem_type", _STACK_REWRITES),
    "tf.TensorArrayV3": ("tf.TensorListReserve", "dtype", _ARRAY_REWRITES),
}


def convert_to_lists(module: Operation) -> None:
    _create_gradient_arrays(module)
    for root in [op for op in module.walk() if op.name in CREATORS]:
        assert root.block is not None
        list_creator, element, rewrites = CREATORS[root.name]
        enclosing_ops = {ancestor for user in root.results[0].users for ancestor in user.get_ancestors()}
        with insert_before(root):
            dtype = root.attributes.get(element)
            content = build_value(
                list_creator, _build_item_shape(root), root.operands[0], type=LIST, element_dtype=dtype
            )
            for flow in root.results[1:]:
                flow.replace_uses(_build_flow()[0])
        _thread_resource(root.block, content, root, rewrites, enclosing_ops)
        root.erase()
