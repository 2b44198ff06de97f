"""MLA beside FlashAttention-3, on a Hopper GPU: `python -m benchmarks.latent`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.racing import FA3_SPLITS, count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.attention.mla.chunks import EXPANDED_BLOCK_SIZE
from vllm_plugin.ops.attention.samples import PagedBatch, make_paged_batch

SCALE = 192**-0.5
DECODES = [(1, 8192, 16), (64, 4096, 16), (64, 4096, 128)]  # requests, length, heads
PREFILLS = [(8192, 8192), (128, 32_768)]  # query length, length


def _bind_plan(batch: PagedBatch, shape: ops.AttentionShape) -> Callable[..., torch.Tensor]:
    """Plan the batch, and return `paged_attention` with all bound but its queries and caches."""
    lengths = {"query_start_loc": batch.query_start_loc, "seq_lens": batch.seq_lens, **batch.bounds}
    plan = ops.plan_attention(shape=shape, num_tokens=len(batch.q), **lengths)
    options: dict[str, Any] = {"block_table": batch.block_table, "scale": SCALE, "plan": plan}
    return partial(ops.paged_attention, **(lengths | options))


def decode(requests: int, length: int, heads: int) -> Row:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    sizes: dict[str, Any] = {"heads": heads, "kv_heads": 1, "head_size": 576, "value_size": 16}
    batch = make_paged_batch([(1, length)] * requests, device="cuda", **sizes)
    cache = batch.k_cache.nan_to_num().contiguous()
    layers = [cache.clone().split([512, 64], 3) for _ in range(count_layers(cache.nbytes))]
    q, q_rope = (part.contiguous() for part in batch.q.split([512, 64], 2))
    attend = _bind_plan(
        batch, ops.AttentionShape(heads, 1, 512, 512, q.dtype, None, 64, latent=True)
    )

    def ours(layer: Any, out: torch.Tensor) -> torch.Tensor:
        return attend(q, layer[0], None, q_rest=q_rope, k_rest=layer[1], out=out)

    def peer(splits: int) -> Callable[[Any, torch.Tensor], Any]:
        common: dict[str, Any] = {"cu_seqlens_q": batch.query_start_loc, "num_splits": splits}
        common |= {"max_seqlen_q": 1, "max_seqlen_k": length, "causal": True}
        schedule = get_scheduler_metadata(
            batch_size=requests, num_heads_q=heads, num_heads_kv=1, headdim=64, headdim_v=512,
            cache_seqlens=batch.seq_lens, page_size=cache.shape[1], **common,
        )  # fmt: skip
        return lambda layer, out: flash_attn_varlen_func(
            q_rope, layer[1], layer[0], q_v=q, seqused_k=batch.seq_lens, out=out, fa_version=3,
            block_table=batch.block_table, softmax_scale=SCALE, scheduler_metadata=schedule,
            **common,
        )  # fmt: skip

    name = f"decode {requests} x {length:,}, {heads} heads"
    mine, *theirs = race(name, [ours, *map(peer, FA3_SPLITS)], layers, q)
    return Row("MLA", name, "us", mine, min(theirs))


def expanded(query_len: int, length: int) -> tuple[PagedBatch, list[tuple[torch.Tensor, ...]]]:
    """Make a request of 16 heads with its blocks in order, as in MLA prefill, and its layers."""
    sizes: dict[str, Any] = {"heads": 16, "kv_heads": 16, "head_size": 192, "value_size": 128}
    sizes["block_size"] = EXPANDED_BLOCK_SIZE
    batch = make_paged_batch([(query_len, length)], device="cuda", **sizes)
    batch.block_table[0] = torch.arange(batch.block_table.shape[1])
    k, v = batch.k_cache[1:].contiguous(), batch.v_cache[1:].contiguous()
    return batch, [(k.clone(), v.clone()) for _ in range(count_layers(k.nbytes + v.nbytes))]


def plugin_prefill(batch: PagedBatch) -> Callable[[Any, torch.Tensor], torch.Tensor]:
    attend = _bind_plan(batch, batch.shape())
    return lambda layer, out: attend(batch.q, *layer, out=out)


def prefill(query_len: int, length: int) -> Row:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    batch, layers = expanded(query_len, length)
    key_starts = batch.seq_lens.new_tensor([0, length])

    def peer(layer: Any, out: torch.Tensor, splits: int) -> Any:
        return flash_attn_varlen_func(
            batch.q, layer[0].flatten(0, 1), layer[1].flatten(0, 1), max_seqlen_q=query_len,
            cu_seqlens_q=batch.query_start_loc, max_seqlen_k=length, cu_seqlens_k=key_starts,
            softmax_scale=SCALE, causal=True, num_splits=splits, fa_version=3, out=out,
        )  # fmt: skip

    name = f"prefill {query_len:,} on {length:,}, 16 heads"
    contenders = [plugin_prefill(batch)]
    contenders += [partial(peer, splits=splits) for splits in FA3_SPLITS]
    mine, *theirs = race(name, contenders, layers, batch.q[..., :128].contiguous())
    return Row("MLA", name, "us", mine, min(theirs))


def main() -> None:
    args, setup = parse_arguments(__doc__, "latent"), start_on_hopper()
    rows = [decode(*case) for case in DECODES] + [prefill(*case) for case in PREFILLS]
    Report(args.name, "FA3", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
