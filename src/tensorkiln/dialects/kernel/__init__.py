"""The kernel dialect, `k`: functions, loops, memory and explicit vectors. `dialects.kernel.k` builds it.

Signedness is in the types. Integers wrap. Division by zero, shifts by the width or more, and out-of-range conversions
from float are undefined, so their builders guard them. f16, bf16 and the sub-byte integers are storage-only types here.
"""

from tensorkiln.ir import REQUIRED, Operation, Trait, make_declarer
from tensorkiln.ir.types import Opaque, Type

POINTER = Opaque("!k.pointer")
EFFECT, COMMUTATIVE = Trait.EFFECT, Trait.COMMUTATIVE


def _infer_first(op: Operation) -> Type:
    return op.operands[0].type


def _infer_last(op: Operation) -> Type:
    return op.operands[-1].type


op = make_declarer("k")

# fmt: off
op("constant", "", None, Trait.CONSTANT, value=REQUIRED)  # a scalar array is splatted
op("address", "", symbol=REQUIRED)                        # of a function or data symbol, resolved by the linker

op("add and or xor", "x y", _infer_first, COMMUTATIVE)
op("multiply", "x y", _infer_first, COMMUTATIVE, rounds=False)  # may contract into an fma unless `rounds`
op("subtract divide remainder shift_left shift_right", "x y", _infer_first)
op("maximum minimum", "x y", _infer_first)                # NaN if y is; unspecified if x alone is
op("negate abs sqrt popcount leading_zeros", "x", _infer_first)
op("floor ceil round_even", "x", _infer_first)
op("fma", "x y z", _infer_first)                          # x * y + z, rounded once if the target has the instruction
op("compare", "x y", direction=REQUIRED)                  # with a NaN operand, only NE is true
op("select", "condition on_true on_false", _infer_last)
op("convert bitcast", "x")
op("saturate", "x")                                       # from i32 to the nearest value of a byte type

# Lane i of `sum` accumulates one group of g products: x[g*i] * y[g*i] + ... + x[g*i + g-1] * y[g*i + g-1].
op("dot", "sum x y", _infer_first)
op("multiply_high", "x y", _infer_first)                  # as tk.multiply_high

op("splat", "x")
op("shuffle", "x y", lanes=REQUIRED)                      # `lanes` index the concatenation of x and y; -1 is undefined
op("extract", "x", lane=REQUIRED)
op("insert", "x element", _infer_first, lane=REQUIRED)

op("offset", "pointer bytes", _infer_first)
op("stack", "", None, EFFECT, bytes=REQUIRED)
op("load", "pointer", count=None, ordering=None, align=None)  # `count` lanes only; the other lanes are zero
op("store", "pointer value", None, EFFECT, count=None, ordering=None)
op("gather", "pointer indices")                           # indices count elements
op("lookup", "table indices", _infer_last)                # a gather from 256 bytes, by unsigned bytes
op("prefetch", "pointer", None, EFFECT)
op("atomic", "pointer value", _infer_last, EFFECT, combiner=REQUIRED)  # returns the old value; sequentially consistent
op("compare_exchange", "pointer expected value", _infer_last, EFFECT)  # likewise

op("func", "", None, EFFECT | Trait.ISOLATED, regions=1, name=REQUIRED, result=None, exported=False)
op("loop", "start stop step carried*", regions=1)         # runs while the index is below stop
op("while", "carried*", regions=1)                        # yields the loop condition, then the carried values
op("if", "condition", regions=2, is_rare=False)
op("yield", "values*", None, Trait.TERMINATOR)
op("return", "value?", None, EFFECT)                      # from anywhere in a function
op("call", "arguments*", None, EFFECT, callee=None, variadic=None)  # indirect via operand 0 if `callee` is None
op("intrinsic", "arguments*", name=REQUIRED)              # an LLVM intrinsic without side effects
op("assembly", "arguments*", None, EFFECT, text=REQUIRED, constraints="")
# fmt: on
