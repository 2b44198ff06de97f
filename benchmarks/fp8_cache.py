"""Attention on an FP8 cache beside the same on a bf16 one: `python -m benchmarks.fp8_cache`."""

from dataclasses import replace

import torch

from benchmarks.kernels import Case, decode_case, make_layers, plugin
from benchmarks.racing import race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin.ops.attention.samples import PagedBatch
from vllm_plugin.ops.shapes import FP8

CASES = [
    decode_case(16, 4096),
    decode_case(64, 1024),
    decode_case(4, 32_768),
    decode_case(64, 4096),
    decode_case(256, 2048),
    Case("decode 60 of 600 to 1,780", [(1, 600 + 20 * (37 * n % 60)) for n in range(60)]),
    Case("prefill 1 x 8,192", [(8192, 8192)]),
    Case("prefill 2,048 on 8,192, with 64 decodes on 2,048", [(1, 2048)] * 64 + [(2048, 8192)]),
]


def in_bf16(layer: PagedBatch) -> PagedBatch:
    """Upcast a layer's KV cache to bf16, keeping its layout."""
    cache = torch.cat([layer.k_cache.bfloat16(), layer.v_cache.bfloat16()], dim=3)
    k_cache, v_cache = cache.chunk(2, 3)
    return replace(layer, k_cache=k_cache, v_cache=v_cache)


def measure(case: Case) -> Row:
    layers = [(layer, in_bf16(layer)) for layer in make_layers(case, FP8)]
    attend_fp8, attend_bf16 = map(plugin, layers[0])
    contenders = [
        lambda pair, out: attend_fp8(pair[0], out),
        lambda pair, out: attend_bf16(pair[1], out),
    ]
    fp8, bf16 = race(case.name, contenders, layers, layers[0][0].q)
    return Row(case.name.split()[0], case.name, "us", fp8, bf16)


def main() -> None:
    args, setup = parse_arguments(__doc__, "fp8-cache"), start_on_hopper()
    Report(args.name, "bf16 cache", setup, [measure(case) for case in CASES]).write(args.out)


if __name__ == "__main__":
    main()
