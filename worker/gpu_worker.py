"""The worker on a GPU."""

from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_dp_group, get_tp_group
from vllm.platforms import current_platform

from vllm_plugin.compat.devices import device_patches
from vllm_plugin.compat.patches import GPU_PATCHES, apply_patches, provide_missing_ops
from vllm_plugin.compat.ranks import local_rank_to_pass
from vllm_plugin.log import logger
from vllm_plugin.ops import interpreter
from vllm_plugin.worker.precompile import Precompiler
from vllm_plugin.worker.updatable_worker import UpdatableWorker


class GpuWorker(UpdatableWorker):
    def init_device(self) -> None:
        apply_patches(GPU_PATCHES + device_patches(current_platform.accelerator))
        provide_missing_ops()
        self.local_rank: int = local_rank_to_pass(self.parallel_config, self.local_rank)
        self._open_device()
        for group in get_tp_group(), get_dp_group():
            group.device = self.device  # vLLM takes the local rank for the device's index.
        # An op is on torch because its kernels fail, and they may take the compiler with them.
        if not (interpreter.is_on() or current_platform.target().torch_ops):
            self.precompiler = Precompiler(self.kernel_runtime, self.vllm_config, self.device)

    def _open_device(self) -> None:
        if envs.VLLM_BATCH_INVARIANT and not torch.version.hip:
            # vLLM forbids split-K, which only cuBLASLt can do without, but picks it only for
            # its own CUDA platform.
            torch.backends.cuda.preferred_blas_library("cublaslt")
        super().init_device()

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        """Keep back what the graphs will take, which vLLM does only for its built-in platforms.

        The estimate is 0 for an extensible cache, which is sized after the graphs exist.
        """
        available: int = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes:
            return available
        if not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
            return available
        graphs: int = self.model_runner.profile_cudagraph_memory()
        if graphs:
            logger.info("Reserving %.2f GiB for CUDA graphs", graphs / 2**30)
        self.cudagraph_memory_estimate = graphs
        self.available_kv_cache_memory_bytes -= graphs
        return available - graphs

    def compile_or_warm_up_model(self) -> Any:
        self.model_runner.warm_up()
        times = super().compile_or_warm_up_model()
        self.model_runner.is_warm = True
        return times
