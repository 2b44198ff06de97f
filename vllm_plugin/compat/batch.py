"""The one place that reads vLLM's CommonAttentionMetadata and knows its cache layout."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_plugin.errors import USE_STOCK, UnsupportedError

UNBOUNDED = 1 << 30  # a bound on lengths that holds for every step


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's requests. The tensors are on the device; the numbers are the host's upper bounds."""

    query_start_loc: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests], with the new tokens
    block_table: torch.Tensor  # [requests, blocks]
    num_tokens: int  # with any padding
    max_query_len: int
    max_seq_len: int
    causal: bool = True
    cascade: bool = False  # whether to use cascade attention; the answers are the same

    def unbounded(self) -> "Batch":
        """Lift the bounds, so that a warm-up plans every pass and split and compiles them all."""
        return replace(self, max_query_len=UNBOUNDED, max_seq_len=UNBOUNDED)

    def arguments(self) -> dict[str, Any]:
        """Return its keyword arguments for `ops.paged_attention`."""
        return {
            "block_table": self.block_table,
            "query_start_loc": self.query_start_loc,
            "seq_lens": self.seq_lens,
            "max_query_len": self.max_query_len,
            "max_seq_len": self.max_seq_len,
            "causal": self.causal,
        }


def describe_batch(metadata: CommonAttentionMetadata) -> Batch:
    if not isinstance(metadata.causal, bool):
        raise UnsupportedError(
            "vllm-triton-platform does not support causal and non-causal requests in one batch. "
            f"Serve another model, or {USE_STOCK}."
        )
    requests = metadata.num_reqs
    return Batch(
        query_start_loc=metadata.query_start_loc[: requests + 1],
        seq_lens=metadata.seq_lens[:requests],
        block_table=metadata.block_table_tensor[:requests],
        # For a piecewise graph, only the slot mapping tells the padded size.
        num_tokens=max(metadata.num_actual_tokens, metadata.slot_mapping.shape[0]),
        max_query_len=metadata.max_query_len,
        # Cross-attention's is this step's own, and a graph needs one that holds for every step.
        max_seq_len=metadata.max_seq_len if metadata.causal else UNBOUNDED,
        causal=metadata.causal,
    )


def lengths_on_host(metadata: CommonAttentionMetadata) -> tuple[np.ndarray, np.ndarray]:
    """Return where each request's tokens start, and a bound on its length: exact in a prompt."""
    starts, requests = metadata.query_start_loc_cpu, metadata.num_reqs
    return starts[: requests + 1].numpy(), metadata.seq_lens_cpu_upper_bound[:requests].numpy()


def image_spans(metadata: CommonAttentionMetadata) -> list[tuple[int, int]]:
    """Return the first and last row of each image of which the step has two tokens or more."""
    if metadata.max_query_len < 2 or not metadata.mm_req_doc_ranges:
        return []
    starts, lengths = lengths_on_host(metadata)
    spans = []
    for request, images in metadata.mm_req_doc_ranges.items():
        start, end = starts[request : request + 2].tolist()
        shift = end - int(lengths[request])  # from a position to its row
        for first, last in images:
            first, last = max(first + shift, start), last + shift
            if first < end <= last:
                raise RuntimeError("vLLM's scheduler ended a chunk of a prompt inside an image")
            if first < last < end:
                spans.append((first, last))
    return spans


def typed(kv_cache: torch.Tensor) -> torch.Tensor:
    """View an FP8 cache, which vLLM keeps as bytes, as FP8."""
    return kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache


def cache_owner(layer: Any) -> str | None:
    """Name the other layer whose cache this one reads, if it has none of its own."""
    return vars(layer).get("kv_sharing_target_layer_name")


def cache_scales(layer: Any) -> dict[str, Any]:
    """Return the KV scales that a layer's cache is written with. Only an FP8 cache heeds them."""
    if owner := cache_owner(layer):
        layer = get_forward_context().no_compile_layers[owner]
    return {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float}


def split_cache(kv_cache: torch.Tensor, head_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Split vLLM's [blocks, kv_heads, block_size, d + d_v] view into the kernels' K and V."""
    by_token = typed(kv_cache).transpose(1, 2)
    k_cache, v_cache = by_token.split_with_sizes((head_size, by_token.shape[3] - head_size), 3)
    return k_cache, v_cache
