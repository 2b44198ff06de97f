"""Compile the persistent kernel for Qwen3-8B's plain MLP, for a Hopper that is not there."""

import json

import torch

from tests.ops.offline_compiler import CHIPS, compiling_for, meta
from tests.ops.offline_quantised import spilled_bytes
from tests.ops.wgmma_races import races_of
from vllm_plugin import ops


def mlp(rows, dtype=torch.bfloat16, settled=True, padding=0):
    x, gated = (meta(rows, k + padding, dtype=dtype)[:, :k] for k in (4096, 12_288))
    up, down = meta(24_576, 4096, dtype=dtype), meta(4096, 12_288, dtype=dtype)
    ops.linear(x, up, activation="silu", settled_weight=settled)
    ops.linear(gated, down, add_to=meta(rows, 4096, dtype=dtype), settled_weight=settled)


def compiled(*cases):
    with compiling_for("sm_90") as kernels:
        for rows, options in cases:
            mlp(rows, **options)
    return list({each.hash: each for each in kernels if "persistent" in each.name}.values())


if __name__ == "__main__":
    sizes = [(rows, {}) for rows in (128, 512, 1024, 8001, 8192)]
    kernels = compiled(*sizes, *((rows, {"dtype": torch.float16}) for rows in (128, 512)))
    unsuited = [
        (512, each) for each in ({"settled": False}, {"padding": 4}, {"dtype": torch.float})
    ]
    report = {
        "kernels": len(kernels),
        "too large": sum(k.metadata.shared > CHIPS["sm_90"][1].shared_memory for k in kernels),
        "spilled": sum(map(spilled_bytes, kernels)),
        "races": [race for kernel in kernels for race in races_of(kernel)],
        "unsuited": len(compiled(*unsuited)),
    }
    print(json.dumps(report))
