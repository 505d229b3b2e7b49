"""The rule language, and the driver that applies rules to the IR."""

from tensorkiln.rewrite.driver import Rule, RuleSet, erase_dead_code
from tensorkiln.rewrite.syntax import RuleError

__all__ = ["Rule", "RuleError", "RuleSet", "erase_dead_code"]
