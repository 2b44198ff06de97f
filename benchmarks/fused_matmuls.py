"""Matmuls of 128 to 2,048 rows, fused, beside cuBLAS: `python -m benchmarks.fused_matmuls`.

The fused kernel is the batch-invariant one, which holds the gate and the residual at any size.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops import runtime


class Matmul(NamedTuple):
    n: int  # of the result
    k: int
    activation: str | None = None
    adds: bool = False  # to the residual


QWEN3_8B = {
    "QKV": Matmul(6144, 4096),
    "output": Matmul(4096, 4096, adds=True),
    "gate and up": Matmul(12_288, 4096, "silu"),
    "down": Matmul(4096, 12_288, adds=True),
}
ROWS = (128, 256, 384, 512, 1024, 2048)


def measure(name: str, matmul: Matmul, rows: int, device: torch.device) -> Row:
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, size = randn(rows, matmul.k), ((2 if matmul.activation else 1) * matmul.n, matmul.k)
    weights = [randn(size) * matmul.k**-0.5 for _ in range(count_layers(2 * size[0] * size[1]))]
    usual = runtime.make_runtime(device)

    def run(is_fused: bool, weight: torch.Tensor, out: torch.Tensor) -> Any:
        with runtime.using(replace(usual, invariant=is_fused)):
            residual = out.zero_() if matmul.adds else None
            return ops.linear(x, weight, activation=matmul.activation, add_to=residual)

    case = f"{name}, {rows:,} rows"
    contenders = [partial(run, True), partial(run, False)]
    fused, separate = race(case, contenders, weights, x.new_empty(rows, matmul.n))
    return Row(name, case, "us", fused, separate)


def main() -> None:
    args, setup = parse_arguments(__doc__, "fused_matmuls"), start_on_hopper()
    device = torch.device("cuda")
    rows = [measure(name, each, m, device) for name, each in QWEN3_8B.items() for m in ROWS]
    Report(args.name, "cuBLAS", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
