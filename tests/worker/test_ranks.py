"""Each worker of each replica gets a GPU of its own, by vLLM's own arithmetic."""

from types import SimpleNamespace

import pytest
from vllm.config import ParallelConfig
from vllm.v1.engine.utils import set_assigned_physical_gpu_ids_for_dp_rank

from vllm_plugin.compat.ranks import local_rank_to_pass


@pytest.mark.parametrize("cut_by_the_engine", [True, False])
def test_two_replicas_of_two_ranks(cut_by_the_engine):
    gpus, taken = [7, 5, 3, 1], []
    for replica in range(2):
        parallel = ParallelConfig(tensor_parallel_size=2, distributed_executor_backend="mp")
        parallel.data_parallel_rank_local, parallel.assigned_physical_gpu_ids = replica, gpus
        if cut_by_the_engine:
            config = SimpleNamespace(parallel_config=parallel)
            set_assigned_physical_gpu_ids_for_dp_rank(config, replica, gpus)
        for rank in range(2):
            index = parallel.get_local_gpu_index(local_rank_to_pass(parallel, rank))
            taken.append(parallel.assigned_physical_gpu_ids[index])
    assert taken == gpus
