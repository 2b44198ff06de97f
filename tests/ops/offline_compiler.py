"""Compile the kernels that the real launchers would launch, for a GPU that is not there.

Only for a process without TRITON_INTERPRET. The ops are called on meta tensors, so Triton sees the
same argument types and alignments as in a real launch.
"""

import contextlib
import json
import sys
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.ops.wgmma_races import races_of
from vllm_plugin import ops
from vllm_plugin.ops import runtime
from vllm_plugin.ops.attention.packed import packed_attention, plan_packed_attention
from vllm_plugin.ops.limits import DeviceLimits, nvidia_limits
from vllm_plugin.ops.lora.samples import make_adapters, make_expert_adapters
from vllm_plugin.ops.matmul.activation_quant import quantise_activations
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.mla_values import quantise_latent_values
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.samples import EXPERT_VARIANTS, make_expert_variant
from vllm_plugin.ops.sampling.drafts import accept_drafts
from vllm_plugin.ops.sampling.rules import (
    BadWords,
    Grammars,
    Penalties,
    SamplingRules,
    TokenList,
    apply_rules,
)
from vllm_plugin.ops.shapes import FP8, ExpertsShape
from vllm_plugin.ops.step.block_tables import PinnedBlockTables
from vllm_plugin.ops.step.decode_state import DecodeState, begin_decode, end_decode
from vllm_plugin.ops.step.drafting import append_draft
from vllm_plugin.ops.step.rows import gather_rows, scatter_rows
from vllm_plugin.ops.tiles import ProductTile, TilePolicy
from vllm_plugin.ops.tuning.candidates import matmul_tiles

CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), nvidia_limits(80, 166_912, 108)),
    "sm_89": (GPUTarget("cuda", 89, 32), nvidia_limits(89, 101_376, 142)),
    "sm_90": (GPUTarget("cuda", 90, 32), nvidia_limits(90, 232_448, 132)),
    "sm_100": (GPUTarget("cuda", 100, 32), nvidia_limits(100, 232_448, 148)),
    "sm_120": (GPUTarget("cuda", 120, 32), nvidia_limits(120, 101_376, 170)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), DeviceLimits("gfx942", 65_536, 304)),
}


@contextlib.contextmanager
def compiling_for(chip, tiles=None):
    """Yields a list that collects the compiled kernel of every launch."""
    target, limits = CHIPS[chip]
    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = chip
    triton.runtime.driver.set_active(driver)
    compiled = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    runtime.configure(runtime.Runtime(replace(limits, device_type="meta"), tiles or TilePolicy()))
    try:
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            yield compiled
    finally:
        runtime.configure(None)


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_attention(layer, requests, tokens, max_query_len, stored=None, **options):
    heads, kv_heads, head_size, value_size, dtype = layer
    cache = meta(64, 16, kv_heads, head_size + value_size, dtype=stored or dtype)
    ops.paged_attention(
        meta(tokens, heads, head_size, dtype=dtype),
        *cache.split([head_size, value_size], dim=3),
        meta(requests, 3 * requests),
        meta(requests + 1),
        meta(requests),
        max_query_len=max_query_len,
        max_seq_len=1 << 17,
        scale=0.1,
        **options,
    )


def launch_packed_attention(sequences, tokens, size=72):
    """A vision encoder's heads, as views of one projection."""
    shape = ops.AttentionShape(16, 16, size, size, torch.bfloat16)
    plan = plan_packed_attention(meta(sequences + 1), shape, tokens)
    packed_attention(*meta(tokens, 3, 16, size, dtype=shape.dtype).unbind(1), plan, scale=0.1)


def launch_shared_prefixes(layer, requests):
    shape, lengths = ops.AttentionShape(*layer), (meta(requests + 1), meta(requests))
    workspace = ops.AttentionWorkspace(shape, "meta", max_tokens=64, max_requests=64, block_size=16)
    sharing = {"workspace": workspace, "block_table": meta(requests, 3 * requests)}
    bounds = {"num_tokens": requests, "max_query_len": 1, "max_seq_len": 1 << 17}
    plan = ops.plan_attention(*lengths, shape, **bounds, **sharing)
    launch_attention(layer, requests, requests, 1, plan=plan)


def launch_invariant_matmuls(rows):
    with runtime.using(replace(runtime.runtime_for("x", meta(1)), invariant=True)):
        launch_matmuls(rows)


def launch_latent_attention(heads, dtype, requests=5, tokens=300, max_query_len=200):
    """DeepSeek's sizes: absorbed, then expanded."""
    q, cache = meta(tokens, heads, 576, dtype=dtype), meta(64, 16, 1, 576, dtype=dtype)
    lengths = meta(requests, 3 * requests), meta(requests + 1), meta(requests)
    options = {"max_query_len": max_query_len, "max_seq_len": 1 << 17, "scale": 0.1}
    options |= {"q_rest": q[..., 512:], "k_rest": cache[..., 512:]}
    ops.paged_attention(q[..., :512], cache[..., :512], None, *lengths, **options)
    options |= {"log_sums": meta(tokens, heads, dtype=torch.float32), "causal": requests == 5}
    options["k_rest"] = options["k_rest"].expand(-1, -1, heads, -1)
    k, v = meta(64, 16, heads, 256, dtype=dtype).chunk(2, 3)
    ops.paged_attention(q[..., :128], k, v, *lengths, **options)


def launch_experts(tokens, dtype=torch.bfloat16):
    """DeepSeek-V3's routing over DeepSeek-V2-Lite's experts."""
    logits, x = meta(tokens, 64, dtype=torch.float32), meta(tokens, 2048, dtype=dtype)
    routing = {"scoring": "sigmoid", "bias": logits[0], "groups": 8, "top_groups": 4}
    topk = ops.route_experts(logits, 6, renormalize=True, **routing)
    w13, w2 = meta(64, 2816, 2048, dtype=dtype), meta(64, 2048, 1408, dtype=dtype)
    ops.fused_experts(x, w13, w2, *topk, expert_map=meta(64), add_to=x)


def launch_expert_variants(tokens):
    """At gpt-oss-20b's sizes, which are no multiple of a tile."""
    for model in EXPERT_VARIANTS:
        shape = ExpertsShape(32, 2880, 2880, 4, torch.bfloat16)
        inputs, options = make_expert_variant(model, shape, tokens, "meta")
        ops.fused_experts(*inputs, **options)


def launch_delta_net(requests, tokens, dtype=torch.bfloat16, drafts=0):
    """Qwen3.5's heads."""
    shape = ops.DeltaNetShape(16, 2, 128, 128, 4)
    sizes = {"max_tokens": 8192, "max_requests": 64, "drafts": drafts}
    workspace = ops.DeltaNetWorkspace(shape, dtype, "meta", **sizes)
    drafting = {"accepted": meta(requests), "has_drafts": meta(requests, dtype=torch.bool)}
    plan = ops.plan_delta_net(
        meta(requests + 1), meta(requests), meta(requests, 3 * requests), workspace,
        max_query_len=tokens - requests + 1, block_size=528, **(drafting if drafts else {}),
    )  # fmt: skip
    conv, per_head, norm = (meta(*size, dtype=dtype) for size in ([8192, 4], [32], [128]))
    ops.gated_delta_net(
        meta(tokens, 12_288, dtype=dtype), meta(tokens, 64, dtype=dtype),
        ops.DeltaNetWeights(conv, per_head.float(), per_head, norm),
        meta(9, 3 + drafts, 8192, dtype=dtype), meta(9, 32, 128, 128, dtype=torch.float32), plan,
    )  # fmt: skip


def launch_quantised(rows):
    """offline_quantised.py has the other formats and tiles."""
    fp8, _ = make_weight("FP8 by channel", (4096, 4096), torch.bfloat16, "meta")
    int4, _ = make_weight("INT4 in groups of 64", (4096, 4096), torch.bfloat16, "meta")
    x, chosen = meta(64 * rows, 4096, dtype=torch.bfloat16), runtime.runtime_for("x", meta(1))
    if chosen.limits.arch == "sm_90":  # the Gluon kernels
        ops.quantised_linear(x[:rows], fp8)
        ops.quantised_linear(x[: 2 + rows % 7], int4)
        w13, w2 = (make_weight("MXFP4", (4, n, 128), x.dtype, "meta")[0] for n in (256, 128))
        ops.quantised_experts(x[:, :128], w13, w2, x[:, :2], meta(len(x), 2))
    with runtime.using(replace(chosen, limits=replace(chosen.limits, tma=False))):
        ops.quantised_linear(x[:rows], fp8)
        ops.quantised_linear(x, int4)
    if chosen.limits.fp8:
        out = quantise_activations(x[:rows], 128)
        latents, weight = x.view(-1, 32, 512)[:rows], x.view(-1, 512, 128)[:32]
        quantise_latent_values(latents, weight, out.codes, out.scales)


def launch_quantising_kernels():
    """The heads, norms and activations that quantise to FP8 for the next matmul."""
    for layer, scales in (QWEN3, 32), (GEMMA, 16), (LAYERS[0], 16):
        launch_attention(layer, 5, 300, 200, out_scales=meta(300, scales, dtype=torch.float32))
    x = meta(300, 6144, dtype=torch.bfloat16)
    quantise_activations(x, 128, InputNorm(x[0]), norm_bias=x[0], unquantised=x)
    quantise_activations(meta(300, 24_576, dtype=x.dtype), 0, activation="gelu_tanh")


def launch_draft_ops(rows, width=4):
    """A step with drafts, whose requests have rules."""
    numbers, floats, index = (
        meta(rows),
        meta(rows, dtype=torch.float32),
        meta(rows, dtype=torch.int64),
    )
    lists, tokens = TokenList(numbers, meta(rows, 1024)), meta(rows * width, dtype=torch.int64)
    counts, token_ids = meta(rows, 151_936), meta(rows, 4096)
    rules = SamplingRules(
        lists, lists, meta(rows, 1024, dtype=torch.float32),
        Penalties(floats, floats, floats, meta(rows, 4748), counts),
        TokenList(numbers, meta(rows, 128)), numbers, numbers,
        BadWords(numbers, meta(rows, 129), lists.tokens), numbers, token_ids,
    )  # fmt: skip
    logits = meta(rows * width, 151_936, dtype=torch.bfloat16)
    apply_rules(logits, rules, Grammars(numbers, meta(rows, width, 4748)), index, tokens, tokens)
    drafts = meta(rows, width - 1, dtype=torch.int64)
    state = DecodeState(index, numbers, numbers, token_ids, meta(1), meta(3, rows), drafts)
    begin_decode(state, index, tokens, tokens, numbers)
    end_decode(state, index, accept_drafts(tokens, tokens, meta(rows + 1), width).tokens, counts)
    gather_rows(token_ids, index, token_ids)
    scatter_rows(drafts, index, drafts)
    gather_rows(logits, numbers, logits[:rows])
    for draft in range(width - 1):
        for offsets in None, tokens:
            append_draft(state, index, index, draft, token_ids, 16, offsets)


def launch_step_ops(rows):
    floats, index = meta(rows, dtype=torch.float32), meta(rows, dtype=torch.int64)
    for dtype in torch.bfloat16, torch.float32:
        logits = meta(rows, 151_936, dtype=dtype)
        ops.sample(logits, floats, meta(rows), floats, index, index, min_p=floats, slots=index)
        ops.log_probabilities(logits, meta(rows, rows, dtype=torch.int64))
    state = DecodeState(index, meta(rows), meta(rows), meta(rows, rows), meta(1), meta(3, rows))
    begin_decode(state, index, index, index, meta(rows))
    end_decode(state, index, index)
    launch_draft_ops(rows)
    sizes = {"max_requests": 300, "max_tokens": 8192, "steps_in_flight": 2}
    tables = PinnedBlockTables([16, 64], [512, 128], **sizes, pin=lambda size: (None, meta(*size)))
    tables.gather(index, meta(rows + 1), meta(rows), rows)


class LargestProducts(TilePolicy):
    """Of the tiles that `tune` would try, the one that holds the most."""

    def product(self, shape, rows, limits):
        tiles = matmul_tiles(shape, rows, limits)
        sizes = {t: (t.columns + rows) * t.depth * max(t.stages - 1, 1) for t in tiles}
        return max(sizes, key=sizes.get, default=None)  # None of the widest fits 64 KiB.


def launch_matmuls(rows):
    x, weight = (meta(size, 4096, dtype=torch.bfloat16) for size in (rows, 8192))
    ops.linear(x, weight, norm_weight=x[0], activation="silu", settled_weight=True)
    ops.linear(x, weight[:4096], x[0], add_to=x)
    ops.gated_linear(x[:, :256], x[:, 256:512], weight[:, :256], "gelu_tanh")


def launch_split_k(rows):
    x, weight = (meta(size, 4096, dtype=torch.bfloat16) for size in (rows, 2048))
    tile = ProductTile(64, 64, 64, warps=4, stages=3, prefetch=256, splits=3)
    with mock.patch.object(LargestProducts, "product", return_value=tile):
        ops.linear(x, weight, weight[0, :2048], add_to=meta(rows, 2048, dtype=x.dtype))


def launch_range_copies(count):
    for size in 64, 7:
        ranges = torch.full((count,), size)
        ops.copy_ranges(ranges, ranges, ranges, torch.device("meta"))


def launch_lora(rows, rank=16, dtype=torch.bfloat16):
    """Qwen3-8B's gate and up, and its q, k and v."""
    x, weight = (meta(size, 4096, dtype=dtype) for size in (rows, 24_576))
    gated = make_adapters(x, [12_288] * 2, 4096, rank=rank)
    ops.lora_linear(x, weight, gated, norm_weight=x[0], activation="silu")
    if rows > 64:
        ops.lora_linear(x, weight[:6144], make_adapters(x, [4096, 1024, 1024], 4096, rank=rank))


def launch_expert_lora(tokens, rank=16, dtype=torch.bfloat16):
    """Qwen3-30B-A3B's experts."""
    x, topk = meta(tokens, 2048, dtype=dtype), meta(tokens, 8)
    w13, w2 = meta(128, 1536, 2048, dtype=dtype), meta(128, 2048, 768, dtype=dtype)
    adapters = make_expert_adapters(x, w2, [768, 768], rank=rank)
    ops.fused_experts(x, w13, w2, topk.float(), topk, adapters=adapters)


def launch_layer_ops(tokens, dtype):
    x, weight = meta(tokens, 8192, dtype=dtype), meta(8192, dtype=dtype)
    ops.rms_norm(x, weight, 1e-6, weight_offset=1.0)
    ops.add_rms_norm(x, x, weight, 1e-6)
    ops.silu_and_mul(x)
    ops.gelu_and_mul(x)
    ops.gelu_and_mul(x, approximate="tanh")
    q, k, v = meta(tokens, 48, 128, dtype=dtype).split([32, 8, 8], dim=1)
    caches = meta(64, 16, 8, 256, dtype=dtype).chunk(2, dim=3)
    index, table = meta(tokens, dtype=torch.int64), meta(99, 128, dtype=torch.float32)
    norms = {"q_weight": weight[:128], "k_weight": weight[:128]}
    ops.rms_norm(q, weight[:128], 1e-6)
    ops.write_kv_cache(k, v, *caches, index)
    ops.write_kv_cache(k, v, *(cache.to(FP8) for cache in caches), index)
    ops.rotary_embedding(index, q, k, table[:, :32], neox=False)
    ops.norm_rotate_and_cache(index, q, k, v, table, *caches, index, **norms)
    cache = meta(64, 16, 640, dtype=dtype)
    ops.write_latent_cache(index, q, x[:, :640], weight[:512], table, cache, index)
    ops.rms_norm_into(x, x, weight, 1e-6, scale=weight[:1])
    ops.gate_and_mul(k, v, "sigmoid")
    on_axes = {"axes": meta(64), "norm_values": True}
    ops.norm_rotate_and_cache(meta(3, tokens), q, k, v, table, *caches, index, **norms, **on_axes)
    ops.layer_norm(x, weight, weight, 1e-6)


QWEN3 = (32, 8, 128, 128, torch.bfloat16)
GEMMA = (16, 8, 256, 256, torch.bfloat16)
LAYERS = [
    (32, 8, 64, 64, torch.bfloat16),
    (48, 1, 128, 128, torch.float16),
    (16, 16, 192, 128, torch.bfloat16),
    (8, 1, 512, 512, torch.bfloat16),
    (32, 8, 128, 128, torch.float32),
    (8, 1, 512, 512, torch.float32),
]


def launch_variants():
    """Other head sizes, dtypes and features."""
    for layer in LAYERS:
        launch_attention(layer, 5, 300, 200)
    launch_attention(QWEN3, 5, 40, 8)
    launch_shared_prefixes(GEMMA, 5)
    launch_packed_attention(1, 1)
    for rows in 64, 256, 512, 8192:
        launch_invariant_matmuls(rows)
    for layer in GEMMA, LAYERS[0]:
        launch_attention(layer, 5, 300, 280, FP8, v_scale=meta(1, dtype=torch.float32))
    per_head = meta(32, dtype=torch.float32)
    features = {"window": 4096, "softcap": 30.0, "sinks": per_head, "alibi_slopes": per_head}
    launch_attention(QWEN3, 5, 300, 200, **features)
    launch_latent_attention(128, torch.bfloat16, max_query_len=1)
    launch_layer_ops(300, torch.float32)
    launch_delta_net(5, 300, torch.float32)
    launch_delta_net(5, 300, torch.float16, drafts=3)
    if runtime.runtime_for("x", per_head).limits.fp8:
        launch_quantising_kernels()
    for tokens in 1, 64, 8192:
        launch_expert_variants(tokens)
    for tokens, rows in (256, 12), (512, 20):
        launch_experts(tokens)
        launch_matmuls(rows)
    for rank, dtype in (1, torch.float16), (320, torch.bfloat16), (8, torch.float32):
        for rows in 1, 64, 300:
            launch_lora(rows, rank, dtype)
        launch_expert_lora(8192, rank, dtype)


def report(chip, with_variants):
    """The shared memory of every kernel, and how many kernels new batch sizes add."""
    with compiling_for(chip, LargestProducts()) as kernels:
        for layer in QWEN3, GEMMA:
            launch_attention(layer, 5, 300, 200)
        launch_attention(QWEN3, 5, 300, 280, FP8)
        launch_shared_prefixes(QWEN3, 5)
        launch_invariant_matmuls(5)
        launch_latent_attention(16, torch.bfloat16)
        launch_layer_ops(300, torch.bfloat16)
        launch_step_ops(300)
        launch_delta_net(5, 300)
        launch_quantised(40)
        for tokens, rows in (1, 1), (64, 5), (8192, 64):
            launch_experts(tokens)
            launch_matmuls(rows)
        for rows in 1, 5, 300:
            launch_lora(rows)
        launch_expert_lora(5)
        launch_split_k(40)
        launch_range_copies(5)
        if with_variants:
            launch_variants()
        warm = {kernel.hash for kernel in kernels}
        for size in 1, 3, 8, 16, 32:
            launch_split_k(size)
            launch_range_copies(size)
            launch_attention(QWEN3, size, size, 1)
            launch_attention(QWEN3, size, 64 * size, 64)
            launch_attention(QWEN3, size, 256 * size, 256, FP8)
            launch_shared_prefixes(QWEN3, size + 1)
            launch_layer_ops(size, torch.bfloat16)
            launch_step_ops(size)
            launch_delta_net(size, size * size)
            launch_quantised(32 + size)
            launch_lora(min(size, 8))
            launch_lora(65 * size)
            launch_expert_lora(size)
            launch_latent_attention(16, torch.bfloat16, size, size, 1)
            if with_variants:
                launch_packed_attention(size, size**3 + 16)
            if with_variants or size <= 8:
                launch_experts(size**2)
                launch_matmuls(size)
    return {
        "shared": [(kernel.name, kernel.metadata.shared) for kernel in kernels],
        "races": sorted(k.name for k in {k.hash: k for k in kernels}.values() if races_of(k)),
        "late": sorted(kernel.name for kernel in kernels if kernel.hash not in warm),
    }


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1], sys.argv[2] == "variants")))
