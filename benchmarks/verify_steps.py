"""The time of a speculative decoding step, from the steps that a worker really ran."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

# Requests may start a step or two apart, and one that has a draft accepted ends sooner.
_MIN_FILL = 0.95


class Run(NamedTuple):
    seconds: float
    steps: int
    drafts: int  # that those steps verified


class StepCounter:
    """A counter, inside a worker, of the steps run and the draft tokens verified."""

    def __init__(self, runner: Any) -> None:
        self._steps = self._drafts = 0
        self._execute, runner.execute_model = runner.execute_model, self._count

    def _count(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self._steps += step.total_num_scheduled_tokens > 0
        self._drafts += sum(map(len, step.scheduled_spec_decode_tokens.values()))
        return self._execute(step, *args, **kwargs)

    def take(self) -> tuple[int, int]:
        """Return the steps and drafts since the last call."""
        counts, self._steps, self._drafts = (self._steps, self._drafts), 0, 0
        return counts


def verify_step_ms(long: Sequence[Run], short: Sequence[Run], drafts_a_step: int) -> float:
    """Time a verify step from the median long and short runs, which differ only in those steps."""
    more, fewer = (statistics.median_low(runs) for runs in (long, short))
    steps, drafts = more.steps - fewer.steps, more.drafts - fewer.drafts
    if steps <= 0 or not _MIN_FILL <= drafts / (steps * drafts_a_step) <= 1 / _MIN_FILL:
        raise SystemExit(f"{steps} steps verified {drafts} drafts, not {drafts_a_step} each.")
    return 1000 * (more.seconds - fewer.seconds) / steps
