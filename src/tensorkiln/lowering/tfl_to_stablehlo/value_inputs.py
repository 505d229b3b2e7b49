"""Finds the inputs whose values determine a shape, before shape inference."""

from collections.abc import Iterator, Sequence

from tensorkiln.analysis.tensorflow import infer_difference, infer_partial_constant
from tensorkiln.dialects import func
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import Tensor, get_storage_type

MAX_ELEMENTS = 64

# The operands, by their names in the op table, that lowering needs as constants.
CONSTANT_OPERANDS = {
    "shape",
    "axis",
    "axes",
    "permutation",
    "multiples",
    "sizes",
    "size",
    "strides",
    "paddings",
    "dilations",
}
CONSTANT_OPERANDS |= {"block", "crops", "depth", "count", "k", "dense_shape", "delta", "max_output_size"}
CONSTANT_OPERANDS |= {"concat_dim", "fft_length", "input_sizes", "crop_size", "num_samples", "ksize", "max_output_size"}
CONSTANT_OPERANDS |= {"max_output_size_per_class", "max_total_size", "sample_rate"}
SHAPE_READERS = ("tfl.shape", "tfl.rank", "tf.Shape", "tf.Rank", "tf.Size")


def can_determine_shape(argument: Value) -> bool:
    storage, type = get_storage_type(argument.element), argument.type
    if storage is None or not isinstance(type, Tensor) or (type.is_static and argument.size > MAX_ELEMENTS):
        return False
    return (storage.is_integer and storage.bits >= 32) or (type.is_static and argument.size <= 2)


def find_shape_inputs(function: Operation) -> tuple[str, ...]:
    """Returns the inputs to specialize on. An operand that also depends on large inputs or state contributes none."""
    candidates = {argument for argument in function.body.arguments if can_determine_shape(argument)}
    shape_inputs: set[Value] = set()
    for op in function.walk():
        for operand in _iterate_constant_operands(op):
            if (sources := _find_sources(operand)) <= candidates:
                shape_inputs |= sources
    names = zip(func.get_input_names(function), function.body.arguments, strict=True)
    return tuple(name for name, argument in names if argument in shape_inputs)


def _iterate_constant_operands(op: Operation) -> Iterator[Value]:
    if op.dialect not in ("tfl", "tf"):
        return
    for name, operand in zip(op.definition.operands, op.operands, strict=False):
        if name in CONSTANT_OPERANDS or (op.name, name) == ("tfl.rfft2d", "lengths"):
            yield operand
    if op.name == "tfl.custom" and op["custom_code"] == "Mfcc":
        yield from op.operands[1:]
    if op.name == "tfl.range" and not _has_constant_difference(op.operands[1], op.operands[0]):
        yield from op.operands[:2]
    if op.name == "tfl.slice":
        sizes = op.operands[2].constant
        if sizes is None or any(
            size < 0 and not _is_constant_element(op.operands[1], n) for n, size in enumerate(sizes.flat)
        ):
            yield op.operands[1]
    if (
        op.name == "tfl.strided_slice"
        and not op["offset"]
        and not _has_constant_difference(op.operands[2], op.operands[1])
    ):
        for operand, mask in zip(op.operands[1:3], (op["begin_mask"], op["end_mask"]), strict=True):
            count = min((operand.partial_shape or (None,))[0] or MAX_ELEMENTS, MAX_ELEMENTS)
            if any(
                not (mask | op["shrink_axis_mask"]) >> n & 1 and not _is_constant_element(operand, n)
                for n in range(count)
            ):
                yield operand


def _is_constant_element(vector: Value, index: int) -> bool:
    elements = infer_partial_constant(vector) or ()
    return index < len(elements) and elements[index] is not None


def _has_constant_difference(value: Value, base: Value) -> bool:
    """Whether `value - base` is constant, so that a slice between these bounds has a static shape."""
    return None not in (infer_difference(value, base) or [None])


def _find_sources(value: Value) -> set[Value]:
    """Returns the arguments and state reads on which `value` depends."""
    visited, worklist, sources = {value}, [value], set()
    while worklist:
        value = worklist.pop()
        if (inputs := _get_dependencies(value)) is None:
            sources.add(value)
        worklist += [item for item in inputs or () if item not in visited]
        visited.update(inputs or ())
    return sources


def _get_dependencies(value: Value) -> Sequence[Value] | None:
    if (op := value.op) is None:
        return _get_loop_initial_value(value)
    if op.has_effect:
        return None
    return () if op.name in SHAPE_READERS else op.operands


def _get_loop_initial_value(argument: Value) -> Sequence[Value] | None:
    """Returns the initial value of the loop-carried `argument`, or None if it is not a loop's argument."""
    for user in argument.users:
        op: Operation | None = user
        while op is not None and op.block is not None:
            if argument in op.block.arguments and (loop := op.parent) and loop.name == "tfl.while":
                return loop.operands[op.block.arguments.index(argument) :][:1]
            op = op.parent
    return None
