"""How many tokens a step takes while requests decode. docs/pacing.md gives the reasons.

A decode step waits for its weights, so the first prompt tokens that join it are nearly free. Every
constant of the policy is here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_plugin.errors import UnsupportedError

SWITCH = "pacing"  # in --additional-config
# A step's matmuls compute for this many times as long as they read weights.
COMPUTE_PER_READ = 2.0
# Python's time for a step with a prompt, which the step's kernels must outlast.
HOST_SECONDS = 4e-3
TILE_ROWS = 128  # A matmul takes as long for a part of a tile as for all of it.


class Card(NamedTuple):
    bytes_per_second: float  # of weights, in a decode step of one request
    flops: float  # of bf16 matmuls, in a long prompt


# From the times of Qwen3-8B's step at batch 1 and of its 8,192-token prompt.
CARDS = {
    "NVIDIA H100 80GB HBM3": Card(2.75e12, 615e12),
    "NVIDIA H200": Card(3.6e12, 635e12),
}


class Weights(NamedTuple):
    """One rank's share of the layers' matrices."""

    size: float  # in bytes, with every expert: a prompt's chunk reaches them all
    flops_per_token: float  # in bf16, so an 8-bit matmul counts half


def step_tokens(card: Card, weights: Weights) -> int:
    """Return the size of a step that hides both the read of the weights and Python."""
    seconds = max(COMPUTE_PER_READ * weights.size / card.bytes_per_second, HOST_SECONDS)
    return TILE_ROWS * math.ceil(seconds * card.flops / weights.flops_per_token / TILE_ROWS)


@dataclass(frozen=True)
class Pace:
    step_tokens: int  # of a step with a short queue, its decodes included
    drain_steps: int = 16  # A step takes at least one part in so many of the waiting tokens.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise UnsupportedError(
                    f"{SWITCH}.{name} in --additional-config is {value!r}. "
                    "Give a whole number from 1 on, or drop it."
                )

    def budget(self, decodes: int, backlog: int, graph_sizes: Sequence[int]) -> int | None:
        """Return the tokens of a step with `decodes` tokens, while `backlog` prompt tokens wait.

        None leaves vLLM's budget. `graph_sizes` are sorted, and empty if there are no graphs.
        """
        if not 0 < decodes < self.step_tokens / COMPUTE_PER_READ:
            return None  # No decode would share the reads, or decodes alone already hide them.
        wanted = decodes + math.ceil(backlog / self.drain_steps)
        if wanted <= self.step_tokens or not graph_sizes:
            return max(wanted, self.step_tokens)
        if wanted > 2 * graph_sizes[-1]:
            return None  # Python launches a step beyond the graphs, so it had best be large.
        whole_tiles = (size for size in graph_sizes if size >= wanted and size % TILE_ROWS == 0)
        return next(whole_tiles, max(graph_sizes[-1], self.step_tokens))
