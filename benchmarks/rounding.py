"""Fused FP8 output quantisation beside a separate kernel: `python -m benchmarks.rounding`."""

from typing import cast
from unittest import mock

import torch

from benchmarks.kernels import Case, make_layers
from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops.attention.samples import PagedBatch
from vllm_plugin.ops.matmul import fused_quant
from vllm_plugin.ops.matmul.activation_quant import empty_quantised
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.mla_values import quantise_latent_values
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.shapes import FP8

HIDDEN, INTERMEDIATE = 4096, 12_288  # Qwen3-8B's
FORMATS, ROWS = ("FP8 in blocks", "FP8 by channel"), (64, 512, 8192)
ATTENTION = [
    Case(f"heads of {size}, {name}", requests, HIDDEN // size, size)
    for size in (64, 128, 256)
    for name, requests in (("decode 64 x 512", [(1, 512)] * 64), ("prefill 2,048", [(2048, 2048)]))
]
RANK, LATENT_HIDDEN = 512, {16: 2048, 128: 7168}  # by heads: DeepSeek-V2-Lite's and V3's
GATE = Epilogue(activation="silu", quantise=True)
Mlp = list[QuantisedWeight]


def fp8_weight(name: str, n: int, k: int) -> QuantisedWeight:
    return make_weight(name, (n, k), torch.bfloat16, "cuda")[0]


def measure_mlp(name: str, layers: list[Mlp], rows: int) -> Row:
    x, norm_weight = (
        torch.randn(size, device="cuda").bfloat16() for size in ((rows, HIDDEN), (HIDDEN,))
    )

    def fused(mlp: Mlp, _: torch.Tensor) -> torch.Tensor:
        # Also where the plugin would not choose it.
        with mock.patch.object(tiles, "fused_quant_tile", return_value=tiles.WIDE[rows > 64]):
            intermediate = matmul(x, mlp[0], GATE, InputNorm(norm_weight))
        assert not isinstance(intermediate, torch.Tensor)
        return cast(torch.Tensor, matmul(intermediate, mlp[1]))

    def apart(mlp: Mlp, _: torch.Tensor) -> torch.Tensor:
        intermediate = ops.quantised_linear(x, mlp[0], norm_weight=norm_weight, activation="silu")
        return ops.quantised_linear(intermediate, mlp[1])

    case = f"MLP, {name}, {rows:,} rows"
    return Row("", case, "us", *race(case, [fused, apart], layers, x, rounded_to=FP8))


def measure_attention(case: Case) -> Row:
    layers = [(batch, fp8_weight(FORMATS[0], HIDDEN, HIDDEN)) for batch in make_layers(case)]
    first = layers[0][0]
    options = {**first.bounds, "scale": first.scale, "plan": first.plan()}
    group = fused_quant.attention_scale_group(case.head_size, case.heads // first.shape().kv_heads)
    assert group is not None

    def fused(layer: tuple[PagedBatch, QuantisedWeight], _: torch.Tensor) -> torch.Tensor:
        out = empty_quantised(first.q, len(first.q), HIDDEN, group)
        codes = out.by_head(case.heads)
        ops.paged_attention(*layer[0].tensors, **options, out=codes, out_scales=out.scales)
        return cast(torch.Tensor, matmul(out, layer[1]))

    def apart(layer: tuple[PagedBatch, QuantisedWeight], _: torch.Tensor) -> torch.Tensor:
        out = ops.paged_attention(*layer[0].tensors, **options)
        return ops.quantised_linear(out.flatten(1), layer[1])

    return Row(
        "", case.name, "us", *race(case.name, [fused, apart], layers, first.q, rounded_to=FP8)
    )


def measure_latents(heads: int, rows: int) -> Row:
    hidden, k = LATENT_HIDDEN[heads], heads * CHUNK
    latents = torch.randn(rows, heads, RANK, device="cuda").bfloat16()
    layers = [
        (latents.new_empty(heads, CHUNK, RANK).normal_().mT, fp8_weight(FORMATS[0], hidden, k))
        for _ in range(count_layers((hidden + 2 * RANK) * k))
    ]

    def fused(layer: tuple[torch.Tensor, QuantisedWeight], _: torch.Tensor) -> torch.Tensor:
        out = empty_quantised(latents, rows, k)
        quantise_latent_values(latents, layer[0], out.codes, out.scales)
        return cast(torch.Tensor, matmul(out, layer[1]))

    def apart(layer: tuple[torch.Tensor, QuantisedWeight], _: torch.Tensor) -> torch.Tensor:
        values = latents.new_empty(rows, heads, CHUNK)
        torch.bmm(latents.transpose(0, 1), layer[0], out=values.transpose(0, 1))
        return ops.quantised_linear(values.flatten(1), layer[1])

    case = f"MLA's values, {heads} heads, {rows} rows"
    return Row("", case, "us", *race(case, [fused, apart], layers, latents, rounded_to=FP8))


def main() -> None:
    args, setup, rows = parse_arguments(__doc__, "rounding"), start_on_hopper(), []
    for name in FORMATS:
        layers = [
            [fp8_weight(name, 2 * INTERMEDIATE, HIDDEN), fp8_weight(name, HIDDEN, INTERMEDIATE)]
            for _ in range(count_layers(3 * HIDDEN * INTERMEDIATE))
        ]
        rows += [measure_mlp(name, layers, count) for count in ROWS]
    rows += map(measure_attention, ATTENTION)
    rows += [measure_latents(heads, count) for heads in LATENT_HIDDEN for count in (64, 256)]
    Report(args.name, "Apart", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
