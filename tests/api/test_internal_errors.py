"""A bug in the compiler is an InternalError at every public entry point, and no fallback hides it."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensorkiln
from tensorkiln import InternalError, ModelError
from tensorkiln.cli import main
from tensorkiln.compiler import lengths
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.errors import RequirementError
from tensorkiln.rewrite import RuleSet
from tensorkiln.transforms.stablehlo import simplify

TEXT = """func.func @main(%x: tensor<SIZExf32>) -> tensor<SIZExf32> {
  %0 = "tfl.relu"(%x) : (tensor<SIZExf32>) -> tensor<SIZExf32> loc("layer")
  return %0 : tensor<SIZExf32>
}"""
STATIC, DYNAMIC = TEXT.replace("SIZE", "2"), TEXT.replace("SIZE", "?")
ENTRY_POINTS = {
    "load": lambda directory: tensorkiln.load(STATIC.encode()),
    "call": lambda directory: tensorkiln.load(DYNAMIC.encode())(np.ones(3, np.float32)),
    "compile": lambda directory: tensorkiln.compile(STATIC.encode(), directory / "model.so"),
    "convert": lambda directory: tensorkiln.convert(STATIC.encode()),
    "opt": lambda directory: tensorkiln.opt(STATIC, ["tfl-legalize-to-stablehlo"]),
}


def inject_exception(monkeypatch, exception):
    """Makes the lowering of tfl.relu raise `exception`."""

    def raise_exception(*_, **__):
        raise exception

    monkeypatch.setattr(hlo, "broadcast_operands", raise_exception)


@pytest.mark.parametrize("exception_type", [ValueError, KeyError, ZeroDivisionError])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_bug_in_a_rule_is_an_internal_error(name, exception_type, monkeypatch, tmp_path):
    inject_exception(monkeypatch, exception := exception_type("injected"))
    with pytest.raises(InternalError, match=r"(?s)bug in tensorkiln.*tfl\.relu at .*layer.*tfl-legalize") as raised:
        ENTRY_POINTS[name](tmp_path)
    assert raised.value.__cause__ is exception
    assert not isinstance(raised.value, tensorkiln.Error)


def test_a_failed_requirement_is_a_model_error(monkeypatch):
    inject_exception(monkeypatch, RequirementError("expected rank 2, got 1"))
    with pytest.raises(ModelError, match=r"tfl\.relu at .*layer.*: expected rank 2, got 1"):
        tensorkiln.load(STATIC.encode())


def test_a_failed_requirement_in_an_optimization_is_an_internal_error(monkeypatch):
    rules = RuleSet(is_input_verified=simplify.RULES.is_input_verified)
    rules.add_rule("stablehlo.maximum", lambda op: hlo.reshape(op.operands[0], (7,)))
    monkeypatch.setattr(simplify, "RULES", rules)
    with pytest.raises(InternalError, match="cannot reshape"):
        tensorkiln.load(STATIC.encode())


def test_the_fallback_to_a_static_length_does_not_hide_a_bug():
    def lower_module(dynamic_lengths):
        assert dynamic_lengths, "the fallback ran"
        raise InternalError("injected")

    with pytest.raises(InternalError):
        lengths.choose([((0, 1),)], lower_module)


def test_an_exception_from_calibration_data_is_not_an_internal_error():
    def generate_calls():
        yield {}["missing"]

    with pytest.raises(KeyError):
        tensorkiln.convert(STATIC.encode(), quantize="int8", calibration=generate_calls)


@pytest.mark.parametrize("command", [["run"], ["opt", "-p", "tfl-legalize-to-stablehlo"]])
def test_a_command_prints_the_traceback_and_exits_with_70(command, monkeypatch, tmp_path):
    (path := tmp_path / "model.mlir").write_text(STATIC)
    inject_exception(monkeypatch, IndexError("injected"))
    result = CliRunner().invoke(main, [*command, str(path)])
    assert result.exit_code == 70
    assert "Traceback" in result.stderr and "bug in tensorkiln: IndexError: injected" in result.stderr
