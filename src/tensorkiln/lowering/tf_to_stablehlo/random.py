"""Random numbers from Philox 4x32-10, generated in the same order as by TensorFlow's CPU kernels.

A stream is a 64-bit key and a 128-bit counter, and each counter value yields a block of four 32-bit words.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.dialects.stablehlo.random_bits import philox, split_halves
from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl.dimensions import get_constant_ints
from tensorkiln.ir import Operation, Value, build_value, create_op
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import F32, F64, I32, I64, U64, Array, Scalar, Tensor, get_integer_type, get_tensor_type
from tensorkiln.loader.abi import RANDOM_STATE
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
SEED_MIXING_KEY = 0x02461E29_3EC8F720
PHILOX, AUTOMATIC = 1, 3  # TensorFlow's algorithm IDs
RESERVED_PER_NUMBER = 256  # blocks that TensorFlow's kernel reserves from its stream per generated number
CANDIDATES = 24  # the probability that fewer than 4 of this many normal samples are below 2 is 1e-25
STATE_PREFIX = "random numbers"
MIN_UNIFORM_SAMPLE = 1e-7


class Stream(NamedTuple):
    """The key, and the low and high halves of the counter, as ui64 scalars."""

    key: Value
    low: Value
    high: Value
    offsets: Value | None = None  # counter offsets of the blocks to generate; None means consecutive blocks


def _join_halves(low: Value, high: Value) -> Value:
    return hlo.convert(low, U64) | hlo.convert(high, U64) << 32


def _deinterleave_vector(x: Value, count: int) -> list[Value]:
    """Splits the vector `x` round-robin into `count` vectors."""
    return [hlo.slice_axis(x, 0, min(start, x.size), x.size, count) for start in range(count)]


def _interleave_vectors(columns: Sequence[Value]) -> Value:
    return hlo.reshape(hlo.concatenate([hlo.expand_dims(column, 1) for column in columns], 1), [-1])


def _generate_words(stream: Stream, count: int) -> Value:
    low = stream.low + (stream.offsets or hlo.iota([-(-count // 4)], 0, U64))
    high = stream.high + hlo.convert(low < stream.low, U64)
    return hlo.slice_axis(
        _interleave_vectors(philox([*split_halves(low), *split_halves(high)], split_halves(stream.key))), 0, 0, count
    )


def _generate_bits(stream: Stream, count: int, element: Scalar) -> Value:
    return (
        _join_halves(*_deinterleave_vector(_generate_words(stream, 2 * count), 2))
        if element.bits == 64
        else _generate_words(stream, count)
    )


def _generate_uniform(stream: Stream, count: int, element: Scalar) -> Value:
    """Uses random bits as the mantissa of a float in [1, 2), and subtracts 1. For f64, the high word is first."""
    bits = _generate_bits(stream, count, element)
    bits = (
        bits << 32 | bits >> 32 if element is F64 else hlo.convert(bits, get_integer_type(element.bits, signed=False))
    )
    one = np.ones((), element.dtype).view(bits.scalar.dtype)
    return hlo.bitcast(bits & (1 << element.float_format.nmant) - 1 | one, element) - 1


def _generate_normal(stream: Stream, count: int, element: Scalar) -> Value:
    """The Box-Muller transform maps each pair of uniform samples to a pair of normal samples."""
    first, second = _deinterleave_vector(
        _generate_uniform(stream, count + count % 2, F64 if element is F64 else F32), 2
    )
    radius, angle = (
        hlo.apply_op("sqrt", -2 * hlo.apply_op("log", hlo.maximum(first, MIN_UNIFORM_SAMPLE))),
        second * (2 * math.pi),
    )
    pairs = _interleave_vectors([hlo.apply_op(name, angle) * radius for name in ("sine", "cosine")])
    return hlo.convert(hlo.slice_axis(pairs, 0, 0, count), element)


def _generate_truncated_normal(stream: Stream, count: int, element: Scalar) -> Value:
    """Rejection sampling: each group selects the first samples of magnitude below 2 from its counter range."""
    compute_type = F64 if element is F64 else F32
    size = 128 // compute_type.bits
    groups, blocks = -(-count // size), CANDIDATES // size
    offsets = hlo.iota((groups, blocks), 0, U64) * (size * RESERVED_PER_NUMBER // 4) + hlo.iota(
        (groups, blocks), 1, U64
    )
    candidates = _generate_normal(
        stream._replace(offsets=hlo.reshape(offsets, [-1])), groups * CANDIDATES, compute_type
    )
    candidates = hlo.reshape(candidates, (groups, 1, CANDIDATES))
    is_accepted = hlo.apply_op("abs", candidates) < 2
    accepted_counts = _build_cumulative_sum(hlo.convert(is_accepted, I32))
    is_selected = is_accepted & accepted_counts.equals(np.arange(1, size + 1)[:, None])
    numbers = hlo.reshape(hlo.reduce(hlo.select(is_selected, candidates, 0), [2]), [-1])
    return hlo.convert(hlo.slice_axis(numbers, 0, 0, count), element)


def _build_cumulative_sum(x: Value) -> Value:
    *leading_extents, count = x.shape
    return hlo.reduce_window(
        x, "add", (*[1] * len(leading_extents), count), padding=(*[(0, 0)] * len(leading_extents), (count - 1, 0))
    )


def _generate_tensor(op: Operation, stream: Stream, shape: Sequence[int], bounds: Sequence[Value]) -> Value:
    element, count = op.result.scalar, math.prod(shape)
    check_tensor(Tensor(tuple(shape), U64))
    if element.is_float:
        generate = (
            _generate_truncated_normal
            if "Truncated" in op.name
            else _generate_normal
            if "normal" in op.name.lower()
            else _generate_uniform
        )
        return hlo.reshape(generate(stream, count, element), shape)
    bits = _generate_bits(stream, count, element)
    if bounds:
        hlo.check(bounds[0] < bounds[1], f"minval must be less than maxval at {op.location}")
        low, high = (hlo.bitcast(bound, bits.scalar) for bound in bounds)
        bits = low + bits % (high - low)
    return hlo.reshape(hlo.bitcast(bits, element), shape)


def _advance_state(op: Operation, name: str, increments: Array) -> Value:
    """Adds `increments` to the state variable `name`, which starts as zeros, and returns its previous value."""
    module = func.get_module(op).body
    if not any(state.name == "tk.state" and state["name"] == name for state in module):
        attributes = {"name": name, "initial": np.zeros_like(increments)}
        module.insert(Operation("tk.state", attributes=attributes), module.first)
    previous = build_value("tk.read_state", type=get_tensor_type(increments), name=name)
    create_op("tk.write_state", [previous + increments], attributes={"name": name})
    return previous


def _reserve_blocks(op: Operation, block_count: int) -> Stream:
    """Returns the stream of `op`, whose counter is a state variable that advances by `block_count` per call.

    Unseeded ops reserve disjoint ranges of one stream, so they are independent across functions, signatures and shapes.
    """
    require(0 <= block_count < 2**64, f"the shape requires an invalid number of random blocks: {block_count}")
    if not any(seeds := (op["seed"], op["seed2"])):
        key, counter = _unpack_scalars(_advance_state(op, RANDOM_STATE, np.array([0, block_count], np.uint64)))
        return Stream(key, counter, hlo.constant(0, U64))
    suffix = f" (copy {op['tk.copy_index']})" if "tk.copy_index" in op.attributes else ""
    counter = _advance_state(op, f"{STATE_PREFIX} {seeds} at {op.location}{suffix}", np.array(block_count, np.uint64))
    key, high = (hlo.constant(seed % 2**64, U64) for seed in seeds)
    return Stream(key, counter, high)


@RULES.op("RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt")
def _lower_stateful(op: Operation, extents: Value, *bounds: Value) -> Results:
    shape = get_constant_ints(extents)
    return _generate_tensor(op, _reserve_blocks(op, math.prod(shape) * RESERVED_PER_NUMBER), shape, bounds)


@RULES.on("tfl.random_uniform", "tfl.random_standard_normal")
def _lower_tfl_stateful(op: Operation) -> Results:
    """With seeds, LiteRT continues from the next block and skips none."""
    if (extents := op.operands[0].constant) is None:
        raise op.make_unsupported_error("a shape that depends on the data")
    shape = hlo.to_ints(extents.flat)
    blocks = -(-math.prod(shape) // 4) if op["seed"] or op["seed2"] else math.prod(shape) * RESERVED_PER_NUMBER
    return _generate_tensor(op, _reserve_blocks(op, blocks), shape, ())


@RULES.on("tf.Multinomial", "tfl.multinomial")
def _lower_multinomial(op: Operation) -> Results:
    """Inverse CDF sampling: picks the class where the cumulative weight exceeds a uniform fraction of the total."""
    logits, samples = op.operands
    require(samples.size == 1, f"num_samples must be one integer, got {samples.type}")
    if samples.constant is None:
        raise op.make_unsupported_error("a number of samples that depends on the data")
    (batch, classes), count = logits.shape, int(samples.constant.item())
    check_tensor(Tensor((batch, count, classes), F64))
    words = (count + 3) // 4 * 4 * 2
    fractions = _generate_uniform(_reserve_blocks(op, batch * words * RESERVED_PER_NUMBER), batch * count, F64)
    scores = hlo.convert(hlo.select(hlo.apply_op("is_finite", logits), logits, -math.inf), F64)
    weights = hlo.apply_op("exponential", scores - hlo.reduce(scores, [1], "maximum", keep_axes=True))
    cumulative = _build_cumulative_sum(weights)
    targets = hlo.reshape(fractions, (batch, count)) * hlo.slice_axis(cumulative, 1, classes - 1, classes)
    is_below_target = hlo.expand_dims(cumulative, 1) <= hlo.expand_dims(targets, 2)
    return hlo.reduce(hlo.convert(is_below_target, op.result.scalar), [2])


def _unpack_scalars(x: Value) -> list[Value]:
    return [hlo.reshape(column, ()) for column in _deinterleave_vector(x, x.size)]


def _derive_stream(seed: Value) -> Stream:
    """Derives the key and the counter from `seed`, using one Philox block with a constant key."""
    require(seed.shape == (2,), f"the seed must have shape (2,), got {seed.shape}")
    halves = _unpack_scalars(hlo.bitcast(hlo.convert(seed, I64), U64))
    key, high = _unpack_scalars(_generate_bits(Stream(hlo.constant(SEED_MIXING_KEY, U64), *halves), 2, U64))
    return Stream(key, hlo.constant(0, U64), high)


@RULES.op("StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal")
@RULES.op("StatelessRandomUniformInt StatelessRandomUniformFullInt")
def _lower_stateless(op: Operation, shape: Value, seed: Value, *bounds: Value) -> Results:
    return _generate_tensor(op, _derive_stream(seed), get_constant_ints(shape), bounds)


@RULES.op("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2")
@RULES.op("StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2")
def _lower_stateless_v2(
    op: Operation, shape: Value, key: Value, counter: Value, algorithm: Value, *bounds: Value
) -> Results:
    if get_constant_ints(algorithm) not in ((PHILOX,), (AUTOMATIC,)):
        raise op.make_unsupported_error("an algorithm other than Philox")
    require(
        key.shape == (1,) and counter.size >= 2,
        f"expected a key of 1 entry and a counter of 2, got {key.shape} and {counter.shape}",
    )
    return _generate_tensor(
        op, Stream(*_unpack_scalars(key), *_unpack_scalars(counter)[:2]), get_constant_ints(shape), bounds
    )


@RULES.op("StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg")
def _lower_get_key_counter(op: Operation, seed: Value) -> Results:
    key, *counter = (hlo.reshape(part, [1]) for part in _derive_stream(seed)[:3])
    return [key, hlo.concatenate(counter, 0), hlo.constant(PHILOX, I32)][: len(op.results)]


@RULES.op("StatelessRandomGetAlg")
def _lower_get_algorithm(op: Operation) -> Results:
    return hlo.constant(PHILOX, I32)
