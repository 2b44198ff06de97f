"""Sample batches for checking and timing attention, and the tolerance for a correct kernel."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_plugin.ops.attention.plan import AttentionPlan, AttentionWorkspace, plan_attention
from vllm_plugin.ops.shapes import FP8, AttentionShape, ceil_div


@dataclass
class PagedBatch:
    """The inputs of one `paged_attention` call."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    bounds: dict[str, Any]  # max_query_len and max_seq_len

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The positional arguments of `paged_attention`."""
        caches = self.k_cache, self.v_cache
        return self.q, *caches, self.block_table, self.query_start_loc, self.seq_lens

    @property
    def scale(self) -> float:
        return float(self.q.shape[2] ** -0.5)

    def shape(self, window: int | None = None) -> AttentionShape:
        _, heads, head_size = self.q.shape
        _, _, kv_heads, value_size = self.v_cache.shape
        sizes, fp8_cache = (heads, kv_heads, head_size, value_size), self.k_cache.dtype == FP8
        return AttentionShape(*sizes, self.q.dtype, window, fp8_cache=fp8_cache)

    def plan(self, **options: Any) -> AttentionPlan:
        lengths = self.query_start_loc, self.seq_lens
        options = self.bounds | options
        return plan_attention(*lengths, self.shape(), num_tokens=len(self.q), **options)

    def cascade_plan(self, **options: Any) -> AttentionPlan:
        """Plan cascade attention, in a workspace of its own."""
        workspace = AttentionWorkspace(
            self.shape(), self.q.device, max_tokens=len(self.q), max_requests=len(self.seq_lens),
            block_size=self.k_cache.shape[1],
        )  # fmt: skip
        return self.plan(workspace=workspace, block_table=self.block_table, **options)


def make_paged_batch(
    requests: Sequence[tuple[int, int]],
    *,
    device: torch.device | str,
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int = 64,
    value_size: int | None = None,
    block_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    padding_tokens: int = 0,
) -> PagedBatch:
    """Make random (query length, sequence length) requests in shuffled blocks, in vLLM's layout.

    All of the cache that no request owns, the null block 0 included, holds NaN.
    """
    query_lens, seq_lens = [r[0] for r in requests], [r[1] for r in requests]
    counts = torch.tensor([ceil_div(length, block_size) for length in seq_lens])
    table = torch.zeros((len(requests), int(counts.max()) + 1), dtype=torch.int32)
    used = torch.arange(table.shape[1]) < counts[:, None]
    table[used] = 1 + torch.randperm(int(counts.sum()), dtype=torch.int32)

    width = head_size + (value_size or head_size)
    cache_shape = (1 + int(counts.sum()), block_size, kv_heads, width)
    cache = torch.randn(cache_shape, dtype=dtype, device=device)
    cache[0] = torch.nan
    for request, length in enumerate(seq_lens):
        if length % block_size:
            cache[table[request, length // block_size], length % block_size :] = torch.nan

    tokens = sum(query_lens) + padding_tokens
    return PagedBatch(
        torch.randn((tokens, heads, head_size), dtype=dtype, device=device),
        cache[..., :head_size],
        cache[..., head_size:],
        table.to(device),
        torch.tensor([0, *itertools.accumulate(query_lens)], dtype=torch.int32, device=device),
        torch.tensor(seq_lens, dtype=torch.int32, device=device),
        {"max_query_len": max(query_lens), "max_seq_len": max(seq_lens)},
    )


def share_blocks(batch: PagedBatch, requests: Iterable[int], keys: int) -> None:
    """Give `requests` a shared prefix of up to `keys` keys, from the first one's blocks.

    It holds only whole blocks that lie before every query.
    """
    rows, table = list(requests), batch.block_table
    context_lens = (batch.seq_lens - batch.query_start_loc.diff())[rows]
    blocks = min(keys, int(context_lens.min())) // batch.k_cache.shape[1]
    table[rows, :blocks] = table[rows[0], :blocks].clone()


def assert_attention_close(actual: Tensor, expected: Tensor) -> None:
    """Assert that each head's error is within two roundings, relative to its norm.

    One rounding is of the probabilities, and one of the output.
    """
    tolerance = max(torch.finfo(actual.dtype).eps, 1e-5)
    error = (actual.double() - expected).norm(dim=-1)
    wrong = ~(error <= tolerance * expected.double().norm(dim=-1))
    if wrong.any():
        token, head = wrong.nonzero()[0].tolist()
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} rows are off by more than {tolerance:.1e} of "
            f"their norm; token {token}, head {head} by {error[token, head]:.1e} of "
            f"{expected[token, head].norm():.1e}"
        )
