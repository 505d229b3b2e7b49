"""Result type inference for `tf` ops. An op's types are those of its legalization, so no logic is duplicated."""

from collections.abc import Callable
from typing import Any

from tensorkiln.dialects import tf, tfl
from tensorkiln.dialects.tfl.dimensions import UnresolvedShapeError, get_partial_ints, get_rank, get_shape
from tensorkiln.ir import Block, Operation, Trait, Value, create_op, insert_into
from tensorkiln.ir.types import PartialShape, Tensor, Type, get_tensor_type
from tensorkiln.ir.verify import verify_operands
from tensorkiln.lowering.tf_to_tfl.portable import RULES


def _copy_first_shape(op: Operation) -> list[PartialShape]:
    return [get_shape(op.operands[0])]


def _read_shape_operand(op: Operation) -> list[PartialShape]:
    return [get_partial_ints(op.operands[0])]


def _read_input_sizes(op: Operation) -> list[PartialShape]:
    """`input_sizes` may list only the spatial dimensions, in which case the result's dimensions are dynamic."""
    sizes, rank = get_partial_ints(op.operands[0]), get_rank(op.operands[-1])
    return [sizes if len(sizes) == rank else (None,) * rank]


# Shape functions for the ops that lower directly to StableHLO, in some or all cases, and so have no `tfl` types.
_SHAPE_FUNCTIONS: dict[str, Callable[[Operation], list[PartialShape]]] = {
    "TensorScatterUpdate TensorScatterMin TensorScatterMax MaxPoolGrad MaxPool3DGrad": _copy_first_shape,
    "AvgPoolGrad AvgPool3DGrad": _read_input_sizes,
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": _read_input_sizes,
    """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniform
    StatelessRandomUniformInt StatelessRandomUniformFullInt StatelessRandomNormal StatelessTruncatedNormal
    StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomNormalV2
    StatelessTruncatedNormalV2""": _read_shape_operand,
    "StatelessRandomGetKeyCounter": lambda op: [(1,), (2,)],
    "StatelessRandomGetKeyCounterAlg": lambda op: [(1,), (2,), ()],
}
_SHAPE_FUNCTION_BY_OP = {
    f"tf.{name}": shape_function for names, shape_function in _SHAPE_FUNCTIONS.items() for name in names.split()
}


def _infer_from_table(op: Operation) -> list[Type] | None:
    if op.name not in _SHAPE_FUNCTION_BY_OP:
        return None
    verify_operands(op)
    try:
        shapes = _SHAPE_FUNCTION_BY_OP[op.name](op)
    except UnresolvedShapeError:
        return None
    if len(shapes) != len(op.results) or any(size and size < 0 for shape in shapes for size in shape):
        raise op.make_error(f"the result shapes {shapes} are invalid for {len(op.results)} results")
    return [Tensor(shape, result.element) for shape, result in zip(shapes, op.results, strict=True)]


def infer_result_types(op: Operation) -> list[Type] | None:
    """Returns the result types of `op`, or None if its operands do not determine them."""
    if Trait.ELEMENTWISE in op.definition.traits and op.attributes.get("incompatible_shape_error") is not False:
        verify_operands(op)
        with op.locate_errors():
            return tfl.infer_result_types(op)
    if op.name == "tf.Const":
        return [Tensor(op["value"].shape, op.result.element)]
    scratch = Block()
    clone = scratch.insert(op.clone({}))
    with insert_into(scratch):
        terminator = create_op("func.return", clone.results, ())
    try:
        RULES.apply(scratch)
        return _infer_from_table(op) if clone.block else [value.type for value in terminator.operands]
    finally:
        for built in scratch:
            built.erase()


def build_typed_op(name: str, /, *operands: Value, **attributes: Any) -> Value:
    """Builds the single-result `tf` op `name`, infers its type and returns its result."""
    if name == "tf.Const":
        return create_op(name, (), [get_tensor_type(attributes["value"])], attributes).result
    ((_, element),) = tf.infer_results(name, attributes, [operand.element for operand in operands])
    op = create_op(name, operands, [Tensor(None, element)], attributes)
    (op.result.type,) = infer_result_types(op) or [op.result.type]
    return op.result
