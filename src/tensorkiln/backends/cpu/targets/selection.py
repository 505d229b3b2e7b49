"""Instruction selection: a family's rules first, then the portable ones, with the helpers that they call."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorkiln.backends.cpu.targets.description import CpuTarget
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL, I8, I16, I32, I64, U8, Scalar, vector
from tensorkiln.rewrite import RuleSet

TYPES = {"i8": I8, "u8": U8, "i16": I16, "i32": I32, "i64": I64}


@functools.cache
def load_selection_rules(target: CpuTarget) -> RuleSet:
    rules = RuleSet(is_input_verified=True)
    helpers = {**globals(), **TYPES, "has": target.has_features, "family": target.family, "target": target}
    for name in filter(None, (target.family.rules, "portable.rules")):
        rules.load(Path(__file__).with_name(name), helpers)
    return rules


def get_bit_width(x: Value) -> int:
    return x.lanes * x.scalar.bits


def create_lane_mask(x: Value, count: int) -> Value:
    return k.constant(np.arange(x.lanes) < count, vector(x.lanes, BOOL))


def apply_in_chunks(lanes: int, build: Callable[..., Value], *operands: Value) -> Value:
    """Applies `build`, an instruction of `lanes` lanes, to vectors of any width."""
    parts = zip(*(k.split(operand, lanes) for operand in operands), strict=True)
    return k.extract_lanes(k.concatenate([build(*part) for part in parts]), 0, operands[0].lanes)


# The portable definitions.


def load_lanes(pointer: Value, prototype: Value, count: int) -> Value:
    widened = k.extract_lanes(k.load(pointer, vector(count, prototype.scalar)), 0, prototype.lanes)
    lanes = (lane if lane < count else prototype.lanes for lane in range(prototype.lanes))
    return k.shuffle(widened, lanes, k.constant(0, prototype.type))


def store_lanes(pointer: Value, value: Value, count: int) -> tuple[()]:
    k.store(pointer, k.extract_lanes(value, 0, count))
    return ()


def emit_portable_dot(total: Value, x: Value, y: Value) -> Value:
    group = x.lanes // total.lanes
    for first in range(group):
        left, right = (k.convert(k.shuffle(operand, range(first, x.lanes, group)), I32) for operand in (x, y))
        total += left * right
    return total


def emit_multiply_high(x: Value, y: Value) -> Value:
    return k.convert(k.convert(x, I64) * k.convert(y, I64) >> 32, I32)


def emit_round_even(x: Value) -> Value:
    """Adding 2**mantissa_bits rounds off the fraction. Larger numbers are already integers."""
    large = 2.0 ** np.finfo(x.scalar.dtype).nmant
    magnitude = k.apply_op("abs", x)
    integral = magnitude + large - large
    return k.select((magnitude < large) & x.not_equals(0), k.select(x < 0, -integral, integral), x)


def emit_floor(x: Value) -> Value:
    nearest = emit_round_even(x)
    return k.select(nearest > x, nearest - 1, nearest)


# x86.


def emit_pmuldq_high(x: Value, y: Value) -> Value:
    """pmuldq multiplies the even lanes, so the odd lanes need a second instruction."""

    name = {4: "llvm.x86.sse41.pmuldq", 8: "llvm.x86.avx2.pmul.dq", 16: "llvm.x86.avx512.pmul.dq.512"}[x.lanes]

    def multiply_lanes(first: int) -> Value:
        operands = (k.shuffle(operand, (lane | first for lane in range(x.lanes))) for operand in (x, y))
        return k.bitcast(k.intrinsic(name, vector(x.lanes // 2, I64), *operands), I32)

    return k.shuffle(
        multiply_lanes(0), (lane + (x.lanes if lane % 2 else 1) for lane in range(x.lanes)), multiply_lanes(1)
    )


def emit_saturating_pack(x: Value, element: Scalar) -> Value:
    """The pack instructions work within each 128 bits, so one permutation restores the order."""
    quarter = x.lanes // 4
    name = {8: "llvm.x86.avx2.{}", 16: "llvm.x86.avx512.{}.512"}[quarter].format
    a, b, c, d = k.split(x, quarter)
    words = [k.intrinsic(name("packssdw"), vector(2 * quarter, I16), *pair) for pair in ((a, b), (c, d))]
    interleaved = k.intrinsic(name("packsswb" if element is I8 else "packuswb"), vector(x.lanes, element), *words)
    order = (4 * block + source for source in range(4) for block in range(quarter // 4))
    return k.bitcast(k.shuffle(k.bitcast(interleaved, I32), order), element)


def emit_vpermi2b_lookup(table: Value, indices: Value) -> Value:
    """vpermi2b indexes 128 bytes; the top bit of an index selects the half of the table."""
    a, b, c, d = (k.load(table + 64 * quarter, indices.type) for quarter in range(4))
    low = k.intrinsic("llvm.x86.avx512.vpermi2var.qi.512", indices.type, a, indices, b)
    high = k.intrinsic("llvm.x86.avx512.vpermi2var.qi.512", indices.type, c, indices, d)
    return k.select(indices < 128, low, high)


def emit_pshufb_lookup(table: Value, indices: Value) -> Value:
    """pshufb indexes 16 bytes and returns 0 where the top bit is set, so each table row needs one instruction."""
    name = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}[indices.lanes]
    halves = []
    for first, local_indices in ((0, indices), (8, indices ^ 128)):
        rows = [k.load(table + 16 * (first + row), vector(16, U8)) for row in range(8)]
        repeated = [k.shuffle(row, (lane % 16 for lane in range(indices.lanes))) for row in rows]
        result = [k.intrinsic(name, indices.type, row, local_indices) for row in repeated]
        for bit in (4, 5, 6):
            is_set = k.bitcast(k.bitcast(k.bitcast(indices, I16) << 7 - bit, U8), I8) < 0
            result = [k.select(is_set, odd, even) for even, odd in zip(result[::2], result[1::2], strict=True)]
        halves += result
    return halves[0] | halves[1]


# Arm.


def emit_tbx_lookup(table: Value, indices: Value) -> Value:
    """tbx indexes 64 bytes, and leaves a lane unchanged if its index is out of range."""
    result = k.constant(0, indices.type)
    for start in range(0, 256, 64):
        rows = [k.load(table + (start + 16 * row), indices.type) for row in range(4)]
        result = k.intrinsic("llvm.aarch64.neon.tbx4.v16i8", indices.type, result, *rows, indices - start)
    return result


def emit_pairwise_products(x: Value, y: Value) -> Value:
    products = k.split(k.convert(x, I32) * k.convert(y, I32), 4)
    return k.intrinsic("llvm.aarch64.neon.addp.v4i32", products[0].type, *products)
