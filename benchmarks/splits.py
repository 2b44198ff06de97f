"""The chosen tile and split at heads of 192/128, beside the best of a sweep:
`python -m benchmarks.splits`."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.latent import expanded, plugin_prefill
from benchmarks.racing import race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin.ops import runtime
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import AttentionShape
from vllm_plugin.ops.tiles import AttentionTile, TilePolicy

QUERY_LENGTHS = (1, 16, 128, 1024, 8192)
CONTEXTS = (1024, 8192, 32_768, 131_072)


class _OneTile(TilePolicy):
    def __init__(self, tile: AttentionTile) -> None:
        self.tile = tile

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        return self.tile

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return self.tile


def _choices(shape: AttentionShape, query_len: int, limits: DeviceLimits) -> list[AttentionTile]:
    """List three tile sizes, each unsplit and with three split-KV settings.

    The smallest size is only tried for few queries.
    """
    small, large = TilePolicy().decode(shape, 1, limits), TilePolicy().prefill(shape, limits)
    medium = replace(large, rows=64, warps=4, hopper_keys=0)
    return [
        replace(tile, min_split=min_split, programs=factor * tile.programs)
        for tile in ((small, medium, large) if query_len <= 128 else (medium, large))
        for min_split, factor in ((1 << 29, 1), (128, 1), (512, 1), (tile.min_split, 2))
    ]


def measure(query_len: int, context: int) -> Row:
    batch, layers = expanded(query_len, context)
    chosen, contenders = runtime.make_runtime(torch.device("cuda")), [plugin_prefill(batch)]
    for tile in _choices(batch.shape(), query_len, chosen.limits):
        with runtime.using(replace(chosen, tiles=_OneTile(tile))):
            contenders.append(plugin_prefill(batch))  # A plan holds its tiles.
    name = f"{query_len:,} on {context:,}"
    run = partial(race, name, layers=layers, like=batch.q[..., :128].contiguous())
    # The card's clock rises after a slow choice, so the best two race again with no such neighbour.
    times = run(contenders[1:], rounds=2)
    finalists = [contenders[1 + index] for index in np.argsort(times)[:2]]
    times = run([contenders[0], *finalists], rounds=9)
    return Row("sweep", name, "us", times[0], min(times))


def main() -> None:
    args, setup = parse_arguments(__doc__, "splits"), start_on_hopper()
    rows = [measure(q, context) for context in CONTEXTS for q in QUERY_LENGTHS if q <= context]
    Report(args.name, "The best choice", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
