"""Which GPU a worker takes, where vLLM works it out rightly only for its built-in platforms."""

from vllm.config import ParallelConfig


def local_rank_to_pass(parallel: ParallelConfig, local_rank: int) -> int:
    """vLLM's worker adds the offset of its data-parallel replica to this.

    On other platforms than vLLM's own, the engine has already cut the list of GPUs down to that
    replica's, so the offset would count twice.
    """
    gpus, offset = parallel.assigned_physical_gpu_ids, int(parallel.get_local_gpu_index(0))
    return local_rank - offset if gpus is not None and len(gpus) <= offset else local_rank
