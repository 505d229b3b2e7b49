"""Complex tensors become pairs of real ones.

Each rule returns a `stablehlo.complex` of the pair, which its users' rules eliminate, so none remains.
An argument, a result or a state becomes a real tensor with a last axis of 2, which has the same memory layout.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import COMPONENT_TYPES, get_extents, get_other_axes
from tensorkiln.ir import Operation, Value, build_value, compact_array, create_op, insert_into
from tensorkiln.ir.types import BOOL, C64, C128, F32, F64, Scalar, Tensor, Type
from tensorkiln.rewrite import Rule, RuleSet
from tensorkiln.transforms.decompose.complex_functions import FUNCTIONS, create_complex, get_parts
from tensorkiln.transforms.decompose.flatten import Flattening

PARTWISE = ("add", "subtract", "negate", "select", "reshape", "broadcast_in_dim", "transpose", "reverse", "slice",
            "concatenate", "pad", "dynamic_slice", "dynamic_update_slice", "gather")  # fmt: skip
WITH_REGIONS = ("while", "if", "case", "return", "reduce", "reduce_window", "scatter")
MAX_UNROLLED_TERMS = 4
NOT_WIDENED = {"stablehlo.multiply", "stablehlo.divide", "stablehlo.abs", "stablehlo.sign", "chlo.conj"}

RULES = RuleSet()


def _is_complex(x: Value) -> bool:
    return x.element in COMPONENT_TYPES


def _get_part_type(element: Type) -> Scalar:
    return F32 if element is C64 else F64


def _get_part_types(type: Type) -> list[Type] | None:
    return (
        [Tensor(type.shape, _get_part_type(type.element))] * 2
        if isinstance(type, Tensor) and type.element in COMPONENT_TYPES
        else None
    )


PAIRS = Flattening(_get_part_types, get_parts, lambda pair: create_complex(*pair))


def _interleave_parts(z: Value) -> Value:
    return hlo.concatenate([hlo.expand_dims(part, -1) for part in get_parts(z)], -1) if _is_complex(z) else z


def _get_interleaved_type(z: Value) -> Tensor:
    return Tensor((*z.shape, 2), _get_part_type(z.element))


def _deinterleave_parts(x: Value) -> Value:
    return create_complex(*(hlo.reshape(hlo.slice_axis(x, -1, part, part + 1), x.shape[:-1]) for part in (0, 1)))


def decompose_complex(module: Operation) -> None:
    for op in module.body:
        if op.name == "tk.state" and (initial := op["initial"]).dtype.kind == "c":
            op.attributes["initial"] = np.stack([initial.real, initial.imag], -1)
    for function in func.get_functions(module).values():
        body = function.body
        with insert_into(body, body.first, function.location):
            for position, argument in enumerate(body.arguments):
                if _is_complex(argument):
                    body.arguments[position] = Value(_get_interleaved_type(argument))
                    argument.replace_uses(_deinterleave_parts(body.arguments[position]))
        RULES.apply(function)
        func.update_type(function)


def _on_complex(*names: str) -> Callable[[Rule], None]:
    """Returns a decorator that registers a rule for ops in `names` with a complex operand or result."""

    def register_rule(rule: Rule) -> None:
        for name in names:
            qualified_name = name if "." in name else f"stablehlo.{name}"
            RULES.add_rule(
                qualified_name, lambda op: rule(op) if any(map(_is_complex, (*op.operands, *op.results))) else None
            )

    return register_rule


@RULES.on("stablehlo.real", "stablehlo.imag")
def _extract_part(op: Operation) -> Value | None:
    (x,), is_imaginary = op.operands, op.name == "stablehlo.imag"
    if _is_complex(x):
        return get_parts(x)[is_imaginary] if x.get_defining_op("stablehlo.complex") else None
    return hlo.full_like(x, 0) if is_imaginary else x


@_on_complex(*FUNCTIONS)
def _decompose_function(op: Operation) -> Value:
    function = FUNCTIONS[op.name.removeprefix("stablehlo.")]
    if op.name in NOT_WIDENED:
        return function(*op.operands)
    return hlo.convert(function(*(hlo.convert(z, C128) for z in op.operands)), op.result.scalar)


@_on_complex(*PARTWISE)
def _decompose_partwise(op: Operation) -> Value:
    type = Tensor(op.result.shape, _get_part_type(op.result.element))
    operands_by_part = zip(*(get_parts(x) if _is_complex(x) else (x, x) for x in op.operands), strict=True)
    return create_complex(
        *(build_value(op.name, *operands, type=type, **op.attributes) for operands in operands_by_part)
    )


@_on_complex("constant")
def _decompose_constant(op: Operation) -> Value:
    value = compact_array(op["value"])
    return create_complex(*(hlo.constant(part.copy(), shape=op.result.shape) for part in (value.real, value.imag)))


@_on_complex("iota")
def _decompose_iota(op: Operation) -> Value:
    return create_complex(hlo.iota(op.result.shape, op["iota_dimension"], _get_part_type(op.result.element)), 0)


@_on_complex("convert")
def _decompose_convert(op: Operation) -> Value:
    (z,), element = op.operands, op.result.scalar
    if element is BOOL:
        return z.not_equals(0)
    if element.kind == "c":
        return create_complex(*(hlo.convert(part, _get_part_type(element)) for part in get_parts(z)))
    return hlo.convert(get_parts(z)[0], element)


@_on_complex("bitcast_convert")
def _decompose_bitcast(op: Operation) -> Value:
    x, result = _interleave_parts(op.operands[0]), op.result
    element = _get_part_type(result.element) if _is_complex(result) else result.scalar
    words = hlo.bitcast(hlo.reshape(x, (-1, max(1, element.bits // x.scalar.bits))), element)
    return (
        _deinterleave_parts(hlo.reshape(words, (*result.shape, 2)))
        if _is_complex(result)
        else hlo.reshape(words, result.shape)
    )


@_on_complex("compare")
def _decompose_compare(op: Operation) -> Value:
    """Compares lexicographically: real parts, then imaginary parts."""
    (a, b), (c, d) = map(get_parts, op.operands)
    direction = op["comparison_direction"]
    by_real, by_imaginary = hlo.apply_op(direction, a, c), hlo.apply_op(direction, b, d)
    return hlo.select(a.equals(c), by_imaginary, by_real)


@_on_complex("maximum", "minimum")
def _decompose_min_max(op: Operation) -> Value:
    z, w = op.operands
    return hlo.select(z > w if op.name == "stablehlo.maximum" else z < w, z, w)


_on_complex("clamp")(lambda op: hlo.clamp(op.operands[1], op.operands[0], op.operands[2]))


@_on_complex("dot_general")
def _unroll_short_dot(op: Operation) -> Value | None:
    """Unrolls a short reduction into one fused loop; four real contractions would each traverse memory."""
    shape, operand_terms = op.result.shape, []
    terms = math.prod(get_extents(op.operands[0].shape, op["lhs_contracting_dimensions"]))
    if not 0 < terms <= MAX_UNROLLED_TERMS:
        return None
    for z, side in zip(op.operands, ("lhs", "rhs"), strict=True):
        batch, contracting = op[f"{side}_batching_dimensions"], op[f"{side}_contracting_dimensions"]
        free = get_other_axes(z.rank, batch, contracting)
        first = len(batch) if side == "lhs" else len(shape) - len(free)
        transposed = hlo.transpose(hlo.convert(z, op.result.scalar), (*contracting, *batch, *free))
        transposed = hlo.reshape(transposed, (terms, *get_extents(z.shape, (*batch, *free))))
        broadcast_axes = (0, *range(1, 1 + len(batch)), *range(1 + first, 1 + first + len(free)))
        broadcasted = hlo.broadcast_to(transposed, (terms, *shape), broadcast_axes)
        operand_terms.append([hlo.slice_axis(broadcasted, 0, term, term + 1) for term in range(terms)])
    return hlo.reshape(functools.reduce(operator.add, map(operator.mul, *operand_terms)), shape)


@_on_complex("dot_general", "convolution")
def _decompose_contraction(op: Operation) -> Value:
    def emit_product(x: Value, y: Value) -> Value:
        return hlo.build_checked(op.name, [x, y], Tensor(None, x.element), **op.attributes)

    element = op.result.scalar if _is_complex(op.result) else C128
    (a, b), (c, d) = (get_parts(hlo.convert(z, element)) for z in op.operands)
    return hlo.convert(
        create_complex(emit_product(a, c) - emit_product(b, d), emit_product(a, d) + emit_product(b, c)),
        op.result.scalar,
    )


@_on_complex("reduce", "reduce_window")
def _decompose_sum(op: Operation) -> Value | None:
    """Two real-valued reductions are faster than one variadic reduction over pairs."""
    combine = op.body.terminator.operands[0].get_defining_op("stablehlo.add")
    if len(op.results) > 1 or not combine or set(combine.operands) != set(op.body.arguments):
        return None
    operands_by_part = zip(*(get_parts(hlo.convert(z, op.result.scalar)) for z in op.operands), strict=True)
    elements = [_get_part_type(op.result.element)] * 2
    return create_complex(
        *(
            create_op(op.name, operands, None, op.attributes, [hlo.build_scalar_body(elements, "add")]).result
            for operands in operands_by_part
        )
    )


_on_complex(*WITH_REGIONS)(PAIRS.flatten_op)


@_on_complex("sort")
def _decompose_sort(op: Operation) -> list[Value] | None:
    """Reorders the flattened comparator arguments so that the lhs and rhs of each operand are consecutive."""
    comparator, widths = op.body, [1 + _is_complex(x) for x in op.operands]
    results = PAIRS.flatten_op(op)
    flat = iter(comparator.arguments)
    argument_pairs = [[[next(flat) for _ in range(width)] for _ in "ab"] for width in widths]
    comparator.arguments = [argument for a, b in argument_pairs for pair in zip(a, b, strict=True) for argument in pair]
    return results


@_on_complex("func.return", "tk.write_state")
def _interleave_operands(op: Operation) -> Sequence[Value]:
    return create_op(op.name, [_interleave_parts(z) for z in op.operands], (), op.attributes).results


@_on_complex("tk.read_state")
def _decompose_read_state(op: Operation) -> Value:
    return _deinterleave_parts(build_value(op.name, type=_get_interleaved_type(op.result), **op.attributes))
