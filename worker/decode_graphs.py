"""A whole decode step on the device: inputs, block tables, plan, model, draw and bookkeeping."""

import bisect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture, is_global_first_rank
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_plugin.compat.batch import Batch
from vllm_plugin.compat.runner import rule_out_masked_tokens
from vllm_plugin.compat.views import shared_integers, weak_view
from vllm_plugin.ops.shapes import ROW_CLASSES
from vllm_plugin.ops.step.decode_state import DecodeState, begin_decode, end_decode

if TYPE_CHECKING:
    from vllm_plugin.worker.model_runner import TritonModelRunner


class Outputs(NamedTuple):
    """On the device, and valid until the next graph of any kind is replayed."""

    logits: torch.Tensor
    tokens: torch.Tensor


class DecodeGraphs:
    """The host only tells a step which requests take part. Without graphs it runs eagerly."""

    def __init__(self, runner: "TritonModelRunner") -> None:
        self._runner = runner
        rows, device, requests = runner.max_num_reqs, runner.device, runner.req_states
        self._most_rows = min(rows, runner.max_num_tokens)
        self._slots = torch.full((rows,), -1, dtype=torch.int64, device=device)
        self._tokens, self._positions = (torch.zeros_like(self._slots) for _ in range(2))
        self._seq_lens = torch.zeros(rows, dtype=torch.int32, device=device)
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=device)

        # Steps write their tokens straight to the host, each in flight to a row of its own.
        turns = runner.vllm_config.max_concurrent_batches + 1
        self._results, results = shared_integers((turns, rows), device)
        self._turn = 0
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
        self._sharing_sizes: list[int] = []
        self._shares = False  # whether the present requests' shared prefixes are read once

    def _attention_context(self, rows: int, shares: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each layer's metadata and slot mapping."""
        runner, tables = self._runner, self._runner.block_tables.pinned
        starts, seq_lens = self._query_starts[: rows + 1], self._seq_lens[:rows]
        tables.gather(self._slots[:rows], starts, seq_lens, rows)
        metadata, slot_mappings = {}, {}
        for index, groups in enumerate(runner.attn_groups):
            table = tables.batch_tables[index][:rows]
            batch = Batch(
                starts, seq_lens, table, rows, 1, runner.max_model_len, shares_prefixes=shares
            )
            for group in groups:
                names = group.layer_names
                metadata.update(dict.fromkeys(names, group.metadata_builders[0].plan(batch)))
                slot_mappings.update(dict.fromkeys(names, tables.slot_mappings[index, :rows]))
        return metadata, slot_mappings

    def _step(self, rows: int, shares: bool, mode: CUDAGraphMode) -> Outputs:
        runner = self._runner
        slots, tokens, positions = self._slots[:rows], self._tokens[:rows], self._positions[:rows]
        begin_decode(self._state, slots, tokens, positions, self._seq_lens)
        metadata, slot_mappings = self._attention_context(rows, shares)
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=rows,
            cudagraph_runtime_mode=mode,
            slot_mapping=slot_mappings,
        ):
            hidden = runner.model(
                input_ids=tokens, positions=positions, inputs_embeds=None, intermediate_tensors=None
            )
        logits = runner.model.compute_logits(hidden)
        rule_out_masked_tokens(runner, logits)
        sampled = runner.sampler.draw(logits, slots, positions)
        end_decode(self._state, slots, sampled)
        return Outputs(logits, sampled)

    def set_requests(self, slots: np.ndarray) -> None:
        padded = np.full(len(self._slots), -1, np.int64)
        padded[: len(slots)] = slots
        async_tensor_h2d(padded, out=self._slots)
        self._shares = self._runner.prefixes.pay_for(slots)

    def run(self, rows: int) -> tuple[Outputs, np.ndarray]:
        """Also returns where the host will find the tokens, once the step has ended."""
        self._turn = (self._turn + 1) % len(self._results)
        if self.sizes:
            sizes = self._sharing_sizes if self._shares else self.sizes
            graph, outputs = self._graphs[sizes[bisect.bisect_left(sizes, rows)], self._shares]
            graph.replay()
        else:
            outputs = self._step(rows, self._shares, CUDAGraphMode.NONE)
        return outputs, self._results[self._turn, :rows]

    def warm_up(self) -> None:
        """Run every kernel variant on rows of padding, which change no request's state."""
        self.set_requests(np.empty(0, np.int64))
        for rows in {min(rows, self._most_rows) for rows in (*ROW_CLASSES, ROW_CLASSES[-1] + 1)}:
            self.run(rows)
        if self._runner.prefixes.can_be_shared:
            self._shares = True
            self.run(min(2, self._most_rows))
            self._shares = False

    def capture(self, sizes: Iterable[int], pool: Any) -> None:
        """The largest goes first, so that the others fit in its memory."""
        largest_first = sorted({min(size, self._most_rows) for size in sizes}, reverse=True)
        # Sharing costs a launch a layer, so it has graphs of its own, of half as many sizes.
        can_share = self._runner.prefixes.can_be_shared
        sharing = [rows for rows in largest_first[::2] if can_share and rows > 1]
        kinds = [(rows, False) for rows in largest_first] + [(rows, True) for rows in sharing]
        with graph_capture(self._runner.device) as context:
            self.warm_up()
            quiet = not is_global_first_rank()
            for rows, shares in tqdm(kinds, "Capturing whole decode steps", disable=quiet):
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, context.stream):
                    outputs = Outputs(*map(weak_view, self._step(rows, shares, CUDAGraphMode.FULL)))
                self._graphs[rows, shares] = graph, outputs
        torch.cuda.synchronize()
        self.sizes, self._sharing_sizes = largest_first[::-1], sharing[::-1]
