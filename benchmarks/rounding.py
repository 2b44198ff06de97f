"""An FP8 MLP that rounds in its gate, and one that does apart: `python -m benchmarks.rounding`."""

from unittest import mock

import torch

from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops.products.linear import InputNorm
from vllm_plugin.ops.quantised import chaining
from vllm_plugin.ops.quantised.hopper import tiles
from vllm_plugin.ops.quantised.samples import make_weight
from vllm_plugin.ops.quantised.weights import QuantisedWeight
from vllm_plugin.ops.shapes import FP8

OUTER, INNER = 4096, 12_288  # Qwen3-8B's
FORMATS, ROWS = ("FP8 in blocks", "FP8 by channel"), (64, 512, 8192)
Mlp = list[QuantisedWeight]


def measure(name: str, layers: list[Mlp], rows: int) -> Row:
    x, gain = (torch.randn(size, device="cuda").bfloat16() for size in ((rows, OUTER), (OUTER,)))

    def fused(mlp: Mlp, _: torch.Tensor) -> torch.Tensor:
        # Also where the plugin would not choose it.
        with mock.patch.object(tiles, "rounding_tile", return_value=tiles.WIDE[rows > 64]):
            inner = chaining.gate_and_round(x, mlp[0], None, "silu", InputNorm(gain))
        assert inner is not None
        return chaining.project_rounded(inner, mlp[1])

    def apart(mlp: Mlp, _: torch.Tensor) -> torch.Tensor:
        inner = ops.quantised_linear(x, mlp[0], norm_weight=gain, activation="silu")
        return ops.quantised_linear(inner, mlp[1])

    case = f"{name}, {rows:,} rows"
    return Row("", case, "us", *race(case, [fused, apart], layers, x, rounded_to=FP8))


def main() -> None:
    args, setup, rows = parse_arguments(__doc__, "rounding"), start_on_hopper(), []
    for name in FORMATS:
        sizes = (2 * INNER, OUTER), (OUTER, INNER)
        layers = [
            [make_weight(name, size, torch.bfloat16, "cuda")[0] for size in sizes]
            for _ in range(count_layers(3 * OUTER * INNER))
        ]
        rows += [measure(name, layers, count) for count in ROWS]
    Report(args.name, "Apart", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
