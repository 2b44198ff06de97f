"""Bidirectional attention within each of several packed sequences, as in a vision encoder.

The paged kernel does the work. Its cache is a copy of the keys and values, viewed as overlapping
blocks: block i starts at token i. So a sequence may start at any token, and its block table follows
from that token alone.
"""

from typing import NamedTuple

import torch

from vllm_plugin.ops.attention.hopper.launch import MASKED_HEAD_SIZES
from vllm_plugin.ops.attention.paged import paged_attention
from vllm_plugin.ops.attention.plan import AttentionPlan, AttentionWorkspace, plan_attention
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.shapes import AttentionShape, ceil_div, next_power_of_2

_BLOCK_SIZE = 1024  # Large, because any sequence's row of the table must hold all tokens.
_MIN_WIDTH = 64  # of the Gluon kernel's heads
# A plan for this length always has a merge, so every batch launches the same kernels.
_ANY_LENGTH = 1 << 30


class PackedPlan(NamedTuple):
    """A plan that all layers of one shape can share, and the tensors that describe its batch."""

    shape: AttentionShape  # without the padding of the heads
    paged: AttentionPlan
    block_table: torch.Tensor
    starts: torch.Tensor
    lengths: torch.Tensor


def _staged_width(shape: AttentionShape) -> int:
    """Return the narrowest head that holds this one's keys and values, of the Gluon kernel's."""
    width = ceil_div(max(shape.head_size, shape.value_size), 8) * 8
    return width if width in MASKED_HEAD_SIZES else max(_MIN_WIDTH, next_power_of_2(width))


def plan_packed_attention(starts: torch.Tensor, shape: AttentionShape, tokens: int) -> PackedPlan:
    """Plan for `tokens` in all, of which sequence i has those from starts[i] to starts[i + 1].

    `starts` is int32, and stays on the device.
    """
    device = starts.device
    check_tensor("starts", starts, (None,), (torch.int32,), device)
    width = _staged_width(shape)
    padded = AttentionShape(shape.heads, shape.kv_heads, width, width, shape.dtype)
    lengths = starts.diff()
    workspace = AttentionWorkspace(
        padded, device, max_tokens=tokens, max_requests=len(lengths), decodes=False
    )
    offsets = torch.arange(0, tokens, _BLOCK_SIZE, dtype=torch.int32, device=device)
    block_table = starts[:-1, None] + offsets
    paged = plan_attention(
        starts, lengths, padded, num_tokens=tokens, max_query_len=tokens, max_seq_len=_ANY_LENGTH,
        causal=False, workspace=workspace,
    )  # fmt: skip
    return PackedPlan(shape, paged, block_table, starts, lengths)


def packed_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: PackedPlan, *, scale: float
) -> torch.Tensor:
    """Compute attention in which each token sees all of its sequence, as [tokens, heads, d_v].

    q is [tokens, heads, d], and k and v are [tokens, kv_heads, d or d_v]. They are copied, so
    their strides compile nothing. Heads of a size that the kernel lacks are padded with zeros.
    """
    shape, tokens, width = plan.shape, plan.paged.num_tokens, plan.paged.shape.head_size
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    sizes = shape.head_size, shape.head_size, shape.value_size
    for name, tensor, count, size in zip("qkv", (q, k, v), heads, sizes, strict=True):
        check_tensor(name, tensor, (tokens, count, size), (shape.dtype,), plan.paged.device)

    staged = q.new_empty((tokens + _BLOCK_SIZE, sum(heads), width))
    copies = staged[:tokens].split_with_sizes(heads, 1)
    if min(sizes) == width:
        torch.cat((q, k, v), 1, out=staged[:tokens])
    else:
        staged[:tokens, :, min(sizes) :].zero_()
        for copy, tensor in zip(copies, (q, k, v), strict=True):
            copy[..., : tensor.shape[2]].copy_(tensor)
    blocks = staged.unfold(0, _BLOCK_SIZE, 1).permute(0, 3, 1, 2)  # [block, token, head, width]
    _, k_cache, v_cache = blocks.split_with_sizes(heads, 2)
    out = paged_attention(
        copies[0], k_cache, v_cache, plan.block_table, plan.starts, plan.lengths,
        max_query_len=tokens, max_seq_len=tokens, scale=scale, causal=False, plan=plan.paged,
    )  # fmt: skip
    return out[..., : shape.value_size].contiguous()
