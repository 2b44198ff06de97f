"""The CUDA graphs of the fast step: one for each batch size, which runs all of the stages."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture, is_global_first_rank
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.views import shared_integers, weak_view
from vllm_plugin.ops.shapes import M_BUCKETS
from vllm_plugin.ops.step.decode_state import DecodeState
from vllm_plugin.worker.step.stage import Stage, Step


class Outputs(NamedTuple):
    """A step's results on the device. They are valid until any graph is replayed."""

    logits: torch.Tensor
    tokens: torch.Tensor


class DecodeGraphs:
    """Runs the stages, eagerly until `capture`. The host only says which requests take part."""

    def __init__(self, runner: GPUModelRunner, stages: Sequence[Stage]) -> None:
        self._runner, self._stages = runner, stages
        rows, device, requests = runner.max_num_reqs, runner.device, runner.req_states
        self._most_rows = min(rows, runner.max_num_tokens)
        self._requests = torch.full((rows,), -1, dtype=torch.int64, device=device)

        # Steps write their tokens straight to the host, each in flight to a buffer of its own.
        buffers = runner.vllm_config.max_concurrent_batches + 1
        self._results, results = shared_integers((buffers, rows), device)
        self._buffer = 0
        self._state = DecodeState(
            requests.last_sampled_tokens,
            requests.num_computed_tokens.gpu,
            requests.total_len.gpu,
            requests.all_token_ids.gpu,
            torch.zeros(1, dtype=torch.int32, device=device),
            results,
        )
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        self.sizes: list[int] = []
        self._cascade_sizes: list[int] = []
        self._cascade = False  # whether the present requests' shared prefixes are read once

    def _step(self, rows: int, cascade: bool, mode: CUDAGraphMode) -> Outputs:
        step = Step(self._requests[:rows], cascade, mode, self._state)
        for stage in self._stages:
            stage.run(step)
        return Outputs(step.logits, step.sampled)

    def set_requests(self, requests: np.ndarray) -> None:
        """Give the device the request indices of the steps that follow."""
        padded = np.full(len(self._requests), -1, np.int64)
        padded[: len(requests)] = requests
        async_tensor_h2d(padded, out=self._requests)
        self._cascade = self._runner.cascade.pays_for(requests)
        for stage in self._stages:
            stage.set_requests(requests)

    def run(self, rows: int) -> tuple[Outputs, np.ndarray]:
        """Start a step. The array will hold its tokens on the host once it has ended."""
        self._buffer = (self._buffer + 1) % len(self._results)
        if self.sizes:
            sizes = self._cascade_sizes if self._cascade else self.sizes
            graph, outputs = self._graphs[sizes[bisect.bisect_left(sizes, rows)], self._cascade]
            graph.replay()
        else:
            outputs = self._step(rows, self._cascade, CUDAGraphMode.NONE)
        return outputs, self._results[self._buffer, :rows]

    def warm_up(self) -> None:
        """Run every kernel variant on rows of padding, which change no request's state."""
        self.set_requests(np.empty(0, np.int64))
        for rows in {min(rows, self._most_rows) for rows in (*M_BUCKETS, M_BUCKETS[-1] + 1)}:
            self.run(rows)
        if self._runner.cascade.is_possible:
            self._cascade = True
            self.run(min(2, self._most_rows))
            self._cascade = False

    def capture(self, sizes: Iterable[int], pool: Any) -> None:
        """Capture a graph of each size, the largest first, so that the others fit in its memory."""
        largest_first = sorted({min(size, self._most_rows) for size in sizes}, reverse=True)
        # Cascade attention costs a launch a layer, so it has graphs of its own, of half the sizes.
        can_cascade = self._runner.cascade.is_possible
        cascading = [rows for rows in largest_first[::2] if can_cascade and rows > 1]
        kinds = [(rows, False) for rows in largest_first] + [(rows, True) for rows in cascading]
        with graph_capture(self._runner.device) as context:
            self.warm_up()
            quiet = not is_global_first_rank()
            for rows, cascade in tqdm(kinds, "Capturing whole decode steps", disable=quiet):
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, context.stream):
                    outputs = Outputs(
                        *map(weak_view, self._step(rows, cascade, CUDAGraphMode.FULL))
                    )
                self._graphs[rows, cascade] = graph, outputs
        torch.cuda.synchronize()
        self.sizes, self._cascade_sizes = largest_first[::-1], cascading[::-1]
