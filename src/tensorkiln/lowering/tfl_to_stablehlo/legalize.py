"""The pass that lowers a module's functions to StableHLO by tracing them."""

import functools
import itertools
from collections.abc import Callable, Collection

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.evaluate import folding_rules
from tensorkiln.ir import OPS, Operation, Value, insert_before, insert_into, verify
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import NONE, Tensor, get_storage_type
from tensorkiln.ir.verify import verify_operands
from tensorkiln.lowering.nested_pipeline import NORMALIZE_STABLEHLO
from tensorkiln.lowering.tfl_to_stablehlo.bounded.values import bound_of
from tensorkiln.lowering.tfl_to_stablehlo.common import CUSTOM, cast_from_storage, get_storage, is_quantized
from tensorkiln.lowering.tfl_to_stablehlo.control import Tracer
from tensorkiln.lowering.tfl_to_stablehlo.rule_sets import RECURRENT, iterate_rule_sets
from tensorkiln.lowering.tfl_to_stablehlo.storage import assume_unit_scale, erase_quantization, format_type_combination
from tensorkiln.lowering.tfl_to_stablehlo.variables import run_initializers
from tensorkiln.rewrite import RuleSet, erase_dead_code

LEGAL_DIALECTS = {"stablehlo", "chlo", "tk", "func", "builtin"}
MAX_NAMES_LISTED = 25


def legalize_with_modules(module: Operation, normalize: Callable[[Operation], None]) -> None:
    """Like `legalize`, for a module whose ops may embed StableHLO modules. `normalize` is run on each of those."""
    with NORMALIZE_STABLEHLO.set(normalize):
        legalize(module)


def legalize(module: Operation) -> None:
    if all(op.dialect in LEGAL_DIALECTS and not any(map(is_quantized, op.operands)) for op in module.walk()):
        return
    erase_dead_code(module)
    for op in module.walk():
        assume_unit_scale(op)
    names: dict[str, Operation] = {}
    for op in module.walk():
        if op.name == "tfl.custom":
            op.name = CUSTOM + op["custom_code"]
        names.setdefault(op.name, op)
        if any(map(is_quantized, op.operands + op.results)):
            names.setdefault("quant.scast", op)
    rules = Tracer(load_rules(names), module).rules
    _reject_unsupported_ops({name: op for name, op in names.items() if not is_supported(name, rules)})
    has_stablehlo = any(name.startswith("stablehlo.") for name in names)  # their types are not inferred again
    if has_stablehlo:
        verify(module)
    with np.errstate(all="ignore"):  # extreme scales and ranges overflow, and are then rejected
        if "tfl.call_once" in names:
            run_initializers(module, functools.partial(lower_function, rules=rules))
        for function in func.get_functions(module).values():
            lower_function(function, rules)
    if has_stablehlo:
        verify(module)


def lower_function(function: Operation, rules: RuleSet) -> None:
    body, terminator = function.body, function.body.terminator
    function.attributes["tk.input_elements"] = tuple(argument.element for argument in body.arguments)
    function.attributes["tk.output_elements"] = declared = tuple(result.element for result in terminator.operands)
    with insert_into(body, body.first, function.location):
        for index, argument in enumerate(body.arguments):
            if is_quantized(argument):
                body.arguments[index] = Value(erase_quantization(argument.type))
                argument.replace_uses(cast_from_storage(body.arguments[index], argument.element))
    with insert_before(terminator):
        terminator.set_operands([get_storage(result) for result in terminator.operands])
    rules.apply(function)
    _append_extent_results(function)
    _check_lowered(function)
    for name, result, element in zip(func.get_output_names(function), terminator.operands, declared, strict=False):
        if result.element is not get_storage_type(element):
            raise ModelError(f"the output {name!r} is declared as {element}, but computed as {result.element}")
    func.update_type(function)


def _append_extent_results(function: Operation) -> None:
    """A bounded result is returned padded, and `tk.extents` names the extra result that has its dynamic size."""
    terminator = function.body.terminator
    results, extents = list(terminator.operands), []
    for index, bound in enumerate(map(bound_of, terminator.operands)):
        if bound:
            extents.append((index, bound.axis, len(results)))
            results[index] = bound.padded_value
            results.append(bound.used)
    if extents:
        function.attributes.update({"tk.outputs": func.get_output_names(function), "tk.extents": tuple(extents)})
        terminator.set_operands(results)
        erase_dead_code(function)


@functools.cache
def _combine_rule_sets(*rule_sets: RuleSet) -> RuleSet:
    guard = RuleSet()
    guard.add_rule("*", _check_limits)
    guard.add_rule("*", _check_operands)
    return RuleSet(guard, *rule_sets, folding_rules.RULES)


def load_rules(op_names: Collection[str] | None = None) -> RuleSet:
    """Returns the rules for the ops with these names, or else all rules."""
    return _combine_rule_sets(*iterate_rule_sets(op_names))


def _check_limits(op: Operation) -> None:
    if op.dialect == "stablehlo":
        for result in op.results:
            if isinstance(result.type, Tensor):
                try:
                    check_tensor(result.type)
                except UnsupportedError as error:
                    raise UnsupportedError(f"at {op.location}: {error}") from None


def _check_operands(op: Operation) -> None:
    """Recurrent ops, which have many optional operands, check for absent ones themselves."""
    if op.dialect == "tfl":
        verify_operands(op)
    for source in [operand.op for operand in op.operands if op.dialect == "tfl"]:
        if source and source.dialect == "tf":  # no rule matched `source`, so report that op
            raise source.make_unsupported_error(
                f"{format_type_combination(source)}, or a parameter that depends on the data,"
            )
    if any(operand.type is NONE for operand in op.operands) and not any(word in op.name for word in RECURRENT):
        for name, operand in itertools.zip_longest(op.definition.operands, op.operands, fillvalue=None):
            if operand and operand.type is NONE and name not in ("bias", "padding_value"):
                raise op.make_error(f"the operand '{name or 'rest*'}' is absent")


def is_supported(name: str, rules: RuleSet) -> bool:
    is_lowered = name.partition(".")[0] in LEGAL_DIALECTS and name in OPS
    return is_lowered or name in rules or name in ("tfl.no_value", "tfl.yield", "tfl.var_handle", "tfl.call_once")


def _reject_unsupported_ops(ops: dict[str, Operation]) -> None:
    def truncate_text(text: object) -> str:
        return ascii(str(text)[:60])[1:-1]

    if ops:
        names = sorted(truncate_text(name.replace(CUSTOM, "custom op ")) for name in ops)
        listed = ", ".join(names[:MAX_NAMES_LISTED]) + (", ..." if len(names) > MAX_NAMES_LISTED else "")
        raise UnsupportedError(
            f"unsupported ops, first at {truncate_text(next(iter(ops.values())).location)}: {listed}"
        )


def _check_lowered(function: Operation) -> None:
    for op in function.body.walk():
        if op.dialect not in LEGAL_DIALECTS and op.name != "tfl.no_value":
            raise op.make_unsupported_error(format_type_combination(op))
        for operand in op.operands:
            if get_storage_type(operand.element) is None:
                raise op.make_unsupported_error(f"a value of type {operand.type}")
