"""Chunked context for MLA: dividing the expanded requests into chunks that fit a buffer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

EXPANDED_BLOCK_SIZE = 128  # a K/V step of Hopper's kernel, which then copies by TMA


class BlockRange(NamedTuple):
    """Consecutive blocks of one request."""

    request: int
    first_block: int
    blocks: int


class Chunk(NamedTuple):
    """The blocks that are up-projected and attended to in one call."""

    ranges: list[BlockRange]  # of consecutive requests
    causal: bool  # each range ends its request; otherwise it is all context


def divide_into_chunks(first: int, blocks: Sequence[int], capacity: int) -> Iterator[Chunk]:
    """Yield chunks of at most `capacity` blocks that hold each block once.

    `blocks` has a count for each request from `first` on. A request's new tokens must fit the
    capacity.
    """
    tails: list[BlockRange] = []
    used = 0
    for request, count in enumerate(blocks, first):
        context = max(count - capacity, 0)
        for start in range(0, context, capacity):
            yield Chunk([BlockRange(request, start, min(capacity, context - start))], causal=False)
        if used + count - context > capacity:
            yield Chunk(tails, causal=True)
            tails, used = [], 0
        tails.append(BlockRange(request, context, count - context))
        used += count - context
    if tails:
        yield Chunk(tails, causal=True)
