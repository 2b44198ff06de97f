"""Steps that hold prompt tokens, each as one graph with its attention inside.

vLLM's graphs for such steps pause at each attention layer, which Python then launches: for a short
prompt, that takes longer than the step's kernels. Ours read only a plan, so a plan that is made
inside the graph, to bounds that hold for every batch of its size, needs no pause.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context

from vllm_plugin.attention.metadata import PagedMetadata, PagedMetadataBuilder
from vllm_plugin.compat.batch import Batch

if TYPE_CHECKING:
    from vllm_plugin.worker.model_runner import TritonModelRunner


class MixedGraphs:
    """vLLM calls it in place of the model: for each size at start-up, and then for each step."""

    def __init__(self, runner: "TritonModelRunner") -> None:
        config, device, requests = runner.vllm_config, runner.device, runner.max_num_reqs
        self._model, self._max_seq_len = runner.model, runner.max_model_len
        self._starts = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self._seq_lens = torch.zeros(requests, dtype=torch.int32, device=device)
        # Builders of its own, since a drafter goes on to use the plans of the runner's.
        self._groups: list[tuple[list[str], PagedMetadataBuilder, torch.Tensor]] = []
        for groups, table in zip(
            runner.attn_groups, runner.block_tables.input_block_tables, strict=True
        ):
            for group in groups:
                names, spec = group.layer_names, group.metadata_builders[0].kv_cache_spec
                builder = PagedMetadataBuilder(spec, names, config, device)
                self._groups.append((names, builder, table))
        self._graphs = {
            shares: BreakableCUDAGraphWrapper(partial(self._forward, shares), config)
            for shares in sorted({False, runner.prefixes.can_be_shared})
        }

    def __call__(self, **inputs: Any) -> Any:
        context = get_forward_context()
        metadata: Any = context.attn_metadata
        batch = metadata[self._groups[0][0][0]].batch if metadata else None
        self._take_lengths(batch)
        if context.batch_descriptor not in self._graphs[False].entries:
            for shares, graphs in self._graphs.items():
                if not graphs.entries:  # Kernels compile outside a capture.
                    self._forward(shares, **inputs)
                graphs(**inputs)
        return self._graphs[batch is not None and batch.shares_prefixes](**inputs)

    def _take_lengths(self, batch: Batch | None) -> None:
        """The requests that a step lacks bring no tokens and have no keys."""
        self._seq_lens.zero_()
        if batch is None:
            self._starts.zero_()
            return
        requests = len(batch.seq_lens)
        self._seq_lens[:requests] = batch.seq_lens
        self._starts[:requests] = batch.query_start_loc[:requests]
        self._starts[requests:] = batch.query_start_loc[requests:]

    def _plan(self, tokens: int, shares: bool) -> dict[str, PagedMetadata]:
        requests = min(tokens, len(self._seq_lens))
        lengths = self._starts[: requests + 1], self._seq_lens[:requests]
        bounds = tokens, tokens, self._max_seq_len
        metadata: dict[str, PagedMetadata] = {}
        for names, builder, table in self._groups:
            batch = Batch(*lengths, table[:requests], *bounds, shares_prefixes=shares)
            metadata |= dict.fromkeys(names, builder.plan(batch))
        return metadata

    def _forward(self, shares: bool, **inputs: Any) -> Any:
        """vLLM's layers do not pause a capture that is said to be full."""
        context = get_forward_context()
        metadata = self._plan(context.batch_descriptor.num_tokens, shares)
        whole = replace(context, attn_metadata=metadata, cudagraph_runtime_mode=CUDAGraphMode.FULL)
        with override_forward_context(whole):
            return self._model(**inputs)
