"""Paged attention beside FlashAttention-3, on a Hopper GPU: `python -m benchmarks.kernels`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from benchmarks.racing import FA3_SPLITS, count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops.attention.samples import PagedBatch, make_paged_batch

Attend = Callable[[PagedBatch, torch.Tensor], object]


@dataclass(frozen=True)
class Case:
    name: str
    requests: list[tuple[int, int]]  # query length, sequence length
    heads: int = 32
    head_size: int = 128


def decode_case(requests: int, length: int) -> Case:
    return Case(f"decode {requests} x {length:,}", [(1, length)] * requests)


CASES = [
    decode_case(1, 1024),
    decode_case(1, 32_768),
    decode_case(8, 2048),
    decode_case(16, 4096),
    decode_case(64, 1024),
    decode_case(256, 2048),
    Case("decode 63 x 256 with 1 x 65,536", [(1, 256)] * 63 + [(1, 65_536)]),
    Case("decode 8 x 4 draft tokens on 8,192", [(4, 8192)] * 8),
    Case("prefill 8 x 1,024", [(1024, 1024)] * 8),
    Case("prefill 1 x 8,192", [(8192, 8192)]),
    Case("prefill 2,048 on 8,192, with 64 decodes on 2,048", [(1, 2048)] * 64 + [(2048, 8192)]),
    Case("prefill 1 x 4,096, 16/8 heads of 256", [(4096, 4096)], heads=16, head_size=256),
    Case("prefill 1 x 8,192, heads of 64", [(8192, 8192)], head_size=64),
]


def make_layers(case: Case, cache_dtype: torch.dtype = torch.bfloat16) -> list[PagedBatch]:
    first = make_paged_batch(
        case.requests, device="cuda", heads=case.heads, kv_heads=8, head_size=case.head_size
    )
    cache = torch.cat([first.k_cache, first.v_cache], dim=3).nan_to_num_().to(cache_dtype)
    copies = (cache.clone().chunk(2, 3) for _ in range(count_layers(cache.nbytes)))
    return [replace(first, k_cache=k_cache, v_cache=v_cache) for k_cache, v_cache in copies]


def plugin(batch: PagedBatch, cascade: bool = False) -> Attend:
    plan = batch.cascade_plan() if cascade else batch.plan()
    return lambda layer, out: ops.paged_attention(
        *layer.tensors, **layer.bounds, scale=layer.scale, plan=plan, out=out
    )


def flash_attention_3(batch: PagedBatch, splits: int) -> Attend:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    shape = batch.shape()
    common = {
        "max_seqlen_q": batch.bounds["max_query_len"],
        "max_seqlen_k": batch.bounds["max_seq_len"],
        "cu_seqlens_q": batch.query_start_loc,
        "causal": True,
        "num_splits": splits,
    }
    schedule = get_scheduler_metadata(
        batch_size=len(batch.seq_lens),
        num_heads_q=shape.heads,
        num_heads_kv=shape.kv_heads,
        headdim=shape.head_size,
        cache_seqlens=batch.seq_lens,
        page_size=batch.k_cache.shape[1],
        **common,
    )
    return lambda layer, out: flash_attn_varlen_func(
        layer.q,
        layer.k_cache,
        layer.v_cache,
        seqused_k=layer.seq_lens,
        block_table=layer.block_table,
        softmax_scale=layer.scale,
        scheduler_metadata=schedule,
        fa_version=3,
        out=out,
        **common,
    )


def measure(case: Case, rounds: int = 15) -> Row:
    layers = make_layers(case)
    peers = [flash_attention_3(layers[0], splits) for splits in FA3_SPLITS]
    ours, *theirs = race(case.name, [plugin(layers[0]), *peers], layers, layers[0].q, rounds)
    return Row(case.name.split()[0], case.name, "us", ours, min(theirs))


def main() -> None:
    args = parse_arguments(__doc__, "kernels")
    Report(args.name, "FA3", start_on_hopper(), [measure(case) for case in CASES]).write(args.out)


if __name__ == "__main__":
    main()
