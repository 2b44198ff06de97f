"""A simulated device for torch, of the type "simulated": what a vendor's extension would be.

It is a PrivateUse1 device over host memory. torch's ops run on the CPU's kernels, and Triton's in
its interpreter. Like many chips it has no float64, and computes on no tensor of the host's.
Unlike them it never runs ahead of the host, so it shows no race, and it says nothing of speed.
"""

import functools
import hashlib
import os
import sys
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils import cpp_extension

TYPE, BACKEND, VISIBLE_DEVICES = "simulated", "simccl", "SIMULATED_VISIBLE_DEVICES"
DEVICES, MEMORY = 2, 2 << 30


def _load_extension() -> None:
    """Compile it for this torch on first use. torch's own lock would outlive a killed compiler."""
    source = Path(__file__).with_name("device.cpp").read_text()
    digest = hashlib.sha256(f"{torch.__file__} {torch.__version__} {source}".encode()).hexdigest()
    name = f"torch_simulated_{digest[:12]}"
    folder = Path(cpp_extension.get_default_build_root(), name)
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
    with FileLock(folder / "build.lock"):
        (folder / "lock").unlink(missing_ok=True)
        cpp_extension.load_inline(
            name,
            source,
            build_directory=str(folder),
            is_python_module=False,
            no_implicit_headers=True,
        )


@functools.cache
def plug_in() -> None:
    """Register the device with torch, torch.distributed and Triton's interpreter."""
    _load_extension()
    from torch_simulated import collectives, dispatch, module

    torch.ops.simulated.plug_in(module.device_count(), MEMORY)
    torch.utils.rename_privateuse1_backend(TYPE)
    torch._register_device_module(TYPE, module)
    dispatch.register()
    torch.distributed.Backend.register_backend(BACKEND, collectives.Group, devices=[TYPE])
