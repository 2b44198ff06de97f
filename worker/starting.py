"""The parts of a start that the workers share which do not use vLLM's `init_device`."""

from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_plugin.worker.base_worker import TritonWorker


def join_ranks(worker: TritonWorker) -> None:
    """Join the other ranks, and take the seed that they all have."""
    init_worker_distributed_environment(
        worker.vllm_config,
        worker.rank,
        worker.distributed_init_method,
        worker.local_rank,
        current_platform.dist_backend,
    )
    set_random_seed(worker.model_config.seed)


def skip_warm_up(worker: TritonWorker) -> CompilationTimes:
    """End the start of a worker that has nothing to compile and nothing to capture."""
    worker.model_runner.is_warm = True
    return CompilationTimes(language_model=0.0, encoder=0.0)
