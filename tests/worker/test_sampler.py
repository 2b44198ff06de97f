import random

import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.penalties import apply_penalties

from tests.ops.helpers import ints, randn
from tests.ops.test_rules import make_rules
from tests.support import DEVICE, run_python
from vllm_plugin import ops
from vllm_plugin.ops.sampling.rules import Grammars, apply_rules

COMPARISON = "from tests.worker.test_sampler import *; compare_seeds(); compare_penalties()"


def compare_seeds():
    torch.manual_seed(0)
    logits, rows = torch.randn(16, 900, device=DEVICE), torch.arange(16, device=DEVICE)
    seeds = torch.randint(-(2**63), 2**63 - 1, (16,), device=DEVICE)
    ones, positions = torch.ones(16, device=DEVICE), 1000 * rows
    theirs = gumbel_sample(logits, rows, ones, seeds, positions, False, is_drafting=False)
    assert torch.equal(ops.sample(logits, ones, 0 * rows, ones, seeds, positions), theirs)


def compare_penalties():
    """They round alike, so under batch invariance a request cannot tell the paths apart."""
    generator = random.Random(0)
    history = {name: generator.choices(range(200), k=14) for name in ("prompt", "output")}
    penalties = {"repetition": 1.3, "frequency": 0.37, "presence": -1.1}
    history["output"] = history["output"][:4] * 4
    rules, logits = make_rules([history | penalties], 200), randn(1, 200, dtype=torch.float32)
    zero = ints([0], torch.int64)
    ours = apply_rules(logits, rules, Grammars(ints([-1]), ints([[[0] * 7]])), zero, zero, zero)
    assert not torch.equal(ours, logits)
    apply_penalties(logits, zero, zero, zero, *rules.penalties)
    assert torch.equal(ours, logits)


def test_seeds_and_penalties_give_what_vllms_sampler_gives():
    """In a process where the platform was chosen before vLLM's kernels were defined."""
    run_python("-c", f"from vllm.platforms import current_platform; {COMPARISON}")
