"""With `--cpu-offload-gb`, fused layers and graphs read their weights from host memory."""

import pytest
import torch

from tests.e2e.fleet import needs_vllm_0_36
from tests.e2e.forked import engine, is_fused, runner
from tests.e2e.seeded import assert_equal_in_fp32
from tests.e2e.test_reload import decode, reload_path, two_checkpoints

pytestmark = [pytest.mark.gpu, needs_vllm_0_36]


def layer_weights_on_the_gpu(llm):
    """Those in the memory of torch's allocator."""
    segments = [(each["address"], each["total_size"]) for each in torch.cuda.memory_snapshot()]
    weights = runner(llm).get_model().named_parameters()
    return [
        name
        for name, weight in weights
        if ".layers." in name and any(0 <= weight.data_ptr() - at < size for at, size in segments)
    ]


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_weights_stay_on_the_host_through_a_reload(tmp_path, model_type):
    (old, _), (new, _) = two_checkpoints(tmp_path, model_type, None)
    with engine(old, cpu_offload_gb=1) as call:
        assert call(is_fused)
        for model in old, new:
            completions, fast_steps = call(decode)
            assert_equal_in_fp32(model, completions)
            assert fast_steps > 0
            assert call(layer_weights_on_the_gpu) == []
            call(reload_path, new)
