import functools
import importlib
import pkgutil
from pathlib import Path

import pytest

import tensorkiln
from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.targets.selection import load_selection_rules
from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import verify
from tensorkiln.ir.types import F32, tensor
from tensorkiln.rewrite import RuleError, RuleSet
from tensorkiln.rewrite.compiler import TextRule

NEVER_IMPORTED = ("__main__",)


def apply_rules(rules, body, **helpers):
    module = func.create_module()
    function = func.define_function(module, "main", [tensor([4], F32)] * 2, body)
    RuleSet().parse(f"dialect stablehlo\n{rules}", "test.rules", helpers).apply(module)
    verify(module)
    return [op.name.removeprefix("stablehlo.") for op in function.body][:-1]


@pytest.mark.parametrize("body", [lambda x, y: -x + y, lambda x, y: y + -x])
def test_commutative_ops_match_in_both_orders(body):
    assert apply_rules("(add (negate x) y) => (subtract y x)", body) == ["subtract"]


def test_alternatives_are_paired_by_index():
    rules = "((floor|ceil) (negate x)) => (negate ((ceil|floor) x))"
    assert apply_rules(rules, lambda x, _: hlo.apply_op("ceil", -x)) == ["floor", "negate"]


def test_a_repeated_name_is_one_value():
    rules = "(add x x) => (multiply x 2)"
    assert apply_rules(rules, lambda x, _: x + x) == ["constant", "multiply"]
    assert apply_rules(rules, lambda x, y: x + y) == ["add"]


def test_numbers_match_splat_constants():
    assert apply_rules("(multiply x 1) => x", lambda x, _: x * 1 * 2) == ["constant", "multiply"]


def test_attributes_are_compared_and_conditions_called():
    rules = (
        '(select (compare:c {comparison_direction="GT"} x y) x y) && has_one_use(c) && is_enabled() => (maximum x y)'
    )
    assert apply_rules(rules, lambda x, y: hlo.select(x > y, x, y), is_enabled=lambda: True) == ["maximum"]
    assert apply_rules(rules, lambda x, y: hlo.select(x > y, x, y), is_enabled=lambda: False) == ["compare", "select"]
    assert apply_rules(rules, lambda x, y: hlo.select(x < y, x, y), is_enabled=lambda: True) == ["compare", "select"]


def test_new_ops_are_rewritten_too():
    rules = "(subtract x y) => (add x (negate y))\n(negate (negate x))\n    => x"
    assert apply_rules(rules, lambda x, y: x - -y) == ["add"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("(ad x y) => x", "test.rules:2: stablehlo.ad is not in the op table"),
        ("(add x) => x", r"takes \(x, y\)"),
        ("(add x y) => z", "nothing defines z"),
        ("(add x (negate y) => x", "unbalanced"),
        ("(add x (negate y)) => x\n(add (negate (abs a)) b) => b", "test.rules:3: can never fire"),
        ("(add x y) => (add y x)", "did not converge"),
    ],
)
def test_invalid_rules_are_errors(rules, message):
    with pytest.raises(RuleError, match=message):
        apply_rules(rules, lambda x, y: x + y)


def test_every_rules_file_compiles():
    root = Path(tensorkiln.__file__).parent
    names = [module.name for module in pkgutil.walk_packages([str(root)], "tensorkiln.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith(NEVER_IMPORTED)]
    sets = [value for module in modules for value in vars(module).values() if isinstance(value, RuleSet)]
    sets += [load_selection_rules(targets.get_target(name)) for name in targets.TARGETS]
    unwrapped = [rule.args[0] if isinstance(rule, functools.partial) else rule for rules in sets for rule in rules]
    compiled = {rule.text.file for rule in unwrapped if isinstance(rule, TextRule) and rule.function}
    assert compiled == {str(path) for path in root.rglob("*.rules")}
