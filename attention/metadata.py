"""What a step's attention layers share: the batch, and one plan for each shape of layer."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from vllm_plugin import ops
from vllm_plugin.compat.batch import Batch, describe_batch


@dataclass(slots=True)
class PagedMetadata:
    batch: Batch
    plans: dict[ops.AttentionShape, ops.AttentionPlan]
    slot_mapping: torch.Tensor | None = None  # for an encoder's keys; vLLM sets cross-attention's
    lse: torch.Tensor | None = None  # for a layer that merges in more keys

    @property
    def fits_a_graph(self) -> bool:
        """Whether the builder's `plan` gives all that the step needs, so a graph can make it."""
        return True


def plan_batch(batch: Batch, workspace: ops.AttentionWorkspace) -> ops.AttentionPlan:
    return ops.plan_attention(
        batch.query_start_loc,
        batch.seq_lens,
        workspace.shape,
        num_tokens=batch.num_tokens,
        max_query_len=batch.max_query_len,
        max_seq_len=batch.max_seq_len,
        causal=batch.causal,
        workspace=workspace,
        block_table=batch.block_table if batch.cascade else None,
    )


class _LazyPlans(dict[ops.AttentionShape, ops.AttentionPlan]):
    """Plans that are made when a layer first asks for them."""

    def __init__(self, batch: Batch, workspaces: list[ops.AttentionWorkspace]) -> None:
        super().__init__()
        self._batch, self._workspaces = batch, {each.shape: each for each in workspaces}

    def __missing__(self, shape: ops.AttentionShape) -> ops.AttentionPlan:
        return self.setdefault(shape, plan_batch(self._batch, self._workspaces[shape]))


class PagedMetadataBuilder(AttentionMetadataBuilder[PagedMetadata]):
    """A builder that never synchronises: it launches the plan kernel from the host's bounds."""

    # A CUDA graph keeps the passes that it captured, and those depend on the longest query.
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.warming_up = False  # While set, a dummy step compiles every kernel.
        self.cascade_enabled = False  # The runner sets it before each step.
        self.is_lazy = False  # Set where no graph of a prompt's step reads this builder's plans.
        layers = vllm_config.compilation_config.static_forward_context
        # Without the hybrid cache, one group holds layers of different windows.
        shapes = {layers[name].impl.shape_of(layers[name]) for name in layer_names}
        self._workspaces = [self._make_workspace(shape) for shape in shapes]

    def _make_workspace(self, shape: ops.AttentionShape) -> ops.AttentionWorkspace:
        """Make a workspace for the scheduler's limits."""
        config, scheduler = self.vllm_config, self.vllm_config.scheduler_config
        shares = config.cache_config.enable_prefix_caching
        return ops.AttentionWorkspace(
            shape,
            self.device,
            max_tokens=scheduler.max_num_batched_tokens,
            # Chunked local attention turns each chunk of a request into a request.
            max_requests=max(scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
            decode_query_len=1 + config.num_speculative_tokens,
            block_size=self.kv_cache_spec.block_size if shares else None,
            sharing_requests=scheduler.max_num_seqs,
        )

    @property
    def cascade_kv_heads(self) -> int:
        """The KV heads of a layer that can use cascade attention, or 0."""
        return max((each.shape.kv_heads for each in self._workspaces if each.cascade), default=0)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedMetadata:
        batch = describe_batch(common_attn_metadata)
        # For pure decode, vLLM may replay a CUDA graph captured without cascade attention.
        if self.cascade_enabled and batch.max_query_len > 1:
            batch = replace(batch, cascade=True)
        return self.plan(batch)

    def update_draft_decode_metadata(self, metadata: PagedMetadata) -> None:
        """Plan again from the device's lengths, so that one CUDA graph holds all draft steps."""
        metadata.plans = self.plan(metadata.batch).plans

    def plan(self, batch: Batch) -> PagedMetadata:
        if self.warming_up:
            batch = batch.unbounded()
        elif self.is_lazy and batch.max_query_len > 1:
            return PagedMetadata(batch, _LazyPlans(batch, self._workspaces))
        plans = {workspace.shape: plan_batch(batch, workspace) for workspace in self._workspaces}
        return PagedMetadata(batch, plans)

    def plan_mixed(self, batch: Batch, starts: np.ndarray, seq_lens: np.ndarray) -> PagedMetadata:
        """Plan a step with prompts, given the host's copy of its query starts and lengths."""
        return self.plan(batch)
