"""Random bits, by the counter-based generators of Salmon, Moraes, Dror and Shaw."""

from collections.abc import Sequence

from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Value
from tensorkiln.ir.types import U32, U64

PHILOX_MULTIPLIERS, PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
THREEFRY_ROTATIONS, THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def split_halves(x: Value) -> list[Value]:
    return [hlo.convert(x, U32), hlo.convert(x >> 32, U32)]


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Philox4x32-10: returns 4 words from a 4-word `counter` and a 2-word `key`."""
    words = list(counter)
    for _ in range(10):
        first, second = (
            split_halves(hlo.convert(x, U64) * m) for x, m in zip(words[::2], PHILOX_MULTIPLIERS, strict=True)
        )
        words = [second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]]
        key = [word + step for word, step in zip(key, PHILOX_KEY_STEPS, strict=True)]
    return words


def threefry(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Threefry2x32-20: returns 2 words from a 2-word `counter` and a 2-word `key`."""
    keys = [*key, key[0] ^ key[1] ^ THREEFRY_PARITY]
    left, right = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for distance in THREEFRY_ROTATIONS[(group - 1) % 2]:
            left += right
            right = (right << distance | right >> 32 - distance) ^ left
        left, right = left + keys[group % 3], right + keys[(group + 1) % 3] + group
    return [left, right]
