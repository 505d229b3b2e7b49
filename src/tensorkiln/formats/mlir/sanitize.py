"""The `tk` ops and attributes that the compiler trusts. A model file must not make it expose unwritten memory."""

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, insert_before
from tensorkiln.ir.types import I32, Tensor


def sanitize_module(module: Operation) -> None:
    for op in module.walk():
        op.attributes.pop("tk.leading", None)  # a sort would not write the other results
        op.attributes.pop("tk.lengths", None)
        if op.name == "tk.prefix":
            op.replace(op.operands[:1])
        elif op.name == "tk.uninitialized":
            with insert_before(op), op.locate_errors():
                op.replace([hlo.constant(0, result.scalar, result.shape) for result in op.results])
    for function in func.get_entry_points(module).values():
        _check_extents(function)


def _check_extents(function: Operation) -> None:
    """Each entry is a result's index, its axis, and the index of a later scalar result that holds the extent."""
    extents, results = function.attributes.get("tk.extents", ()), function.body.terminator.operands

    def is_valid(entry: object) -> bool:
        match entry:
            case (int(index), int(axis), int(scalar)) if 0 <= index < len(results) - len(extents) <= scalar:
                is_scalar = scalar < len(results) and results[scalar].type == Tensor((), I32)
                return is_scalar and 0 <= axis < len(results[index].partial_shape or ())
        return False

    if not isinstance(extents, tuple) or not all(map(is_valid, extents)):
        raise function.make_error(f"tk.extents must hold [result, axis, i32 result] indices, got {extents!r:.100}")
