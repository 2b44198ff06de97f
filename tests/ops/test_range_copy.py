"""The copies behind KV offloading move their bytes, and no others."""

import pytest
import torch

from tests.support import DEVICE, ON_GPU, run_python
from vllm_plugin.ops import copy_ranges


@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [[8], [200_000, 0, 32_768], [64] * 37, [5, 9_001]],
    ids=["one word", "tiles shared out", "more than programs", "unaligned"],
)
def test_ranges_are_copied(sizes, to_host):
    sizes, generator = torch.tensor(sizes), torch.Generator().manual_seed(0)
    starts, total = (sizes + 16).cumsum(0) - sizes, int(sizes.sum()) + 16 * len(sizes) + 16
    places = total - starts - sizes  # in reverse order
    source, expected = torch.randint(256, (2, total), dtype=torch.uint8, generator=generator)
    on_host, on_device = (expected, source) if to_host else (source, expected)
    on_host = on_host.pin_memory() if ON_GPU else on_host.clone()
    on_device = on_device.to(DEVICE, copy=True)
    read, written = (on_device, on_host) if to_host else (on_host, on_device)
    copy_ranges(read.data_ptr() + starts, written.data_ptr() + places, sizes, on_device.device)
    on_device.cpu()  # It waits for the kernel.
    for start, place, size in zip(starts, places, sizes, strict=True):
        expected[place : place + size] = source[start : start + size]
    assert torch.equal(written.cpu(), expected)


COMPILE = """
import torch
from tests.ops.offline_compiler import compiling_for
from vllm_plugin.ops import copy_ranges

for chip in "sm_80", "sm_90":
    with compiling_for(chip) as compiled:
        for size in 8, 3:
            copy_ranges(*torch.tensor([[0], [0], [size]]), torch.device("meta"))
    assert len(compiled) == 2
"""


def test_the_kernel_compiles():
    run_python("-c", COMPILE, TRITON_INTERPRET=None)
