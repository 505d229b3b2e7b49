"""Seeded mutation of one op's operands, attributes and results. The module must then lower or raise `Error`.

For a longer run: MUTATIONS=100 pytest -k mutated
"""

import os
import random
import warnings

import numpy as np

from support.compiling import run_passes
from tensorkiln import Error
from tensorkiln.backends.cpu import targets
from tensorkiln.compiler import code_generation
from tensorkiln.compiler.lowering import find_value_inputs, lower_module
from tensorkiln.dialects import func
from tensorkiln.formats.mlir import hlo_attributes
from tensorkiln.formats.mlir.reader import prepare_for_passes
from tensorkiln.formats.mlir.structure import check_structure
from tensorkiln.ir import Operation, Trait, Value, verify
from tensorkiln.ir.types import BOOL, C64, F16, F32, F64, I8, I32, I64, U8, Tensor, get_storage_type

INTEGERS = (0, 0, 1, 2, 3, 5, 9, 100, -1, -1, -2, -9, (1 << 31) - 1, -(1 << 31))
FLOATS = (0.0, -1.0, 1e-40, 3e38, float("inf"), float("nan"))
ELEMENTS = (BOOL, I8, U8, I32, I64, F16, F32, F64, C64)
CONSTANT_OPS = {"tf": "tf.Const", "tfl": "tfl.pseudo_const"}
MISTYPED_VALUES = (1, 0.5, "text", (), (1, 2), ("text",), I32)


def mutate_list(items, mutate_item, rng):
    items, index = list(items), rng.randrange(len(items) or 1)
    match rng.randrange(6):
        case 0:
            del items[index : index + 1]
        case 1:
            items.insert(index, items[index] if items else 1)
        case 2:
            items = items[: rng.randrange(2)]
        case _:
            items[index : index + 1] = [mutate_item(items[index] if items else 1, rng)]
    return tuple(items)


def mutate_shape(shape, rng):
    return mutate_list(shape, lambda size, rng: rng.choice((0, 1, size + 1)), rng)


def mutate_value(value, rng):
    match value:
        case bool():
            return not value
        case int():
            return rng.choice(INTEGERS)
        case float():
            return rng.choice(FLOATS)
        case tuple():
            return mutate_list(value, mutate_value, rng)
        case str():
            return rng.choice(("", "text", value[1:], value + value[-1:], "SAME", "EXPLICIT", "NCHW"))
    return value


def create_operand(op, function, type, array):
    """Returns a constant before `op`, or a new argument of `function` if `array` is None."""
    if array is None:
        function.body.arguments.append(Value(type))
        return function.body.arguments[-1]
    name = CONSTANT_OPS.get(op.dialect, "stablehlo.constant")
    array = np.resize(array.real, type.shape).astype(get_storage_type(type.element).dtype)
    return op.block.insert(Operation(name, (), [type], {"value": array}), op).result


def mutate_operand(op, function, rng):
    index = rng.randrange(len(op.operands))
    operand = op.operands[index]
    if not (isinstance(operand.type, Tensor) and operand.type.is_static and get_storage_type(operand.element)):
        return
    array, shape, element = operand.constant, operand.shape, operand.element
    match rng.randrange(4 if array is None else 8):
        case 0:
            element = rng.choice(ELEMENTS)
        case 1 | 2 | 3:
            shape = mutate_shape(shape, rng)
        case 4:
            array = None
        case _ if array.size:
            array = array.copy()
            array.flat[rng.randrange(array.size)] = np.array(
                rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
            ).astype(array.dtype)
    replacement = create_operand(op, function, Tensor(shape, element), array)
    op.set_operands([*op.operands[:index], replacement, *op.operands[index + 1 :]])


def mutate_operand_count(op, function, rng):
    operands, index = list(op.operands), rng.randrange(len(op.operands))
    operands[index : index + 1] = rng.choice(([], [operands[index]] * 2, [rng.choice(operands)]))
    op.set_operands(operands)


def mutate_attribute(op, function, rng):
    if not op.definition.attributes:
        return mutate_operand(op, function, rng)
    name = rng.choice(list(op.definition.attributes))
    value = op.attributes.get(name, op.definition.attributes[name])
    op.attributes[name] = mutate_value(value, rng) if rng.randrange(5) else rng.choice(MISTYPED_VALUES)
    if op.attributes[name] is op.definition.attributes[name]:
        del op.attributes[name]
    return None


def mutate_result(op, function, rng):
    if not op.results or not rng.randrange(4):
        op.results = (*op.results, Value(op.operands[0].type, op))
    elif len(op.results) > 1 and rng.randrange(2):
        op.results[-1].replace_uses(op.results[0])
        op.results = op.results[:-1]
    elif isinstance((result := rng.choice(op.results)).type, Tensor):
        if result.type.is_static and rng.randrange(2):
            result.type = Tensor(mutate_shape(result.shape, rng), result.element)
        else:
            result.type = Tensor(result.partial_shape, rng.choice(ELEMENTS))


def mutate_element_type(op, function, rng):
    """Changes one element type consistently, so that checks for equal types pass. Operands may become constants."""
    old, new, is_constant = rng.choice(op.operands).element, rng.choice(ELEMENTS), rng.randrange(2)
    operands = list(op.operands)
    for index, operand in enumerate(operands):
        if operand.element == old and isinstance(operand.type, Tensor) and operand.type.is_static:
            array = np.ones(operand.shape) if is_constant and operand.constant is None else operand.constant
            operands[index] = create_operand(op, function, Tensor(operand.shape, new), array)
    op.set_operands(operands)
    for result in op.results:
        if result.element == old and isinstance(result.type, Tensor):
            result.type = Tensor(result.partial_shape, new)


MUTATIONS = (
    *[mutate_operand] * 7, *[mutate_attribute] * 3, *[mutate_element_type] * 2, mutate_operand_count, mutate_result
)  # fmt: skip


def mutate_module(original, seed):
    """Returns a copy of `original` with one mutated op in its first entry point."""
    module, rng = original.clone({}), random.Random(seed)
    function = next(iter(func.get_entry_points(module).values()))
    ops = [op for op in function.body.walk() if op.operands and op.name != "func.return"]
    ops = [op for op in ops if Trait.TERMINATOR not in op.definition.traits or not rng.randrange(4)]
    if ops:
        with np.errstate(all="ignore"):
            rng.choice(MUTATIONS)(rng.choice(ops), function, rng)
    for name in ("tk.inputs", "tk.default_shapes", "arg_attrs"):
        function.attributes.pop(name, None)
    func.update_type(function)
    return module


def try_compile(module, generate_kernels=False):
    """Returns False if `module` is rejected with an `Error`. Any other exception is a bug, and propagates."""
    try:  # the same checks as the MLIR text reader
        for op in module.walk():
            if op.dialect in ("stablehlo", "chlo"):
                hlo_attributes.flatten_attributes(
                    op.name, {key: x for key, x in op.attributes.items() if x is not None}
                )
    except ValueError:
        return False
    try:
        check_structure(module)
        verify(module)
        prepare_for_passes(module)
        run_passes(module, ["stablehlo-flatten-tuples"])
        key, function = next(iter(func.get_entry_points(module).items()))
        arguments = zip(func.get_input_names(function), function.body.arguments, strict=True)
        shapes = {name: tuple(2 if size is None else size for size in x.partial_shape or ()) for name, x in arguments}
        lower_module(module, [key], shapes, {name: np.ones(shapes[name]) for name in find_value_inputs(module, key)})
        if generate_kernels:
            code_generation.generate_program(module, targets.detect_host_target())
    except Error:
        return False
    return True


def check_mutations(module, name, default_count, generate_kernels=False):
    for index in range(int(os.environ.get("MUTATIONS", default_count))):
        mutated = mutate_module(module, f"{name}{index}")
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # extreme constants overflow
            try_compile(mutated, generate_kernels)
