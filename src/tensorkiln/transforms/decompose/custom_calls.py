"""Decomposes the custom calls in JAX exports to StableHLO ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Region, Symbol, Value, build_value, create_op, inline_block
from tensorkiln.ir.types import I32, Tensor
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.decompose import linear_algebra, spectral
from tensorkiln.transforms.decompose.dynamic import require_constant_operand

RULES = RuleSet()
_WINDOW = ("window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding")
# Placement annotations, which return their operands unchanged.
_ANNOTATIONS = ("Sharding", "LayoutConstraint", "annotate_device_placement", "MoveToHost", "MoveToDevice",
                "xla.sdy.FuncResultSharding")  # fmt: skip
_CHLO_FUNCTIONS = {
    **{f"mhlo.{name}": f"chlo.{name}" for name in ("erf", "tan")},
    **{f"{device}_{name}_ffi": f"chlo.{name}" for device in ("cpu", "cu", "hip") for name in ("lgamma", "digamma")},
}


@RULES.on("stablehlo.custom_call")
def _decompose_custom_call(op: Operation) -> Sequence[Value] | None:
    """With dynamic shapes, the last operands are the result shapes."""
    if shape_operand_count := np.size(op.attributes.pop("indices_of_shape_operands", ())):
        for result, position in zip(op.results, range(-shape_operand_count, 0), strict=True):
            result.type = Tensor(require_constant_operand(op, position), result.element)
        op.set_operands(op.operands[:-shape_operand_count])
    rule = _TARGETS.get(str(op["call_target_name"]))
    return rule(op) if rule else None


def _get_option(op: Operation, name: str) -> int:
    options = op.attributes.get("mhlo.backend_config", op.attributes.get("backend_config"))
    value: Any = options.get(name) if isinstance(options, dict) else None
    require(isinstance(value, int), f"the option {name} is missing")
    return int(value)


def _get_called_region(op: Operation) -> Region:
    """Returns the function in `called_computations`, as a region."""
    symbols: Any = op.attributes.get("called_computations")
    require(
        isinstance(symbols, tuple) and [type(symbol) for symbol in symbols] == [Symbol],
        f"it must name one function, got {symbols!r:.80}",
    )
    block = func.resolve_symbol(op, symbols[0]).body
    return hlo.build_body(
        [argument.type for argument in block.arguments], lambda *arguments: inline_block(block, arguments)
    )


def _decompose_shape_assertion(op: Operation) -> Sequence[Value]:
    message = str(op.attributes.get("error_message", "the input shapes violate a shape assertion"))
    for index, extent in enumerate(op.operands[1:]):
        message = message.replace(f"{{{index}}}", str(extent.constant))
    hlo.check(op.operands[0], message)
    return ()


def _decompose_reduce_window(op: Operation) -> Sequence[Value]:
    window = {name: require_constant_operand(op, position) for position, name in enumerate(_WINDOW, -len(_WINDOW))}
    return create_op(
        "stablehlo.reduce_window", op.operands[: -len(_WINDOW)], None, window, [_get_called_region(op)]
    ).results


def _decompose_rng_bit_generator(op: Operation) -> Sequence[Value]:
    types = op.operands[0].type, Tensor(require_constant_operand(op, 1), op.results[1].element)
    algorithm = {"rng_algorithm": op.attributes.get("rng_algorithm", "DEFAULT")}
    return create_op("stablehlo.rng_bit_generator", op.operands[:1], types, algorithm).results


def _decompose_top_k(op: Operation, count: int) -> Sequence[Value]:
    return create_op("chlo.top_k", op.operands[:1], None, {"k": count}).results


def _decompose_approximate_top_k(op: Operation) -> Sequence[Value]:
    """Computes the exact top k, which is a valid approximation."""
    axis, order = _get_option(op, "reduction_dim"), _get_called_region(op)
    ordered = create_op("stablehlo.sort", op.operands[: len(op.results)], None, {"dimension": axis}, [order]).results
    return [hlo.slice_axis(x, axis, 0, op.results[0].shape[axis]) for x in ordered]


def _decompose_potrf(op: Operation) -> Sequence[Value]:
    """The second result is not 0 for a matrix that is not positive definite."""
    factor = build_value("stablehlo.cholesky", op.operands[0], lower=_get_option(op, "uplo") == ord("L"))
    return [factor, hlo.convert(hlo.reduce(factor.not_equals(factor), (-2, -1), "or"), I32)]


def _decompose_trsm(op: Operation) -> Sequence[Value]:
    a, b, *scale = op.operands
    options = {
        "left_side": _get_option(op, "side") == ord("L"),
        "lower": _get_option(op, "uplo") == ord("L"),
        "unit_diagonal": _get_option(op, "diag") == ord("U"),
        "transpose_a": {"N": "NO_TRANSPOSE", "T": "TRANSPOSE"}.get(chr(_get_option(op, "trans_x")), "ADJOINT"),
    }
    return [build_value("stablehlo.triangular_solve", a, b * scale[0] if scale else b, type=b.type, **options)]


def _decompose_eigh(op: Operation) -> Sequence[Value]:
    """LAPACK's last result is its status, which is 0 for success."""
    results = spectral.compute_eigh(op.operands[0], is_lower=_get_option(op, "uplo") == ord("L"))
    return [*results, hlo.constant(0, I32, op.operands[0].shape[:-2])]


def _decompose_svd(op: Operation) -> Sequence[Value]:
    """The first result is LAPACK's scratch copy of the operand."""
    a = op.operands[0]
    is_full = [x.shape[-2:] for x in op.results[2:4]] == [(size, size) for size in a.shape[-2:]]
    return [a, *spectral.compute_svd(a, is_full), hlo.constant(0, I32, a.shape[:-2])]


Rule = Callable[[Operation], Sequence[Value]]
_LAPACK: dict[str, Rule] = {
    "potrf": _decompose_potrf,
    "trsm": _decompose_trsm,
    **dict.fromkeys(("syevd", "heevd"), _decompose_eigh),
    **dict.fromkeys(("gesdd", "gesvd"), _decompose_svd),
    "getrf": lambda op: linear_algebra.compute_lu(op.operands[0]),
    "geqrf": lambda op: linear_algebra.compute_qr(op.operands[0]),
    **dict.fromkeys(
        ("orgqr", "ungqr"), lambda op: linear_algebra.compute_orthogonal_factor(op.operands[0], op.operands[1])
    ),
}
_TARGETS: dict[str, Rule] = {
    **dict.fromkeys(_ANNOTATIONS, lambda op: op.operands),
    **{f"lapack_{type}{name}_ffi": rule for name, rule in _LAPACK.items() for type in "sdcz"},
    "AllocateBuffer": lambda op: [hlo.constant(0, x.scalar, x.shape) for x in op.results],  # of unspecified content
    "shape_assertion": _decompose_shape_assertion,
    **dict.fromkeys(
        _CHLO_FUNCTIONS, lambda op: [hlo.apply_op(_CHLO_FUNCTIONS[op["call_target_name"]], op.operands[0])]
    ),
    "mhlo.topk": lambda op: _decompose_top_k(op, op.results[0].shape[-1]),
    "ApproxTopK": _decompose_approximate_top_k,
    "stablehlo.dynamic_top_k": lambda op: _decompose_top_k(op, require_constant_operand(op, 1)[0]),
    "stablehlo.dynamic_approx_top_k": _decompose_approximate_top_k,
    "stablehlo.dynamic_reduce_window": _decompose_reduce_window,
    "stablehlo.dynamic_rng_bit_generator": _decompose_rng_bit_generator,
}
