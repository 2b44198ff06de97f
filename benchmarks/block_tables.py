"""Pinned block tables beside vLLM's staged writes: `python -m benchmarks.block_tables`."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.report import Report, Row, describe_setup, parse_arguments
from vllm_plugin.targets.selection import start_kernels

BLOCK_SIZE = 64
STEPS = 2 * BLOCK_SIZE  # so each request gains two blocks
CASES = [(1, 1024), (1, 131_072), (64, 1024), (64, 32_768), (1024, 1024), (1024, 131_072)]


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def time_tables(
    tables: Any, prepare: Callable[..., object], requests: int, length: int, device: torch.device
) -> tuple[float, float]:
    """Return the microseconds to admit the requests and for a decode step, host plus device."""
    ids = itertools.count(1)
    # Their lengths are spread over a block, so new blocks come a few a step.
    lengths = [length - STEPS - req_idx % BLOCK_SIZE for req_idx in range(requests)]
    admitted = [[next(ids) for _ in range(0, each, BLOCK_SIZE)] for each in lengths]
    steps = torch.tensor(lengths, device=device) + torch.arange(STEPS + 1, device=device)[:, None]
    inputs = list(zip(steps.int(), steps - 1, strict=True))  # sequence lengths, and positions
    growing = [
        [s for s, n in enumerate(lengths) if (n + step) % BLOCK_SIZE == 0] for step in range(STEPS)
    ]

    _synchronise(device)
    start = time.perf_counter()
    for req_idx, blocks in enumerate(admitted):
        tables.append_block_ids(req_idx, (blocks,), overwrite=True)
    tables.apply_staged_writes()
    prepare(*inputs[0])
    _synchronise(device)
    middle = time.perf_counter()
    for req_indices, step in zip(growing, inputs[1:], strict=True):
        for req_idx in req_indices:
            tables.append_block_ids(req_idx, ([next(ids)],), overwrite=False)
        tables.apply_staged_writes()
        prepare(*step)
        _synchronise(device)  # vLLM's buffers rotate among few steps
    return 1e6 * (middle - start), 1e6 * (time.perf_counter() - middle) / STEPS


def measure(requests: int, length: int, device: torch.device) -> list[Row]:
    from vllm.v1.worker.gpu.block_table import BlockTables

    from vllm_plugin.worker.block_tables import TritonBlockTables

    theirs = BlockTables([BLOCK_SIZE], requests, requests, [length // BLOCK_SIZE], device)
    ours = TritonBlockTables(theirs, steps_in_flight=2)
    req_indices = torch.arange(requests, device=device)
    starts = torch.arange(requests + 1, dtype=torch.int32, device=device)

    def our_step(seq_lens: torch.Tensor, _: torch.Tensor) -> None:
        ours.pinned.gather(req_indices, starts, seq_lens, requests)

    def their_step(_: torch.Tensor, positions: torch.Tensor) -> None:
        theirs.gather_block_tables(req_indices, requests)
        theirs.compute_slot_mappings(req_indices, starts, positions, requests)

    times = []
    for tables, step in (ours, our_step), (theirs, their_step):
        time_tables(tables, step, requests, length, device)  # compiles
        times.append(time_tables(tables, step, requests, length, device))
    results = [(each.input_block_tables[0], each.slot_mappings) for each in (ours, theirs)]
    if not all(map(torch.equal, *results)):
        raise SystemExit(f"{requests} x {length}: the tables differ.")
    return [
        Row(part, f"{part} {requests:,} x {length:,}", "us", round(our, 1), round(their, 1))
        for part, our, their in zip(("admit", "step"), *times, strict=True)
    ]


def main() -> None:
    args = parse_arguments(__doc__, "block-tables")
    target, device = start_kernels()
    from vllm_plugin.compat.patches import GPU_PATCHES, apply_patches

    apply_patches(GPU_PATCHES)
    rows = sorted((row for case in CASES for row in measure(*case, device)), key=lambda r: r.group)
    Report(args.name, "vLLM's", describe_setup(target.card(device)), rows).write(args.out)


if __name__ == "__main__":
    main()
