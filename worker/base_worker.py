"""What the workers of all targets share."""

import contextlib
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin import __version__
from vllm_plugin.log import logger
from vllm_plugin.targets.folders import write_problem
from vllm_plugin.worker.model_runner import TritonModelRunner


class TritonWorker(Worker):
    model_runner: TritonModelRunner

    def _make_model_runner(self) -> TritonModelRunner:
        target = current_platform.target()
        self.kernel_runtime = target.configure_kernels(self.device)
        if self.rank == 0:
            device = current_platform.get_device_name(self.local_rank)
            logger.info("vllm-triton-platform %s: target %s, %s", __version__, target.name, device)
            if problem := write_problem("VLLM_CACHE_ROOT", envs.VLLM_CACHE_ROOT):
                logger.warning("%s Until then, each start is slower.", problem)
        return TritonModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[Any]:
        """vLLM's pools are for sleep mode, and live in a compiled extension."""
        return contextlib.nullcontext()
