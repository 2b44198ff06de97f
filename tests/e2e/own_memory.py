"""The device memory of one process, whatever others hold of the same card."""

import gc
import os

import psutil
import torch
from vllm.utils.import_utils import import_pynvml

from tests.support import ON_GPU

_created, _mapped = {}, {}  # sizes, by handle and by address


def count_from_now_on():
    """Count what torch's allocator does not see: the driver's virtual-memory calls."""
    if not ON_GPU:
        return
    from vllm.utils.vmm_driver import get_vmm_driver

    driver = get_vmm_driver()
    create, release, map_, unmap = driver.create, driver.release, driver.map, driver.unmap

    def counted_create(size, *args, **kwargs):
        _created[handle := create(size, *args, **kwargs)] = size
        return handle

    def counted_map(address, size, handle):
        map_(address, size, handle)
        _mapped[address] = size

    driver.create, driver.map = counted_create, counted_map
    driver.release = lambda handle: (release(handle), _created.pop(handle, None))
    driver.unmap = lambda address, size: (unmap(address, size), _mapped.pop(address))


def _by_nvml():
    """Return None where NVML knows this process by another id, as in most containers."""
    nvml = import_pynvml()
    try:
        nvml.nvmlInit()
        cards = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        users = [each for card in cards for each in nvml.nvmlDeviceGetComputeRunningProcesses(card)]
    except nvml.NVMLError:
        return None
    return sum(each.usedGpuMemory or 0 for each in users if each.pid == os.getpid()) or None


def memory_in_use(llm):
    """Without NVML's figure, the CUDA context is left out. The interpreter's is the process's."""
    gc.collect()
    if not ON_GPU:
        return psutil.Process().memory_info().rss
    torch.cuda.empty_cache()
    # The driver frees memory once it is both unmapped and released.
    virtual = max(sum(_created.values()), sum(_mapped.values()))
    return _by_nvml() or torch.cuda.memory_reserved() + virtual
