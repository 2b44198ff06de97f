"""Compile a prompt with heads of 512 for Hopper. Prints each attention kernel's spilled bytes."""

import json

import torch

from tests.ops.offline_compiler import CHIPS, compiling_for, launch_attention, meta
from tests.ops.offline_quantised import spilled_bytes


def report(**options):
    with compiling_for("sm_90") as kernels:
        launch_attention((8, 2, 512, 512, torch.bfloat16), 1, 300, 300, **options)
    assert max(each.metadata.shared for each in kernels) <= CHIPS["sm_90"][1].shared_memory
    return {each.name: spilled_bytes(each) for each in kernels if "attention" in each.name}


if __name__ == "__main__":
    by_row = meta(300, 8, dtype=torch.float32)
    print(json.dumps([report(), report(log_sums=by_row), report(out_scales=by_row)]))
