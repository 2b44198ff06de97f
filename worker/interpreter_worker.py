"""The worker on a CPU: the GPU runner, without streams, graphs or warm-up."""

import psutil
import torch
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_plugin.compat.devices import device_patches
from vllm_plugin.compat.patches import apply_patches
from vllm_plugin.worker.starting import join_ranks, skip_warm_up
from vllm_plugin.worker.updatable_worker import UpdatableWorker

# Far more tokens than the interpreter gets through in an hour.
_USUAL_CACHE_BYTES = 1 << 30


class InterpreterWorker(UpdatableWorker):
    def init_device(self) -> None:
        apply_patches(device_patches(current_platform.accelerator))
        self.device = torch.device("cpu")
        join_ranks(self)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        """Return room for one request of the greatest length, or half of the free memory."""
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        model, parallel = self.model_config, self.parallel_config
        heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
        token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
        longest_request = int(1.1 * token_bytes * model.max_model_len)
        free = psutil.virtual_memory().available // parallel.world_size
        return int(min(max(longest_request, _USUAL_CACHE_BYTES), free // 2))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return skip_warm_up(self)
