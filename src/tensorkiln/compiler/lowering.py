"""From a module of any dialect to StableHLO with static shapes and non-quantized element types."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.compiler import pass_table
from tensorkiln.compiler.pass_manager import Pipeline, run_pipeline
from tensorkiln.dialects import func
from tensorkiln.dialects.func.inlining import drop_unused_functions
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.ir import Operation, Value, insert_into, verify
from tensorkiln.ir.limits import MAX_NESTING_DEPTH, check_tensor
from tensorkiln.ir.types import I32, Array, Tensor, tensor
from tensorkiln.loader.lengths import SHORTEST, Lengths
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bounded, open_type
from tensorkiln.lowering.tfl_to_stablehlo.common import cast_from_storage


def lower_module(
    module: Operation,
    signatures: Iterable[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Array] | None = None,
    lengths: Lengths = (),
) -> None:
    """Retains the entry points in `signatures`, or all. Inputs with `values` remain as unused arguments.

    The extent of an axis in `lengths` is a capacity, and a new trailing argument for each holds its actual length.
    """
    if signatures is not None:
        _retain_signatures(module, list(signatures))
    for function in func.get_entry_points(module).values():
        _specialize_function(function, shapes or {}, values or {})
    try:
        if not any(op.dialect.startswith("tf") for op in module.walk()):
            run_pipeline(module, pass_table.NORMALIZE_STABLEHLO)
            verify(module)  # against the provided shapes, since StableHLO's shapes are not inferred again
        with _bound_lengths(module, lengths):
            lower_tf_ops(module)
        run_pipeline(module, pass_table.build_tfl_lowering_pipeline())
    except RecursionError:
        if not _exceeds_nesting_limit(module):
            raise
        raise UnsupportedError(f"the model nests too deeply; the limit is {MAX_NESTING_DEPTH}") from None


def _exceeds_nesting_limit(module: Operation) -> bool:
    """Inlining can nest regions more deeply than any reader allows. This walk does not recurse."""
    ops = [module]
    for _ in range(MAX_NESTING_DEPTH):
        ops = [inner for op in ops for region in op.regions for block in region.blocks for inner in block]
    return bool(ops)


def find_value_inputs(module: Operation, signature: str) -> tuple[str, ...]:
    """The inputs whose values determine a shape, so that each value needs a separate compilation."""
    from tensorkiln.lowering.tfl_to_stablehlo.value_inputs import can_determine_shape, find_shape_inputs

    is_lowered = all(op.dialect not in ("tfl", "tf", "tf_executor") for op in module.walk())
    if is_lowered or not any(map(can_determine_shape, func.get_entry_points(module)[signature].body.arguments)):
        return ()
    copy = module.clone({})
    _retain_signatures(copy, [signature])
    try:
        lower_tf_ops(copy)
    except UnsupportedError:  # possibly caused only by unknown shapes; otherwise lowering reports it
        return ()
    run_pipeline(copy, [pass_table.INLINE])
    return find_shape_inputs(func.get_entry_points(copy)[signature])


def lower_tf_ops(
    module: Operation, build_pipeline: Callable[[], Pipeline] = pass_table.build_tf_lowering_pipeline
) -> None:
    """Runs the pipeline only if the module has `tf` or Flex ops, since importing its passes is slow."""
    if any(op.name == "tfl.custom" and op["custom_code"].startswith("Flex") for op in module.walk()):
        run_pipeline(module, pass_table.build_flex_pipeline())
    if any(op.dialect in ("tf", "tf_executor") for op in module.walk()):
        run_pipeline(module, build_pipeline())


@contextlib.contextmanager
def _bound_lengths(module: Operation, lengths: Lengths) -> Iterator[None]:
    """The axes in `lengths` are dynamic within the block, and bounded after it."""
    if not lengths:
        yield
        return
    (function,) = func.get_entry_points(module).values()
    arguments = function.body.arguments
    padded_values = [Value(arguments[index].type) for index, _ in lengths]
    for index, axis in lengths:
        arguments[index].type = open_type(arguments[index].shape, axis, arguments[index].element)
    func.update_type(function)
    yield
    names = func.get_input_names(function)
    with insert_into(function.body, function.body.first, function.location):
        for padded_value, (index, axis) in zip(padded_values, lengths, strict=True):
            arguments.append(length := Value(Tensor((), I32)))
            arguments[index].replace_uses(
                bounded(padded_value, axis, hlo.clamp(length, SHORTEST, padded_value.shape[axis]))
            )
            arguments[index] = padded_value
    function.attributes["tk.inputs"] = (*names, *(f"length of {names[index]}" for index, _ in lengths))
    function.attributes["tk.lengths"] = lengths
    func.update_type(function)


def _retain_signatures(module: Operation, signatures: list[str]) -> None:
    """Signatures share their state, so the initializers of the removed ones move to the first retained one."""
    entries = func.get_entry_points(module)
    if missing := [name for name in signatures if name not in entries]:
        raise InputError(f"there is no signature {missing[0]!r}; the model has {', '.join(entries)}")
    if entries.keys() - signatures and any(op.dialect == "tf" for op in module.walk()):
        from tensorkiln.transforms.tf.variables import mark_written_variables

        mark_written_variables(module)
    for name, function in entries.items():
        if name not in signatures:
            function.attributes["sym_visibility"] = "private"
            for call in [op for op in function.body if op.name == "tfl.call_once" and signatures]:
                body = entries[signatures[0]].body
                body.insert(call, body.first)
    drop_unused_functions(module)


def _specialize_function(function: Operation, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Array]) -> None:
    body = function.body
    for name, argument in zip(func.get_input_names(function), body.arguments, strict=True):
        if name in shapes or name in values:
            argument.type = tensor(shapes[name] if name in shapes else np.shape(values[name]), argument.element)
        if not (isinstance(argument.type, Tensor) and argument.type.is_static):
            raise InputError(f"the input {name!r} is a {argument.type}, and needs a static shape")
        check_tensor(argument.type)
        if name in values:
            with insert_into(body, body.first):
                constant = hlo.constant(np.array(values[name]), argument.scalar, argument.shape)
                argument.replace_uses(cast_from_storage(constant, argument.element))
    func.update_type(function)
