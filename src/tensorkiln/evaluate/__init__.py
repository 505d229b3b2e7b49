"""A NumPy reference interpreter for StableHLO and tk, used by the constant folder and as the tests' oracle."""

from tensorkiln.evaluate import combining, contraction, control, elementwise, movement  # noqa: F401 (registers ops)
from tensorkiln.evaluate.machine import EVALUATORS, Interpreter, StepLimitError, call_function, evaluate_op

__all__ = ["EVALUATORS", "Interpreter", "StepLimitError", "call_function", "evaluate_op"]
