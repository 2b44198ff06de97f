"""The worker on a device that is not CUDA's, which vLLM's worker would refuse to open."""

import gc
from typing import Any

from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.utils import request_memory

from vllm_plugin.ops import interpreter
from vllm_plugin.targets.accelerator_check import check_accelerator
from vllm_plugin.worker.gpu_worker import GpuWorker
from vllm_plugin.worker.starting import join_ranks, skip_warm_up


class AcceleratorWorker(GpuWorker):
    def _open_device(self) -> None:
        target, parallel = current_platform.target(), self.parallel_config
        accelerator = target.accelerator
        self.local_rank = parallel.get_local_gpu_index(self.local_rank)
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        self.device = current_platform.device_of_rank(self.local_rank)
        check_accelerator(target.name, accelerator, self.device)
        current_platform.check_if_supports_dtype(self.model_config.dtype)
        join_ranks(self)
        # The collectives' buffers now exist, and count as memory that the engine cannot have.
        gc.collect()
        accelerator.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()

    def compile_or_warm_up_model(self) -> Any:
        if interpreter.is_on() and not self.compilation_config.cudagraph_mode:
            return skip_warm_up(self)
        return super().compile_or_warm_up_model()
