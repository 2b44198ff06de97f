"""Print the kernels that are recorded for precompiling with no op replaced and with some."""

from dataclasses import replace

import torch

from tests.ops.offline_compiler import CHIPS, meta
from vllm_plugin import ops
from vllm_plugin.ops.precompile import record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.tiles import TilePolicy


def must_not_run(*args, **kwargs):
    raise AssertionError("a replacement ran")


if __name__ == "__main__":
    x = meta(4, 64, dtype=torch.bfloat16)
    chosen = Runtime(CHIPS["sm_80"][1], TilePolicy())
    for names in [], ["rms_norm"], ["linear"]:
        with record_launches(replace(chosen, kernels=dict.fromkeys(names, must_not_run))) as found:
            ops.gelu(ops.linear(x, x, norm_weight=x[0]))
        print(*(kernel.fn.__name__ for kernel, _, _ in found))
