import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from tests.support import DEVICE, run_python
from vllm_plugin import ops

COMPARISON = "from tests.worker.test_sampler import compare_with_vllm; compare_with_vllm()"


def compare_with_vllm():
    torch.manual_seed(0)
    logits, rows = torch.randn(16, 900, device=DEVICE), torch.arange(16, device=DEVICE)
    seeds = torch.randint(-(2**63), 2**63 - 1, (16,), device=DEVICE)
    ones, positions = torch.ones(16, device=DEVICE), 1000 * rows
    theirs = gumbel_sample(logits, rows, ones, seeds, positions, False, is_drafting=False)
    assert torch.equal(ops.sample(logits, ones, 0 * rows, ones, seeds, positions), theirs)


def test_a_seed_draws_the_tokens_that_vllms_sampler_draws():
    """In a process where the platform was chosen before vLLM's kernels were defined."""
    run_python("-c", f"from vllm.platforms import current_platform; {COMPARISON}")
