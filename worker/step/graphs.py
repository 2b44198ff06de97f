"""The CUDA graphs of the fast step: a first and a second for each batch size.

The first runs the model and, for a batch of plain requests, the rest of the step too. For any other
batch its sampling stages see only padding, and the second graph runs those with the requests' rules
and grammars. With drafts the first ends at the logits, and the second also comes without rules.
"""

import bisect
import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture, is_global_first_rank
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.views import shared_integers, weak_view
from vllm_plugin.ops.shapes import M_BUCKETS, ceil_div
from vllm_plugin.ops.step.decode_state import DecodeState
from vllm_plugin.targets.accelerator import accelerator_of
from vllm_plugin.worker.step.grammars import GrammarMasks
from vllm_plugin.worker.step.stage import Step
from vllm_plugin.worker.step.stages import FORWARD_STAGES, SAMPLING_STAGES


class Outputs(NamedTuple):
    """A step's results, by token. Those on the device are valid until any graph is replayed."""

    logits: torch.Tensor
    sampled: torch.Tensor
    requests: torch.Tensor
    on_host: np.ndarray  # [requests, width], the new tokens and then -1, once the step has ended


class _Captured(NamedTuple):
    first: Any  # graphs of the device's
    second: dict[bool, Any]  # by whether it applies rules
    logits: torch.Tensor
    sampled: dict[bool, torch.Tensor]  # by the same


class DecodeGraphs:
    """Runs the stages, eagerly until `capture`. The host only says which requests take part."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, self.width = runner, runner.decode_query_len
        self.forward_stages = [stage(runner) for stage in FORWARD_STAGES]
        self._sampling_stages = [stage(runner) for stage in SAMPLING_STAGES]
        self.stages = self.forward_stages + self._sampling_stages
        rows, device, requests = runner.max_num_reqs, runner.device, runner.req_states
        # A drafter may take one token more for each request.
        self.most_rows = min(rows, runner.max_num_tokens // (self.width + (self.width > 1)))
        self.grammars = GrammarMasks(self.most_rows, self.width, runner.vocab_size, device)

        # By request; the same if the first graph samples them; and by token. Each is aligned.
        rows = ceil_div(rows, 16) * 16
        self._indices = torch.full(((2 + self.width) * rows,), -1, device=device)
        parts = self._indices.split([rows, rows, self.width * rows])
        self._requests, self._plain_requests, self._token_requests = parts

        # Steps write their tokens straight to the host, each in flight to a buffer of its own.
        buffers = runner.vllm_config.max_concurrent_batches + 1
        self._results = shared_integers((buffers, rows * self.width), device)
        self._buffer = 0
        self.state = DecodeState(
            requests.last_sampled_tokens,
            requests.num_computed_tokens.gpu,
            requests.total_len.gpu,
            requests.all_token_ids.gpu,
            torch.zeros(1, dtype=torch.int32, device=device),
            self._results.on_device,
            requests.draft_tokens if self.width > 1 else None,
        )
        self._graphs: dict[tuple[int, bool], _Captured] = {}
        self.sizes: list[int] = []
        self._cascade_sizes: list[int] = []
        self._cascade = False  # whether the present requests' shared prefixes are read once
        self.has_rules = False  # whether any of them has some, or a grammar
        self._second_halves = (True,) if self.width == 1 else (False, True)  # by `has_rules`
        self._running: Step | _Captured | None = None

    def _first_half(self, rows: int, cascade: bool, mode: CUDAGraphMode) -> Step:
        indices = self._requests[:rows], self._token_requests[: rows * self.width]
        step = Step(*indices, cascade, mode, self.state)
        for stage in self.forward_stages:
            stage.run(step)
        if self.width == 1:
            plain = copy.copy(step)
            plain.requests = plain.token_requests = self._plain_requests[:rows]
            step.sampled = self._sample(plain)
        return step

    def _second_half(self, step: Step, has_rules: bool) -> torch.Tensor:
        step = copy.copy(step)
        step.grammars = self.grammars.on_device if has_rules else None
        return self._sample(step)

    def _sample(self, step: Step) -> torch.Tensor:
        for stage in self._sampling_stages:
            stage.run(step)
        return step.sampled

    def set_requests(self, requests: np.ndarray, *, has_rules: bool) -> None:
        """Give the device the request indices of the steps that follow."""
        self.has_rules = has_rules
        padded = np.full(len(self._requests), -1, np.int64)
        padded[: len(requests)] = requests
        plain = np.full_like(padded, -1) if self.has_rules else padded
        indices = np.concatenate([padded, plain, padded.repeat(self.width)])
        async_tensor_h2d(indices, out=self._indices)
        self._cascade = self._runner.cascade.pays_for(requests)
        for stage in self.stages:
            stage.set_requests(requests)

    def _take_next_buffer(self) -> None:
        self._buffer = (self._buffer + 1) % len(self._results.on_host)

    def run_from_logits(self, step: Step, *, has_rules: bool) -> None:
        """Go on, without a graph, with a step that has its logits. `set_requests` is then stale."""
        self._take_next_buffer()
        self.state.result_row.fill_(self._buffer)
        self.has_rules, self._running = has_rules, step
        if not has_rules:
            self._sample(step)

    def run(self, rows: int) -> int:
        """Start a step, and return its number of requests with the padding."""
        self._take_next_buffer()
        if not self.sizes:
            self._running = self._first_half(rows, self._cascade, CUDAGraphMode.NONE)
            return rows
        sizes = self._cascade_sizes if self._cascade else self.sizes
        size = sizes[bisect.bisect_left(sizes, rows)]
        self._running = self._graphs[size, self._cascade]
        self._running.first.replay()
        return size

    def finish(self, rows: int) -> Outputs:
        """Start the rest of the step that is running. Its grammars must have been written."""
        running, self._running = self._running, None
        if running is None:
            raise RuntimeError("no fast step is running")
        has_rules, has_second = self.has_rules, self.has_rules in self._second_halves
        requests = self._token_requests
        if isinstance(running, Step):
            requests = running.token_requests
            sampled = self._second_half(running, has_rules) if has_second else running.sampled
        else:
            if has_second:
                running.second[has_rules].replay()
            sampled = running.sampled[has_rules]
        self._results.fetch(self._buffer)
        on_host = self._results.on_host[self._buffer, : rows * self.width]
        return Outputs(running.logits, sampled, requests, on_host.reshape(rows, self.width))

    def _run_whole(self, rows: int) -> None:
        self.run(rows)
        self.finish(rows)

    def warm_up(self) -> None:
        """Run every kernel variant on rows of padding, which change no request's state."""
        if self.width > 1 and self.most_rows:
            self.set_requests(np.empty(0, np.int64), has_rules=False)
            self._run_whole(1)
        self.set_requests(np.empty(0, np.int64), has_rules=True)
        buckets = *M_BUCKETS, M_BUCKETS[-1] + 1
        sizes = {*buckets, *(max(tokens // self.width, 1) for tokens in buckets)}
        for rows in {min(rows, self.most_rows) for rows in sizes} - {0}:
            self._run_whole(rows)
        if self._runner.cascade.is_possible:
            self._cascade = True
            self._run_whole(min(2, self.most_rows))
            self._cascade = False

    def _capture_both(self, rows: int, cascade: bool, pool: Any, stream: Any) -> _Captured:
        if self.width > 1:  # A drafter's code is vLLM's, which expects a trial run of each size.
            self._run_whole(rows)
        accelerator = accelerator_of(self._runner.device)
        with accelerator.graph(first := accelerator.Graph(), pool, stream):
            step = self._first_half(rows, cascade, CUDAGraphMode.FULL)
        # `step` keeps the first graph's results allocated, so the second does not overwrite them.
        second = {has_rules: accelerator.Graph() for has_rules in self._second_halves}
        sampled = {False: weak_view(step.sampled)} if self.width == 1 else {}
        for has_rules, graph in second.items():
            with accelerator.graph(graph, pool, stream):
                tokens = self._second_half(step, has_rules)
            sampled[has_rules] = weak_view(tokens)
        return _Captured(first, second, weak_view(step.logits), sampled)

    def capture(self, token_counts: Iterable[int], pool: Any) -> None:
        """Capture each size, the largest first, so that the others fit in its memory."""
        sizes = {min(ceil_div(tokens, self.width), self.most_rows) for tokens in token_counts}
        largest_first = sorted(sizes - {0}, reverse=True)
        # Cascade attention costs a launch a layer, so it has graphs of its own, of half the sizes.
        can_cascade = self._runner.cascade.is_possible
        cascading = [rows for rows in largest_first[::2] if can_cascade and rows > 1]
        kinds = [(rows, False) for rows in largest_first] + [(rows, True) for rows in cascading]
        with graph_capture(self._runner.device) as context:
            self.warm_up()
            quiet = not is_global_first_rank()
            for rows, cascade in tqdm(kinds, "Capturing whole decode steps", disable=quiet):
                self._graphs[rows, cascade] = self._capture_both(
                    rows, cascade, pool, context.stream
                )
        torch.accelerator.synchronize()
        self.sizes, self._cascade_sizes = largest_first[::-1], cascading[::-1]
