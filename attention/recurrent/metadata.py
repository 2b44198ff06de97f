"""The backend of the gated delta net: where each request's state is in a step."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder

from vllm_plugin import ops
from vllm_plugin.compat.batch import UNBOUNDED, Batch, describe_batch


class RecurrentMetadataBuilder(GDNAttentionMetadataBuilder):
    """Plans on the device. vLLM tells only subclasses of its builder about accepted drafts."""

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.warming_up = False  # While set, a dummy step compiles every kernel.
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        scheduler = vllm_config.scheduler_config
        self.workspace = ops.DeltaNetWorkspace(
            layer.shape,
            vllm_config.model_config.dtype,
            device,
            max_tokens=scheduler.max_num_batched_tokens,
            max_requests=scheduler.max_num_seqs,
            drafts=layer.num_spec,
        )
        keeps_prefixes = vllm_config.cache_config.enable_prefix_caching
        self._block_size = kv_cache_spec.block_size if keeps_prefixes else None
        self._ones = torch.ones(scheduler.max_num_seqs, dtype=torch.int32, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> ops.DeltaNetPlan:
        """Plan a step. The number of drafts is -1 for a request that is in its prompt."""
        has_drafts = None
        if num_decode_draft_tokens_cpu is not None:
            decodes = (num_decode_draft_tokens_cpu >= 0).tolist()
            has_drafts = async_tensor_h2d(decodes, dtype=torch.bool, device=self.device)
        return self.plan(describe_batch(common_attn_metadata), num_accepted_tokens, has_drafts)

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> ops.DeltaNetPlan:
        return self.build(0, common_attn_metadata)

    def plan(
        self,
        batch: Batch,
        accepted: torch.Tensor | None = None,
        has_drafts: torch.Tensor | None = None,
    ) -> ops.DeltaNetPlan:
        if self.workspace.drafts and accepted is None:  # in a capture
            accepted = self._ones[: len(batch.seq_lens)]
            has_drafts = accepted.bool()
        plan = ops.plan_delta_net(
            batch.query_start_loc, batch.seq_lens, batch.block_table, self.workspace,
            max_query_len=batch.max_query_len, block_size=self._block_size,
            accepted=accepted, has_drafts=has_drafts,
        )  # fmt: skip
        return replace(plan, max_query_len=UNBOUNDED) if self.warming_up else plan


class RecurrentBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[RecurrentMetadataBuilder]:
        return RecurrentMetadataBuilder
