"""Dividing the requests whose latents are expanded into rounds that fit a bounded buffer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """Blocks of one request."""

    request: int
    first_block: int
    blocks: int


class Round(NamedTuple):
    pieces: list[Piece]  # of consecutive requests
    causal: bool  # each piece ends its request; otherwise it is all context


def divide_into_rounds(first: int, blocks: Sequence[int], capacity: int) -> Iterator[Round]:
    """`blocks` has a count for each request from `first` on. New tokens must fit the capacity."""
    ends: list[Piece] = []
    held = 0
    for request, count in enumerate(blocks, first):
        context = max(count - capacity, 0)
        for start in range(0, context, capacity):
            yield Round([Piece(request, start, min(capacity, context - start))], causal=False)
        if held + count - context > capacity:
            yield Round(ends, causal=True)
            ends, held = [], 0
        ends.append(Piece(request, context, count - context))
        held += count - context
    if ends:
        yield Round(ends, causal=True)
