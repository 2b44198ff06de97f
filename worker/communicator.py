"""Collectives between ranks: vLLM's communicator for CUDA, with NCCL as its only means.

vLLM calls NCCL through ctypes on the current stream, so a graph can capture the calls. Other
devices run the same class with their back end of torch.distributed in NCCL's place.
"""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from vllm import envs
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets.accelerator import accelerator_of


def _refuse_without_nccl() -> NoReturn:
    """Load the library again to learn why it failed, which vLLM does not say."""
    if not envs.VLLM_DISABLE_PYNCCL:
        try:
            NCCLLibrary()
        except (OSError, AttributeError) as error:
            raise UnsupportedError(
                f"Several GPUs need NCCL or RCCL, and it could not be loaded: {error}. "
                "Point VLLM_NCCL_SO_PATH at libnccl.so.2 or librccl.so.1."
            ) from error
    raise UnsupportedError("Several GPUs need NCCL or RCCL. Unset VLLM_DISABLE_PYNCCL.")


class Communicator(CudaCommunicator):
    """Graph capture accepts no other base class."""

    # vLLM's faster all-reduces, which are compiled or FlashInfer's.
    ca_comm = qr_comm = symm_mem_comm = fi_ar_comm = fi_pcie_ipc_ar_comm = aiter_ar_comm = None
    use_custom_allreduce = use_torch_symm_mem = False
    use_flashinfer_allreduce = use_flashinfer_pcie_ipc_allreduce = False
    use_aiter_allreduce = use_aiter_ag_rs = use_aiter_tp_all_gather = False

    def __init__(self, cpu_group: dist.ProcessGroup, device: torch.device, **settings: Any) -> None:
        """The parent's would import those."""
        accelerator = accelerator_of(device)
        if device.type != "cpu":
            # vLLM passes the local rank, which --device-ids or Ray may have mapped.
            device = torch.device(device.type, accelerator.current_device_index())
        DeviceCommunicatorBase.__init__(self, cpu_group, device, **settings)
        if accelerator.dist_backend == "nccl":
            self.pynccl_comm = PyNcclCommunicator(cpu_group, device)
        else:
            self.pynccl_comm = TorchCollectives(self.device_group)
        if self.pynccl_comm.disabled:
            _refuse_without_nccl()
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(cpu_group)


class TorchCollectives:
    """What `Communicator` calls of vLLM's NCCL wrapper, on four calls of torch.distributed.

    Ranks count within the group.
    """

    disabled = False
    nccl_version = 0

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.world_size = group, group.rank(), group.size()

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        self.all_gatherv(whole, part, [len(part)] * self.world_size)

    def all_gatherv(self, whole: torch.Tensor, part: torch.Tensor, sizes: list[int]) -> None:
        parts = whole.split(sizes)
        parts[self.rank].copy_(part)
        for rank, each in enumerate(parts):
            self.broadcast(each, rank)

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        self.reduce_scatterv(part, whole, [len(part)] * self.world_size)

    def reduce_scatterv(self, part: torch.Tensor, whole: torch.Tensor, sizes: list[int]) -> None:
        part.copy_(self.all_reduce(whole).split(sizes)[self.rank])

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        dist.broadcast(tensor, group=self._group, group_src=source)

    def send(self, tensor: torch.Tensor, destination: int) -> None:
        dist.send(tensor, group=self._group, group_dst=destination)

    def recv(self, tensor: torch.Tensor, source: int) -> None:
        dist.recv(tensor, group=self._group, group_src=source)

    def group_start(self) -> None:
        """Each call has ended when it returns, and the group is vLLM's to destroy."""

    group_end = destroy = group_start
