"""One package or module per dialect: its op table, shape inference and builder.

Importing this package declares the ops that every pipeline needs, and `registry` declares the others.
"""

from tensorkiln.dialects import chlo, dispatch, func, stablehlo, tk
from tensorkiln.dialects.stablehlo import decomposed_ops, hlo

__all__ = ["chlo", "decomposed_ops", "dispatch", "func", "hlo", "stablehlo", "tk"]
