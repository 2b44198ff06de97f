import gc
import weakref

import pytest
import torch

from tests.support import DEVICE
from vllm_plugin.compat.views import device_view, weak_view

GPU = torch.device("cuda")


def test_a_weak_view_shares_memory_and_keeps_none_alive():
    tensor = torch.arange(24.0, device=DEVICE).view(4, 6)
    view = weak_view(tensor[1:, 2:5])
    view.neg_()
    assert tensor[1].tolist() == [6, 7, -8, -9, -10, 11]
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage() is None


@pytest.mark.gpu
def test_the_gpu_reads_and_writes_pinned_memory_in_place():
    pinned = torch.zeros(8, dtype=torch.int32, pin_memory=True)
    view = device_view(pinned, GPU)
    pinned[3] = 5
    view += 1
    torch.cuda.synchronize()
    assert view.is_cuda
    assert pinned.tolist() == [1, 1, 1, 6, 1, 1, 1, 1]


@pytest.mark.gpu
def test_pinned_memory_lives_as_long_as_any_view_of_it():
    """vLLM drops a buffer that it outgrows while a step may still hold a slice of it."""
    pinned = torch.zeros(8, pin_memory=True)
    alive, part = weakref.ref(pinned), device_view(pinned, GPU).detach()[2:]
    del pinned
    gc.collect()
    assert alive() is not None
    del part
    gc.collect()
    assert alive() is None


@pytest.mark.gpu
def test_pageable_memory_is_refused():
    with pytest.raises(ValueError, match="only pinned"):
        device_view(torch.zeros(8), GPU)
