"""Mixed batches, which hold prompt tokens, each as one full CUDA graph with attention inside.

vLLM's piecewise graphs leave each attention layer to Python: for a short prompt, that takes longer
than the step's kernels. Our attention reads only a plan, so a plan that is made inside the graph,
to bounds that hold for every batch of its size, lets the graph be whole. A delta net's plan needs
no bounds, so the graph reads the one that the runner has made.

A step with images that attend both ways, or with MLA over a long context, runs without a graph.
Replicas that share experts have different batches, so each step they settle on a graph or none.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin import ops
from vllm_plugin.attention.images import ImageMetadataBuilder
from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.metadata import MLAMetadataBuilder
from vllm_plugin.attention.recurrent.metadata import RecurrentMetadataBuilder
from vllm_plugin.compat.batch import Batch
from vllm_plugin.compat.runner import metadata_builders
from vllm_plugin.worker.agreement import most_of_any_replica


class MixedGraphs:
    """Stands in for the model where vLLM would run a piecewise graph, in capture and in steps."""

    @staticmethod
    def can_hold(runner: GPUModelRunner) -> bool:
        kinds = {type(builder) for builder in metadata_builders(runner)}
        paged = {PagedMetadataBuilder, ImageMetadataBuilder, MLAMetadataBuilder}
        return bool(kinds & paged) and kinds <= paged | {RecurrentMetadataBuilder}

    def __init__(self, runner: GPUModelRunner) -> None:
        config, device, requests = runner.vllm_config, runner.device, runner.max_num_reqs
        self._model, self._max_seq_len = runner.model, runner.max_model_len
        self._starts = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self._seq_lens = torch.zeros(requests, dtype=torch.int32, device=device)
        # Builders of its own, since a drafter goes on to use the plans of the runner's.
        self._groups: list[tuple[list[str], PagedMetadataBuilder, torch.Tensor]] = []
        self._recurrent: dict[str, ops.DeltaNetWorkspace] = {}
        for groups, table in zip(
            runner.attn_groups, runner.block_tables.input_block_tables, strict=True
        ):
            for group in groups:
                names, runners = group.layer_names, group.metadata_builders[0]
                if type(runners) is RecurrentMetadataBuilder:
                    self._recurrent |= dict.fromkeys(names, runners.workspace)
                    continue
                if type(runners) is MLAMetadataBuilder:
                    runners.graph_tokens = config.compilation_config.max_cudagraph_capture_size or 0
                runners.is_lazy = not config.num_speculative_tokens
                builder = type(runners)(runners.kv_cache_spec, names, config, device)
                self._groups.append((names, builder, table))
        self._graphs = {
            cascade: BreakableCUDAGraphWrapper(partial(self._forward, cascade), config)
            for cascade in sorted({False, runner.cascade.is_possible})
        }

    def __call__(self, **inputs: Any) -> Any:
        context = get_forward_context()
        metadata: Any = context.attn_metadata
        planned = [metadata[names[0]] for names, _, _ in self._groups] if metadata else []
        is_captured = context.batch_descriptor in self._graphs[False].entries
        is_unfit: int = not all(each.fits_a_graph for each in planned)
        cascades: int = not is_unfit and bool(planned) and planned[0].batch.cascade
        if context.dp_metadata is not None:
            is_unfit, cascades = most_of_any_replica(is_unfit, cascades)
        if is_unfit:
            if is_captured:
                return self._model(**inputs)
            planned = []  # It is a capture's dummy step, and may hold only part of the batch.
        self._take_lengths(planned[0].batch if planned else None)
        for workspace in {w for name, w in self._recurrent.items() if name not in (metadata or ())}:
            workspace.clear()
        if not is_captured:
            for cascade, graphs in self._graphs.items():
                if not graphs.entries:  # Kernels compile outside a capture.
                    self._forward(cascade, **inputs)
                graphs(**inputs)
        return self._graphs[bool(cascades)](**inputs)

    def _take_lengths(self, batch: Batch | None) -> None:
        """Copy the batch's lengths to fixed buffers, where padding has no tokens and no keys."""
        self._seq_lens.zero_()
        if batch is None:
            self._starts.zero_()
            return
        requests = len(batch.seq_lens)
        self._seq_lens[:requests] = batch.seq_lens
        self._starts[:requests] = batch.query_start_loc[:requests]
        self._starts[requests:] = batch.query_start_loc[requests:]

    def _plan(self, tokens: int, cascade: bool) -> dict[str, Any]:
        requests = min(tokens, len(self._seq_lens))
        lengths = self._starts[: requests + 1], self._seq_lens[:requests]
        bounds = tokens, tokens, self._max_seq_len
        metadata: dict[str, Any] = {
            name: ops.DeltaNetPlan(workspace, requests, max_query_len=tokens)
            for name, workspace in self._recurrent.items()
        }
        for names, builder, table in self._groups:
            batch = Batch(*lengths, table[:requests], *bounds, cascade=cascade)
            metadata |= dict.fromkeys(names, builder.plan(batch))
        return metadata

    def _forward(self, cascade: bool, **inputs: Any) -> Any:
        """Plan attention and run the model in full-graph mode, where no layer breaks the graph."""
        context = get_forward_context()
        metadata = self._plan(context.batch_descriptor.num_tokens, cascade)
        whole = replace(context, attn_metadata=metadata, cudagraph_runtime_mode=CUDAGraphMode.FULL)
        with override_forward_context(whole):
            return self._model(**inputs)
