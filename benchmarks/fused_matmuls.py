"""Gated matmuls above 64 rows, beside cuBLAS: `python -m benchmarks.fused_matmuls`."""

from functools import partial

import torch

from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops

N, K = 12_288, 4096  # Qwen3-8B's, after the gate
ROWS = (128, 512, 1024, 2048, 8192)


def measure(rows: int, device: torch.device) -> Row:
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    x = randn(rows, K)
    weights = [randn(2 * N, K) * K**-0.5 for _ in range(count_layers(4 * N * K))]

    def run(is_fused: bool, weight: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, weight, activation="silu", settled_weight=is_fused)

    case, contenders = f"{rows:,} rows", [partial(run, True), partial(run, False)]
    replays = 256_000 // rows  # about a quarter of a second
    times = race(case, contenders, weights, x.new_empty(rows, N), rounds=3, replays=replays)
    return Row("gate and up", case, "us", *times)


def main() -> None:
    args, setup = parse_arguments(__doc__, "fused-matmuls"), start_on_hopper()
    rows = [measure(count, torch.device("cuda")) for count in ROWS]
    Report(args.name, "cuBLAS", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
