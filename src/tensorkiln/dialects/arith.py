"""The one op of MLIR's `arith` that TensorFlow's dialects rely on."""

from tensorkiln.ir import REQUIRED, Trait, make_declarer

make_declarer("arith")("constant", "", None, Trait.CONSTANT, value=REQUIRED)
