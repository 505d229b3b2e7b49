"""Arena assignment: temporaries whose lifetimes do not overlap share bytes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.codegen.memory import Buffer, get_condition, get_entries, get_nested_blocks, get_steps, iterate_accesses
from tensorkiln.ir import Block, Operation
from tensorkiln.loader.abi import ALIGNMENT, align_size

type Lifetime = tuple[int, int]  # the first and the last time of an access
OVERREAD_BYTES = 4


def assign_arena(module: Operation) -> None:
    for entry in get_entries(module):
        lifetimes = _compute_lifetimes(entry.body, itertools.count())
        temporaries = sorted(
            (buffer for buffer in lifetimes if buffer.kind == "alloc"), key=lambda x: (lifetimes[x], x.size)
        )
        _set_offsets({buffer: lifetimes[buffer] for buffer in temporaries})
        for buffer in temporaries:
            buffer.op.attributes["lifetime"] = tuple(time // 2 for time in lifetimes[buffer])
        ends = (buffer.op["offset"] + buffer.size + buffer.is_overread * OVERREAD_BYTES for buffer in temporaries)
        entry.attributes["arena_bytes"] = align_size(max(ends, default=0))
        for op in entry.body.walk():
            if op.name == "dispatch.tiles":
                _assign_scratch(op)


def _assign_scratch(tiles: Operation) -> None:
    """The temporaries of one tile form an arena in the thread's scratch memory."""
    lifetimes = {Buffer(op): (0, 0) for op in tiles.body if op.name == "dispatch.tile_index"}
    for time, step in enumerate(get_steps(tiles.body)):
        for buffer, _ in iterate_accesses(step):
            if buffer.op.block is tiles.body:
                lifetimes[buffer] = lifetimes.get(buffer, (time,))[0], time
    _set_offsets(lifetimes)
    tiles.attributes["scratch_bytes"] = max(buffer.op["offset"] + buffer.size for buffer in lifetimes) + ALIGNMENT


def _compute_lifetimes(block: Block, clock: Iterator[int]) -> dict[Buffer, Lifetime]:
    """Each step has a start and an end timestamp. A buffer that is live into a loop is live throughout the loop."""
    lifetimes: dict[Buffer, Lifetime] = {}
    for step in get_steps(block):
        start = next(clock)
        nested = [_compute_lifetimes(nested_block, clock) for nested_block in get_nested_blocks(step)]
        end = next(clock)
        # A loop reads its condition after the region that wrote it has ended.
        escaping = get_condition(step).buffers if step.name == "dispatch.while" else []
        for buffer in dict.fromkeys(buffer for buffer, _ in iterate_accesses(step)):
            spans = [nested_lifetimes[buffer] for nested_lifetimes in nested if buffer in nested_lifetimes]
            is_private = len(spans) == 1 and buffer not in lifetimes and buffer not in escaping
            first, last = spans[0] if is_private else (start, end)
            lifetimes[buffer] = lifetimes.get(buffer, (first,))[0], last
    return lifetimes


def _set_offsets(lifetimes: Mapping[Buffer, Lifetime]) -> None:
    offsets = assign_buffer_offsets([buffer.size for buffer in lifetimes], list(lifetimes.values()))
    for buffer, offset in zip(lifetimes, offsets, strict=True):
        buffer.op.attributes["offset"] = offset


def assign_buffer_offsets(sizes: Sequence[int], lifetimes: Sequence[Lifetime]) -> list[int]:
    """Greedy by size: assigns each buffer, in decreasing size order, to the lowest gap that is large enough."""
    first, last = np.array(lifetimes, np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(sizes)), np.int64)
    for buffer in sorted(range(len(sizes)), key=lambda buffer: -sizes[buffer]):
        conflicts = np.flatnonzero((ends > 0) & (first <= last[buffer]) & (last >= first[buffer]))
        conflicts = conflicts[np.argsort(starts[conflicts])]
        gap_starts = np.maximum.accumulate(np.append(0, ends[conflicts]))
        fits = np.append(starts[conflicts] - gap_starts[:-1] >= sizes[buffer], True)
        starts[buffer] = gap_starts[fits.argmax()]
        ends[buffer] = starts[buffer] + align_size(sizes[buffer])
    return list(starts.tolist())
