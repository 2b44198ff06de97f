"""The attention of vision and audio encoders."""

import functools

import torch
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.platforms import current_platform

from vllm_plugin.ops.attention.packed import PackedPlan, packed_attention, plan_packed_attention
from vllm_plugin.ops.shapes import FLOAT_DTYPES, MAX_HEAD_SIZE, AttentionShape


# An encoder gives all of its layers one cu_seqlens tensor, or one of two if some have windows.
# A tensor is its own key here, by identity: a new batch is a new tensor.
@functools.lru_cache(maxsize=2)
def _plan(
    cu_seqlens: torch.Tensor | None,
    batch: int,
    length: int,
    shape: AttentionShape,
    device: torch.device,
) -> PackedPlan:
    """Plan for packed sequences or, without `cu_seqlens`, for `batch` of equal length."""
    if cu_seqlens is None:
        cu_seqlens = torch.arange(batch + 1, device=device) * length
    starts = cu_seqlens.to(device, torch.int32, non_blocking=True).contiguous()
    return plan_packed_attention(starts, shape, batch * length)


@MMEncoderAttention.register_oot
class TritonMMEncoderAttention(MMEncoderAttention):
    def forward_oot(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        max_seqlen: torch.Tensor | None = None,
        sequence_lengths: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend within each row of [batch, length, ...], or each packed sequence of one row."""
        batch, length = query.shape[:2]
        is_self_attention = key.shape[1] == length and (cu_seqlens is None or batch == 1)
        fits = query.dtype in FLOAT_DTYPES and self.head_size <= MAX_HEAD_SIZE and query.numel()
        if not (is_self_attention and fits and all(x.stride(-1) == 1 for x in (query, key, value))):
            return self.forward_native(query, key, value, cu_seqlens, max_seqlen, sequence_lengths)
        size = self.head_size
        shape = AttentionShape(self.num_heads, self.num_kv_heads, size, size, query.dtype)
        # A CUDA graph must hold its own plan, since a shared one is freed and never updated.
        capturing = current_platform.is_current_stream_capturing()
        make_plan = _plan.__wrapped__ if capturing else _plan
        plan = make_plan(cu_seqlens, batch, length, shape, query.device)
        q, k, v = (each.reshape(batch * length, -1, size) for each in (query, key, value))
        return packed_attention(q, k, v, plan, scale=self.scale).view(query.shape)
