"""How a lowering rule runs passes on a module that an op embeds. The pass table supplies the pipeline."""

from collections.abc import Callable
from contextvars import ContextVar

from tensorkiln.ir import Operation

# Rewrites a StableHLO module to static shapes, with no tuple or quantized types.
NORMALIZE_STABLEHLO: ContextVar[Callable[[Operation], None]] = ContextVar("normalize StableHLO")
