"""Decomposes CHLO ops to StableHLO. Functions of complex numbers are left to the complex decomposition pass."""

from collections.abc import Callable
from pathlib import Path

from tensorkiln.dialects import chlo
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import OPS, Operation, Value
from tensorkiln.ir.types import F32, F64, Scalar
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.decompose import functions, special

# Each function, and the narrowest type to compute it in.
FUNCTIONS: dict[str, tuple[Callable[..., Value], Scalar]] = {
    **{name: (getattr(functions, name), F32) for name in ("atan", "sinh", "cosh")},
    **{name: (getattr(functions, name), F64) for name in ("asin", "acos", "asinh", "acosh", "atanh")},
    **{name: (getattr(special, name), F32) for name in ("erf", "erfc")},
    **{
        name: (getattr(special, name), F64)
        for name in ("erf_inv", "lgamma", "digamma", "zeta", "polygamma", "bessel_i1e")
    },
}

BROADCASTING = [f"chlo.broadcast_{name}" for name in (*chlo.BROADCASTING, "compare", "select")]

BROADCASTS = RuleSet()  # applied early for dynamic shapes, since the op table cannot infer these result shapes
_HELPERS = {"hlo": hlo, "next_after": functions.next_after, "multiply_high": functions.multiply_high}
RULES = RuleSet().load(Path(__file__).with_name("chlo.rules"), _HELPERS)


def decompose_chlo(module: Operation) -> None:
    RULES.apply(module)


@RULES.on(*(f"chlo.{name}" for name in FUNCTIONS))
def _decompose_function(op: Operation) -> Value | None:
    (function, min_type), element = FUNCTIONS[op.name.removeprefix("chlo.")], op.result.scalar
    if element.kind == "c":
        return None
    require(element.is_float, f"expected floats, got {element}")
    wide = max(min_type, element, key=lambda type: type.bits)
    return hlo.convert(function(*(hlo.convert(x, wide) for x in op.operands)), element)


@RULES.on(*BROADCASTING)
@BROADCASTS.on(*BROADCASTING)
def _decompose_broadcasting(op: Operation) -> Value:
    attributes, name = dict(op.attributes), op.name.removeprefix("chlo.broadcast_")
    rank, axes = max(x.rank for x in op.operands), attributes.pop("broadcast_dimensions", None)

    def expand_rank(x: Value) -> Value:
        extents = dict(zip(axes, x.shape, strict=True)) if axes and x.rank < rank else None
        return hlo.reshape(x, (extents.get(axis, 1) for axis in range(rank))) if extents else x

    return hlo.apply_op(f"chlo.{name}" if f"chlo.{name}" in OPS else name, *map(expand_rank, op.operands), **attributes)


@RULES.on("chlo.top_k")
def _decompose_top_k(op: Operation) -> list[Value]:
    """Emits a sort whose `tk.leading` attribute says that only the first k results are used."""
    (x,), count = op.operands, int(op["k"])
    order = {"compare_type": "TOTALORDER"} if x.scalar.is_float else {}
    ordered = hlo.sort([x, hlo.iota(x.shape, -1)], -1, lambda a, b, *_: hlo.apply_op("GT", a, b, **order))
    assert ordered[0].op
    ordered[0].op.attributes["tk.leading"] = count
    return [hlo.slice_axis(row, -1, 0, count) for row in ordered]
