"""Whether two engines with the same seeded weights gave the same answers."""

import itertools
import math
import statistics
from typing import Any, NamedTuple


class Limits(NamedTuple):
    difference: (
        float  # RMS, over the logprobs' standard deviation. Unrelated engines differ by 1.4.
    )
    matching_steps: float  # greedy decode steps a request, on average. Unrelated engines have none.


# bf16 rounding makes a difference of hundredths.
BF16_LIMITS = Limits(difference=0.1, matching_steps=1)
# Stock vLLM quantises queries and small batches' activations to FP8; the plugin does not. On
# Qwen3-8B that makes a difference of 0.21. A torch model of 36 seeded layers gives 0.2 too, with
# 0.5 matching steps or more, and 0.6 with its attention left out.
FP8_LIMITS = Limits(difference=0.35, matching_steps=0.15)


def while_alike(
    ours: list[Any], theirs: list[Any], limits: Limits = BF16_LIMITS
) -> tuple[list[float], list[float]]:
    """Return both engines' logprobs for the decode steps before their greedy tokens diverge.

    Each request is a list of (token, logprob). With seeded weights the best tokens are close, so
    rounding soon picks another.
    """
    pairs = []
    for request in zip(ours, theirs, strict=True):
        alike = itertools.takewhile(lambda at: at[0][0] == at[1][0], zip(*request, strict=True))
        pairs += [(our[1], their[1]) for our, their in alike][1:]
    print(f"{len(theirs)} greedy requests have {len(pairs)} matching decode steps.")
    if len(pairs) < limits.matching_steps * len(theirs):
        raise SystemExit("The engines disagree on their greedy tokens.")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def check_agreement(
    ours: list[float], theirs: list[float], spread: float, limits: Limits = BF16_LIMITS
) -> None:
    """Exit if the RMS difference in logprobs, over their standard deviation, is too large."""
    difference = math.dist(ours, theirs) / math.sqrt(len(theirs)) / spread
    print(f"The logprobs differ by {difference:.3f} of their standard deviation.")
    if not difference <= limits.difference:
        raise SystemExit("The engines disagree.")


def check_engines(ours: dict[str, Any], stock: dict[str, Any], limits: Limits) -> None:
    spread = statistics.stdev(stock["forced"])
    check_agreement(ours["forced"], stock["forced"], spread, limits)
    check_agreement(*while_alike(ours["greedy"], stock["greedy"], limits), spread, limits)
    if "after-images" in stock:
        check_engines(ours["after-images"], stock["after-images"], limits)
