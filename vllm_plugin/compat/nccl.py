"""Loading RCCL, or an NCCL before 2.29.7, through vLLM's wrapper."""

import ctypes
from collections.abc import Callable
from unittest import mock

from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.utils.nccl import find_nccl_library

# They serve sleep mode and symmetric memory, which are refused.
UNUSED = ("ncclCommSuspend", "ncclCommResume", "ncclCommWindowRegister", "ncclCommWindowDeregister")


def load_without_unused_functions(
    load: Callable[..., None], wrapper: NCCLLibrary, so_file: str | None = None
) -> None:
    """Stand around `NCCLLibrary.__init__`, and spare it those of them that the library lacks."""
    library = ctypes.CDLL(so_file or find_nccl_library())
    lacking = [name for name in UNUSED if not hasattr(library, name)]
    wanted = [each for each in NCCLLibrary.exported_functions if each.name not in lacking]
    with mock.patch.object(NCCLLibrary, "exported_functions", wanted):
        load(wrapper, so_file)
