"""Paged attention beside FlashAttention-3, on a Hopper GPU: `python -m benchmarks.kernels`."""

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks.report import Report, Row, describe_setup, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops.samples import PagedBatch, make_paged_batch
from vllm_plugin.ops.shapes import ceil_div

Attend = Callable[[PagedBatch, torch.Tensor], object]

# Layers take turns over this much cache, several times any L2, as a model's layers do.
CACHE_BYTES = 512 << 20
# vLLM passes 32 inside CUDA graphs and 0 (FA3's own choice) outside. The faster one counts.
FA3_SPLITS = (0, 32)


@dataclass(frozen=True)
class Case:
    name: str
    requests: list[tuple[int, int]]  # query length, sequence length
    heads: int = 32
    head_size: int = 128


def _decode(requests: int, length: int) -> Case:
    return Case(f"decode {requests} x {length:,}", [(1, length)] * requests)


CASES = [
    _decode(1, 1024),
    _decode(1, 32_768),
    _decode(8, 2048),
    _decode(16, 4096),
    _decode(64, 1024),
    _decode(256, 2048),
    Case("decode 63 x 256 with 1 x 65,536", [(1, 256)] * 63 + [(1, 65_536)]),
    Case("decode 8 x 4 draft tokens on 8,192", [(4, 8192)] * 8),
    Case("prefill 8 x 1,024", [(1024, 1024)] * 8),
    Case("prefill 1 x 8,192", [(8192, 8192)]),
    Case("prefill 2,048 on 8,192, with 64 decodes on 2,048", [(1, 2048)] * 64 + [(2048, 8192)]),
    Case("prefill 1 x 4,096, 16/8 heads of 256", [(4096, 4096)], heads=16, head_size=256),
    Case("prefill 1 x 8,192, heads of 64", [(8192, 8192)], head_size=64),
]


def make_layers(case: Case) -> list[PagedBatch]:
    first = make_paged_batch(
        case.requests, device="cuda", heads=case.heads, kv_heads=8, head_size=case.head_size
    )
    cache = torch.cat([first.k_cache, first.v_cache], dim=3).nan_to_num()
    copies = (cache.clone().chunk(2, 3) for _ in range(max(2, ceil_div(CACHE_BYTES, cache.nbytes))))
    return [replace(first, k_cache=k_cache, v_cache=v_cache) for k_cache, v_cache in copies]


def plugin(batch: PagedBatch) -> Attend:
    lengths = batch.query_start_loc, batch.seq_lens
    plan = ops.plan_attention(*lengths, batch.shape(), num_tokens=len(batch.q), **batch.bounds)
    return lambda layer, out: ops.paged_attention(
        *layer.tensors, **layer.bounds, scale=layer.scale, plan=plan, out=out
    )


def flash_attention_3(batch: PagedBatch, splits: int) -> Attend:
    os.environ["VLLM_TRITON_TARGET"] = "off"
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


def race(
    contenders: Sequence[Attend], layers: list[PagedBatch], rounds: int = 15
) -> tuple[list[float], list[torch.Tensor]]:
    """Each contender's median microseconds a layer, by graph replays in turn, and its result."""
    graphs, outputs = [], []
    for attend in contenders:
        out = torch.full_like(layers[0].q, torch.nan)
        attend(layers[0], out)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for layer in layers:
                attend(layer, out)
        out.fill_(torch.nan)
        graphs.append(graph)
        outputs.append(out)

    times: list[list[float]] = [[] for _ in graphs]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(rounds):
        for graph, samples in zip(graphs, times, strict=True):
            graph.replay()  # keeps the GPU busy while the timed one is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(1000 * start.elapsed_time(end) / len(layers))
    return [statistics.median(samples) for samples in times], outputs


def disagreement(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest difference of a head's output, by its norm."""
    return float(((a.float() - b.float()).norm(dim=-1) / b.float().norm(dim=-1)).max())


def measure(case: Case) -> Row:
    layers = make_layers(case)
    peers = [flash_attention_3(layers[0], splits) for splits in FA3_SPLITS]
    (ours, *theirs), (result, *expected) = race([plugin(layers[0]), *peers], layers)
    for peer_result in expected:
        difference = disagreement(result, peer_result)
        if not difference <= 2 * torch.finfo(result.dtype).eps:  # each may be off by one
            raise SystemExit(f"{case.name}: the results differ by {difference:.2e}")
    return Row(case.name.split()[0], case.name, "us", round(ours, 2), round(min(theirs), 2))


def main() -> None:
    args = parse_arguments(__doc__, "kernels")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        raise SystemExit("FlashAttention-3 needs a Hopper GPU (H100 or H200)")
    torch.manual_seed(0)
    setup = describe_setup(torch.cuda.get_device_name())
    Report(args.name, "FA3", setup, [measure(case) for case in CASES]).write(args.out)


if __name__ == "__main__":
    main()
