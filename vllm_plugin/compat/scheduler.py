"""vLLM's schedulers, with a budget of tokens that is chosen anew for each step."""

import itertools
import math
import weakref
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.pacing import SWITCH, Pace


def _will_decode(request: Request) -> bool:
    tokens = request.num_output_tokens + request.num_output_placeholders
    return not request.is_prefill_chunk and tokens < request.max_tokens


class PacedScheduler(Scheduler):
    """Lowers a step's budget while requests decode. vLLM decides all else, the order included."""

    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self.pace = Pace(**config.additional_config[SWITCH])
        self._graph_sizes = config.compilation_config.prefill_cudagraph_capture_token_sizes or []
        self._cached_tokens = weakref.WeakKeyDictionary[Request, int]()
        # vLLM ends a hybrid's chunk at a multiple of this. It also keeps a drafter's lookahead in
        # one chunk, and may pad a new request with drafts.
        alignment = math.lcm(
            self.cache_config.block_size if self.need_mamba_block_aligned_split else 1,
            1 if is_older_than("0.36.0") else self.prefill_chunk_alignment,
        )
        self._least_chunk = alignment + 2 * max(self.num_prefill_lookahead, self.num_spec_tokens, 1)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        limit = self.max_num_scheduled_tokens
        self.max_num_scheduled_tokens = min(self._paced_budget() or limit, limit)
        try:
            return super().schedule(throttle_prefills)
        finally:
            self.max_num_scheduled_tokens = limit

    def _paced_budget(self) -> int | None:
        """Return this step's budget, or None if it should keep vLLM's."""
        begun = [request for request in self.running if request.is_prefill_chunk]
        unfinished = sum(request.num_tokens - request.num_computed_tokens for request in begun)
        queued = self._next_in_line(unfinished)
        if not (begun or queued) or self._must_hurry(begun, queued):
            return None
        backlog = unfinished + sum(map(self._uncached_tokens, queued))
        decodes = (1 + self.num_spec_tokens) * sum(map(_will_decode, self.running))
        budget = self.pace.budget(decodes, backlog, self._graph_sizes)
        budget = budget and self._with_room_for_a_chunk(budget, decodes)
        if budget and budget < decodes + unfinished and self._has_decode_behind_a_prompt():
            return None  # vLLM would give the prompt all the budget, and skip that decode.
        return budget

    def _with_room_for_a_chunk(self, budget: int, decodes: int) -> int | None:
        """Raise a budget in which vLLM would schedule nothing of a prompt."""
        least = decodes + self._least_chunk
        if budget >= least or not self._graph_sizes:
            return max(budget, least)
        return next((size for size in self._graph_sizes if size >= least), None)

    def _next_in_line(self, backlog: int) -> list[Request]:
        """List the waiting requests that there is room for. No larger step would help the rest."""
        queue = itertools.chain(self.kv_holding_waiting, self.waiting, self.async_kv_waiting)
        places = max(self.max_num_active_reqs - len(self.running), 0)
        room = self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        enough = self.pace.drain_steps * self.max_num_scheduled_tokens  # for the largest step
        queued = []
        for request in itertools.islice(queue, places):
            tokens = self._uncached_tokens(request)
            if backlog >= enough or backlog + tokens > room:
                break
            queued.append(request)
            backlog += tokens
        return queued

    def _uncached_tokens(self, request: Request) -> int:
        """Estimate a waiting request's work. The prefix cache is asked once, since that is slow."""
        if request not in self._cached_tokens:
            self._cached_tokens[request] = self.kv_cache_manager.get_num_cached_tokens(request)
        return request.num_tokens - (request.num_computed_tokens or self._cached_tokens[request])

    def _has_decode_behind_a_prompt(self) -> bool:
        """Tell whether a request got in through the budget that an earlier prompt's chunk left.

        A hybrid's whole blocks leave some, and so does --long-prefill-token-threshold.
        """
        behind = itertools.dropwhile(lambda request: not request.is_prefill_chunk, self.running)
        return any(map(_will_decode, behind))

    def _must_hurry(self, begun: list[Request], queued: list[Request]) -> bool:
        """Tell whether a small budget would hold a request back for more than its own chunks.

        An image may have to fit one chunk. And vLLM gives a prompt its chunk before a more urgent
        one.
        """
        if any(request.has_encoder_inputs for request in (*begun, *queued)):
            return True
        return self.policy == SchedulingPolicy.PRIORITY and any(
            waiting.priority < request.priority for waiting in queued for request in begun
        )


class AsyncPacedScheduler(PacedScheduler, AsyncScheduler):
    """The same for async scheduling, which is vLLM's default."""
