from dataclasses import replace

import pytest
import torch

from tests.support import DEVICE, ON_GPU
from vllm_plugin.ops import runtime
from vllm_plugin.ops.tiles import MergeTile, RowTile, TilePolicy


@pytest.fixture(autouse=True)
def fresh_memory_is_poisoned(monkeypatch):
    """Fill fresh memory with NaN, to expose what a kernel fails to write or reads too early."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if 0 < tensor.numel() < 1 << 28:
                tensor.fill_(
                    torch.nan
                    if tensor.is_floating_point()
                    else 127
                    if tensor.dtype == torch.int8
                    else 1 << 30
                )
            return tensor

        return allocate_poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    torch.manual_seed(0)


@pytest.fixture
def small_chunks():
    class Small(TilePolicy):
        def vocabulary(self, size, limits):
            return RowTile(1, 256, warps=4)

    with runtime.using(replace(runtime.make_runtime(torch.device(DEVICE)), tiles=Small())):
        yield


class SplittingTiles(TilePolicy):
    """Tiles so small that short sequences take several work tiles, K steps and KV splits."""

    def __init__(self, gluon):
        self.small = {"keys": 32, "min_split": 32, "programs": 1}
        self.small |= {} if gluon else {"hopper_keys": 0}
        self.max_rows = 128 if gluon else 64

    def decode(self, shape, query_len, limits):
        return replace(super().decode(shape, query_len, limits), **self.small)

    def prefill(self, shape, limits):
        tile = super().prefill(shape, limits)
        return replace(tile, rows=min(tile.rows, self.max_rows), **self.small)

    def shared(self, shape, limits):
        tile = super().shared(shape, limits)
        return tile and replace(tile, **self.small)

    def merge(self, shape, tile, limits):
        return MergeTile(rows=16, parts=2, warps=4, columns=64)


def splitting_runtime(gluon):
    limits = replace(runtime.make_runtime(torch.device(DEVICE)).limits, multiprocessors=24)
    return runtime.using(runtime.Runtime(limits, SplittingTiles(gluon)))


@pytest.fixture
def splitting():
    with splitting_runtime(gluon=False):
        yield


@pytest.fixture(params=["chosen", "splitting", *["splitting in Gluon"] * ON_GPU])
def either_tiles(request):
    """Run with the default tiles and with `SplittingTiles`.

    On Hopper, the default tiles take the Gluon kernel where it supports the layer.
    """
    if request.param == "chosen":
        yield
    else:
        with splitting_runtime(gluon="Gluon" in request.param):
            yield
