"""`rng_bit_generator` as integer arithmetic."""

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.random_bits import philox, split_halves, threefry
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.types import U64, get_integer_type
from tensorkiln.rewrite import RuleSet

RULES = RuleSet()


@RULES.on("stablehlo.rng_bit_generator")
def _decompose_rng_bit_generator(op: Operation) -> list[Value]:
    """The state is (key, counter). Philox's counter has a high word, which defaults to the key."""
    (state,), output = op.operands, op.results[1]
    require(
        state.scalar.bits == 64 and state.shape in ((2,), (3,)),
        f"the state must be two or three 64-bit words, got {state.type}",
    )
    key, start, *high_words = (hlo.slice(hlo.bitcast(state, U64), [i], [i + 1]) for i in range(state.size))
    is_threefry, words = op["rng_algorithm"] == "THREE_FRY", output.size * (2 if output.scalar.bits == 64 else 1)
    blocks = -(-words // (2 if is_threefry else 4))
    low, high = hlo.iota((blocks + 1,), 0, U64) + start, high_words[0] if high_words else key
    high += hlo.convert(low < start, U64)
    columns = (threefry if is_threefry else philox)([*split_halves(low), *split_halves(high)], split_halves(key))
    bits = hlo.slice(hlo.reshape(hlo.concatenate([hlo.expand_dims(x, 1) for x in columns], 1), [-1]), [0], [words])
    bits = hlo.bitcast(hlo.reshape(bits, (output.size, 2)), U64) if output.scalar.bits == 64 else bits
    bits = hlo.bitcast(hlo.convert(bits, get_integer_type(output.scalar.bits, signed=False)), output.scalar)
    next_state = [key, *(hlo.slice(word, [blocks], [blocks + 1]) for word in (low, high))][: state.size]
    return [hlo.bitcast(hlo.concatenate(next_state, 0), state.scalar), hlo.reshape(bits, output.shape)]
