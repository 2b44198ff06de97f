"""Checks of every public op against its float64 reference, for `vllm-plugin conformance`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention.samples import assert_attention_close, make_paged_batch, share_blocks
from vllm_plugin.ops.linear_attention.samples import check_step
from vllm_plugin.ops.lora import samples as lora
from vllm_plugin.ops.matmul import samples as quantised
from vllm_plugin.ops.samples import (
    EXPERT_VARIANTS,
    assert_experts_close,
    assert_matmul_close,
    assert_rounded,
    make_cos_sin_cache,
    make_expert_variant,
    make_experts,
)
from vllm_plugin.ops.shapes import FLOAT_DTYPES, FP8, ExpertsShape

# (query length, sequence length): decode, split decode, drafts, a prompt, a chunk, and padding.
_REQUESTS = [(1, 17), (1, 2500), (4, 300), (150, 150), (40, 1300), (0, 0)]


class Checks:
    """The checks for one dtype. Each method raises AssertionError if its op is wrong."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def rms_norm(self) -> None:
        for x, offset in (self.randn(7, 4096), 0.0), (200 * self.randn(5, 9, 80)[:, 2:6], 1.0):
            weight = self.randn(x.shape[-1])
            expected = reference.rms_norm(x, weight, 1e-2, weight_offset=offset)
            assert_rounded(ops.rms_norm(x, weight, 1e-2, weight_offset=offset), expected)

    def add_rms_norm(self) -> None:
        x, residual, weight = self.randn(7, 576), self.randn(7, 576), self.randn(576)
        out, total = ops.add_rms_norm(x, residual, weight, 1e-6)
        assert_rounded(total, x.double() + residual)
        assert_rounded(out, reference.rms_norm(x.double() + residual, weight, 1e-6))

    def rms_norm_into(self) -> None:
        x, residual, weight = self.randn(7, 576), self.randn(7, 576), self.randn(576)
        expected = residual + reference.rms_norm(x, weight, 1e-6, weight_offset=1.0)
        ops.rms_norm_into(residual, x, weight, 1e-6, weight_offset=1.0)
        assert_rounded(residual, expected)
        expected = (residual + reference.rms_norm(x, weight, 1e-6)) * weight[0]
        ops.rms_norm_into(residual, x, weight, 1e-6, scale=weight[:1])
        assert_rounded(residual, expected)

    def layer_norm(self) -> None:
        arguments = self.randn(7, 576) + 2, self.randn(576), self.randn(576), 1e-2
        assert_rounded(ops.layer_norm(*arguments), reference.layer_norm(*arguments))

    def gated(self, name: str, **options: str) -> None:
        for x in 2 * self.randn(7, 3000), self.randn(2, 3, 300)[..., 20:148]:
            expected = getattr(reference, name)(x, **options)
            assert_rounded(getattr(ops, name)(x, **options), expected)

    def gate_and_mul(self) -> None:
        heads, rows = 3 * self.randn(5, 6, 80), 3 * self.randn(7, 4000)
        for gate, x, activation in (
            (heads[:, 1::2], self.randn(5, 3, 80), "sigmoid"),
            (self.randn(7, 1100), rows[:, 16:1116], "gelu_tanh"),
        ):
            expected = reference.gate_and_mul(gate, x, activation)
            assert_rounded(ops.gate_and_mul(gate, x, activation), expected)

    def rotary_embedding(self) -> None:
        positions = torch.randint(100, (19,), device=self.device)
        for neox, rotary_dim in (True, 96), (False, 24):
            qk, table = self.randn(19, 7, 96), make_cos_sin_cache(100, rotary_dim, self.device)
            expected = reference.rotate(positions, qk, table, neox=neox)
            ops.rotary_embedding(positions, qk[:, :5], qk[:, 5:], table, neox=neox)
            assert_rounded(qk, expected)

    def cache_write(self, fused: bool) -> None:
        q, k, v = self.randn(4, 9, 128).split_with_sizes([5, 2, 2], 1)
        cache, slots = self.randn(3, 16, 2, 256), torch.tensor([47, -1, 5, 16], device=self.device)
        expected_cache, caches = cache.clone(), (cache[..., :128], cache[..., 128:])
        if fused:
            at, table, weight = (
                slots.abs(),
                make_cos_sin_cache(48, 128, self.device),
                self.randn(128),
            )
            expected = reference.rms_norm(torch.cat([q, k], 1), weight, 1e-6)
            ops.norm_rotate_and_cache(
                at, q, k, v, table, *caches, slots, q_weight=weight, k_weight=weight
            )
            assert_rounded(torch.cat([q, k], 1), reference.rotate(at, expected, table))
        else:
            ops.write_kv_cache(k, v, *caches, slots)
        expected_cache.flatten(0, 1)[slots[slots >= 0]] = torch.cat([k, v], 2)[slots >= 0]
        torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0)

    def cache_write_with_options(self) -> None:
        """Check M-RoPE and normalised values, and then a layer without keys of its own."""
        positions, axes = (
            torch.randint(*n, device=self.device) for n in ((48, (3, 4)), (3, (12,)))
        )
        table, weight = make_cos_sin_cache(48, 24, self.device), self.randn(80)
        own_rows = table[positions[axes.repeat(2)].T, torch.arange(24, device=self.device)]
        slots, norms = torch.arange(4, device=self.device), {"q_weight": weight, "k_weight": weight}
        options: dict[str, Any] = norms | {"axes": axes, "norm_values": True}
        for kv_heads in 2, 0:
            qkv, cache = self.randn(4, 5 + 2 * kv_heads, 80), self.randn(1, 16, kv_heads, 160)
            q, k, v = qkv.split_with_sizes([5, kv_heads, kv_heads], 1)
            qk = reference.rotate(
                slots, reference.rms_norm(torch.cat([q, k], 1), weight, 1e-6), own_rows
            )
            ops.norm_rotate_and_cache(
                positions, q, k, v, table, cache[..., :80], cache[..., 80:], slots, **options
            )
            assert_rounded(q, qk[:, :5])
            if kv_heads:
                expected = torch.cat([qk[:, 5:], reference.rms_norm(v, None, 1e-6)], 2)
                assert_rounded(cache[0, :4], expected)

    def attention(self, features: bool = False, **layer: Any) -> None:
        batch = make_paged_batch(
            _REQUESTS, device=self.device, dtype=self.dtype, padding_tokens=3, **layer
        )
        options: dict[str, Any] = {"scale": batch.scale}
        if features:
            slopes = 2.0 ** -torch.arange(4, 8, device=self.device)
            options |= {
                "window": 200,
                "softcap": 2.0,
                "sinks": self.randn(4),
                "alibi_slopes": slopes,
            }
        out = ops.paged_attention(*batch.tensors, **(batch.bounds | options))
        assert_attention_close(out, reference.paged_attention(*batch.tensors, **options))

    def fp8_cache(self) -> None:
        """Write an FP8 cache with one kernel, and attend to it with another."""
        batch = make_paged_batch(_REQUESTS[:4], device=self.device, dtype=self.dtype, head_size=128)
        q, k, v, *lengths = batch.tensors
        stored = [torch.zeros_like(cache, dtype=FP8) for cache in (k, v)]
        slots = torch.arange(k.shape[0] * k.shape[1], device=self.device)
        scales: dict[str, Any] = {"k_scale": 0.5, "v_scale": 0.125}
        ops.write_kv_cache(k.flatten(0, 1), v.flatten(0, 1), stored[0], stored[1], slots, **scales)
        options: dict[str, Any] = batch.bounds | scales | {"scale": batch.scale}
        out = ops.paged_attention(q, stored[0], stored[1], *lengths, **options)
        k, v = ((x.float() / scale).to(FP8).double() * scale for x, scale in ((k, 0.5), (v, 0.125)))
        assert_attention_close(out, reference.paged_attention(q, k, v, *lengths, scale=batch.scale))

    def write_latent_cache(self) -> None:
        q, latent, weight = self.randn(4, 3, 64), self.randn(4, 576), self.randn(512)
        cache, slots = self.randn(3, 16, 576), torch.tensor([47, 3, 5, 16], device=self.device)
        table = make_cos_sin_cache(48, 64, self.device)
        rotated = reference.rotate(
            slots, torch.cat([q, latent[:, None, 512:]], 1), table, neox=False
        )
        rows = torch.cat([reference.rms_norm(latent[:, :512], weight, 1e-6), rotated[:, -1]], 1)
        ops.write_latent_cache(slots, q, latent, weight, table, cache, slots)
        assert_rounded(q, rotated[:, :-1])
        assert_rounded(cache.flatten(0, 1)[slots], rows)

    def shared_prefixes(self) -> None:
        requests = [(1, 300), (1, 70), (1, 270), (9, 280), (1, 257)]
        batch = make_paged_batch(requests, device=self.device, dtype=self.dtype)
        share_blocks(batch, [0, 2, 3, 4], 256)
        plan = batch.cascade_plan()
        out = ops.paged_attention(*batch.tensors, **batch.bounds, scale=batch.scale, plan=plan)
        assert_attention_close(out, reference.paged_attention(*batch.tensors, scale=batch.scale))

    def latent_attention(self) -> None:
        sizes: dict[str, Any] = {"heads": 16, "kv_heads": 1, "head_size": 576, "value_size": 16}
        batch = make_paged_batch(_REQUESTS[:3], device=self.device, dtype=self.dtype, **sizes)
        q, cache, _, *lengths = batch.tensors
        options: dict[str, Any] = {
            "q_rest": q[..., 512:],
            "k_rest": cache[..., 512:],
            "scale": 0.05,
        }
        latents = cache[..., :512]
        out = ops.paged_attention(q[..., :512], latents, None, *lengths, **(batch.bounds | options))
        expected = reference.paged_attention(q, cache, latents, *lengths, scale=0.05)
        assert_attention_close(out, expected)

    def gated_delta_net(self) -> None:
        requests = [(1, 17), (1, 49), (2, 30), (150, 150), (40, 130), (0, 0)]
        for shape in ops.DeltaNetShape(1, 2, 128, 128, 4), ops.DeltaNetShape(2, 2, 32, 24, 4, True):
            check_step(shape, requests, self.dtype, self.device)

    def route_experts(self) -> None:
        logits = self.randn(9, 96)
        biased = {
            "scoring": "sigmoid",
            "bias": self.randn(96).float(),
            "groups": 8,
            "top_groups": 3,
        }
        options: dict[str, Any]
        for options in {"renormalize": False}, {"renormalize": True, "scale": 2.5, **biased}:
            weights, ids = ops.route_experts(logits, 6, **options)
            expected_weights, expected_ids = reference.route_experts(logits, 6, **options)
            torch.testing.assert_close(ids.long(), expected_ids)
            assert_rounded(weights, expected_weights)
        scales = self.randn(96)
        weights, ids = ops.route_experts(
            logits, 6, renormalize=True, logit_scale=0.25, expert_scales=scales
        )
        expected_weights, expected_ids = reference.route_experts(logits / 4, 6, renormalize=True)
        torch.testing.assert_close(ids.long(), expected_ids)
        assert_rounded(weights, expected_weights * scales[expected_ids])
        weights, ids = ops.route_experts(
            logits[:, :95], 4, renormalize=True, shared_logits=logits[:, 95:]
        )
        expected_weights, expected_ids = reference.route_experts(
            logits[:, :95], 4, renormalize=True
        )
        torch.testing.assert_close(
            ids.long(), torch.nn.functional.pad(expected_ids, (0, 1), value=95)
        )
        assert_rounded(weights, torch.cat([expected_weights, logits[:, 95:].double().sigmoid()], 1))

    def fused_experts(self) -> None:
        for tokens in 1, 9, 40, 100, 400:  # one for each tile
            inputs = make_experts(ExpertsShape(8, 320, 176, 3, self.dtype), tokens, self.device)
            assert_experts_close(ops.fused_experts(*inputs), reference.fused_experts(*inputs))

    def expert_variants(self) -> None:
        shape = ExpertsShape(4, 160, 80, 2, self.dtype)
        for model in EXPERT_VARIANTS:
            for tokens in 1, 40:
                inputs, options = make_expert_variant(model, shape, tokens, self.device)
                expected = reference.fused_experts(*inputs, **options)
                assert_experts_close(ops.fused_experts(*inputs, **options), expected)

    def linear(self) -> None:
        """Check a real model's sizes, where a table has tiles. The interpreter uses torch."""
        k = 2048 if self.device.type == "cuda" else 96
        weight, norm_weight = self.randn(2 * k, k) * k**-0.5, self.randn(k)
        for rows in 1, 7, 16, 20, 64, 100:
            x = self.randn(rows, k)
            variants: list[dict[str, Any]] = [
                {"norm_weight": norm_weight, "bias": self.randn(2 * k)},
                {"norm_weight": norm_weight, "activation": "silu"},
                {"add_to": self.randn(rows, 2 * k)},
            ]
            for options in variants:
                expected = reference.linear(x, weight, **options)
                out = ops.linear(x, weight, **options)
                assert_matmul_close(out, expected, gated="activation" in options)

    def sample(self) -> None:
        rows = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 1, 0), (1, 0, 0.3, 0), (2, 50, 0.8, 0.1)] * 2
        temperature, top_k, top_p, min_p = torch.tensor(rows, device=self.device).T.contiguous()
        seeds = torch.randint(1 << 62, (len(rows),), device=self.device)
        arguments = (
            self.randn(len(rows), 9000),
            temperature,
            top_k.int(),
            top_p,
            seeds,
            seeds % 99,
        )
        expected = reference.sample(*arguments, min_p=min_p)
        torch.testing.assert_close(ops.sample(*arguments, min_p=min_p), expected)

    def log_probabilities(self) -> None:
        logits, tokens = 3 * self.randn(3, 9000), torch.randint(9000, (3, 5), device=self.device)
        values, ranks = ops.log_probabilities(logits, tokens)
        assert_rounded(values, logits.double().log_softmax(1).gather(1, tokens))
        torch.testing.assert_close(ranks, (logits >= logits.gather(1, tokens[:, :1])).sum(1))

    def by_name(self) -> dict[str, Callable[[], None]]:
        attention = self.attention
        return {
            "rms_norm": self.rms_norm,
            "add_rms_norm": self.add_rms_norm,
            "rms_norm_into": self.rms_norm_into,
            "layer_norm": self.layer_norm,
            "gelu": partial(self.gated, "gelu", approximate="tanh"),
            "silu_and_mul": partial(self.gated, "silu_and_mul"),
            "gelu_and_mul": partial(self.gated, "gelu_and_mul"),
            "gelu_and_mul, tanh": partial(self.gated, "gelu_and_mul", approximate="tanh"),
            "gate_and_mul": self.gate_and_mul,
            "rotary_embedding": self.rotary_embedding,
            "write_kv_cache": partial(self.cache_write, fused=False),
            "norm_rotate_and_cache": partial(self.cache_write, fused=True),
            "norm_rotate_and_cache, M-RoPE, normalised values": self.cache_write_with_options,
            "write_latent_cache": self.write_latent_cache,
            "linear": self.linear,
            "route_experts": self.route_experts,
            "fused_experts": self.fused_experts,
            "fused_experts, biases, weights on the input, no gate": self.expert_variants,
            "quantised_linear": partial(quantised.check_linear, self.device, self.dtype),
            "quantised_experts": partial(quantised.check_experts, self.device, self.dtype),
            "lora_linear": partial(lora.check_linear, self.device, self.dtype),
            "add_lora": partial(lora.check_add, self.device, self.dtype),
            "fused_experts, adapters": partial(lora.check_experts, self.device, self.dtype),
            "gated_delta_net": self.gated_delta_net,
            "sample": self.sample,
            "log_probabilities": self.log_probabilities,
            "paged_attention, heads of 128": partial(attention, heads=8, head_size=128),
            "paged_attention, 5/1 heads of 80, blocks of 48": partial(
                attention, heads=5, kv_heads=1, head_size=80, block_size=48
            ),
            "paged_attention, heads of 192/128, blocks of 64": partial(
                attention, head_size=192, value_size=128, block_size=64
            ),
            "paged_attention, heads of 512": partial(attention, kv_heads=1, head_size=512),
            "paged_attention, window, soft-cap, sinks, ALiBi": partial(attention, features=True),
            "paged_attention, latents of 512 + 64": self.latent_attention,
            "paged_attention, FP8 cache": self.fp8_cache,
            "paged_attention, shared prefixes": self.shared_prefixes,
        }


def run_checks(device: torch.device) -> Iterator[tuple[str, Exception | None]]:
    """Run every check, and yield its name and its failure if any."""
    for dtype in FLOAT_DTYPES:
        for name, check in Checks(device, dtype).by_name().items():
            failure = None
            try:
                torch.manual_seed(0)
                check()
            except Exception as error:
                failure = error
            yield f"{name} ({str(dtype).removeprefix('torch.')})", failure
