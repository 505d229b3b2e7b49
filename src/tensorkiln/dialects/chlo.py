"""CHLO: higher-level ops that StableHLO's producers emit, each of which decomposes into StableHLO."""

from tensorkiln.dialects.stablehlo import ELEMENTWISE, shapes
from tensorkiln.ir import REQUIRED, Operation, make_declarer
from tensorkiln.ir.types import I32, Tensor, Type

# `chlo.broadcast_NAME` is the StableHLO or CHLO op NAME with implicit broadcasting.
BROADCASTING = (
    "add", "and", "atan2", "complex", "divide", "maximum", "minimum", "multiply", "next_after", "or", "polygamma",
    "power", "remainder", "shift_left", "shift_right_arithmetic", "shift_right_logical", "subtract", "xor", "zeta",
)  # fmt: skip


def _infer_top_k(op: Operation) -> list[Type]:
    (x,), count = op.operands, int(op["k"])
    shapes.require(x.rank and 0 <= count <= x.shape[-1], f"k = {count} is out of range for the last axis of {x.shape}")
    return [Tensor((*x.shape[:-1], count), element) for element in (x.element, I32)]


op = make_declarer("chlo")

op("constant", "", shapes.infer_constant, value=REQUIRED)
op("constant_like", "x", shapes.infer_same, value=REQUIRED)
op("acos acosh asin asinh atan atanh cosh sinh tan conj square", "x", shapes.infer_same, ELEMENTWISE)
op("erf erfc erf_inv lgamma digamma bessel_i1e", "x", shapes.infer_same, ELEMENTWISE)
op("is_inf is_neg_inf is_pos_inf", "x", shapes.infer_boolean, ELEMENTWISE)
op("next_after polygamma zeta", "x y", shapes.infer_same, ELEMENTWISE)
op("mulhi", "x y", shapes.infer_same, ELEMENTWISE)  # the high half of the integers' full product
op(" ".join(f"broadcast_{name}" for name in BROADCASTING), "x y", broadcast_dimensions=None)
op("broadcast_compare", "x y", comparison_direction=REQUIRED, compare_type=None, broadcast_dimensions=None)
op("broadcast_select", "predicate on_true on_false")

# The k largest elements of each row and their indices, in descending order. Ties are broken by the lower index.
op("top_k", "x", _infer_top_k, k=REQUIRED)
