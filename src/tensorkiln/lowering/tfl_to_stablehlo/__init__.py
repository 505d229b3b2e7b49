"""Lowering from the `tfl` dialect to StableHLO."""

import tensorkiln.dialects.tfl  # noqa: F401  # rules are checked against the op table as they load
