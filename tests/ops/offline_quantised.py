"""Compile the quantised matmuls at real sizes, for a GPU that is not there."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from tests.ops.offline_compiler import compiling_for, meta
from vllm_plugin import ops
from vllm_plugin.ops.matmul import fused_quant
from vllm_plugin.ops.matmul.activation_quant import empty_quantised
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.quantised.tiles import BLOCK_MS
from vllm_plugin.ops.matmul.samples import make_weight

BF16 = torch.bfloat16
INT4 = "INT4 in groups of 128 with zero points"


def dense(name, rows, dtype=BF16, gated=True):
    """Qwen3-8B's MLP."""
    x, intermediate = meta(rows, 4096, dtype=dtype), meta(rows, 12_288, dtype=dtype)
    weight, _ = make_weight(name, (24_576, 4096) if gated else (4096, 12_288), dtype, "meta")
    if gated:
        ops.quantised_linear(x, weight, norm_weight=x[0], activation="silu")
    else:
        ops.quantised_linear(intermediate, weight, add_to=x)


def fused_quantisation(name, rows, group=128):
    """The same MLP on quantised activations, from attention where the gate does not quantise."""
    x = meta(rows, 4096, dtype=BF16)
    sizes = (24_576, 4096), (4096, 12_288)
    up, down = (make_weight(name, size, BF16, "meta")[0] for size in sizes)
    if fused_quant.prefers_block_scales(down, x):
        matmul(x, up, Epilogue(activation="silu", quantise=True), InputNorm(x[0]))
        matmul(empty_quantised(x, rows, down.k, group), down, Epilogue(residual=x))


def experts(name, tokens):
    """gpt-oss-20b's, whose K is no multiple of 128."""
    x, topk = meta(tokens, 2880, dtype=BF16), meta(tokens, 4)
    w13, w2 = (make_weight(name, (32, rows, 2880), BF16, "meta")[0] for rows in (5760, 2880))
    biases = {"w13_bias": meta(32, 5760, dtype=BF16), "w2_bias": meta(32, 2880, dtype=BF16)}
    ops.quantised_experts(x, w13, w2, topk.float(), topk, **biases, activation="swigluoai")


def narrow_experts(name, tokens):
    """Qwen3.5-35B-A3B's."""
    x, topk = meta(tokens, 2048, dtype=BF16), meta(tokens, 8)
    sizes = (256, 1024, 2048), (256, 2048, 512)
    w13, w2 = (make_weight(name, size, BF16, "meta")[0] for size in sizes)
    ops.quantised_experts(x, w13, w2, topk.float(), topk, add_to=x)


def spilled_bytes(kernel):
    if "cubin" not in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def report(chip):
    cases = [(dense, INT4, rows) for rows in (1, *BLOCK_MS, 256, 512, 1024, 8192)]
    cases += [(dense, "FP8 in blocks", 8192)]
    for rows in 8, 128:
        cases += [(dense, "FP8 in blocks", rows), (dense, "FP8 by channel", rows, BF16, False)]
        cases += [(dense, "INT4 in groups of 32 with zero points", rows, torch.float16, False)]
    cases += [(dense, "FP8 in blocks", 32, torch.float16), (dense, INT4, 8, torch.float32)]
    cases += [(experts, "MXFP4", 1), (experts, "MXFP4", 4096), (experts, "FP8 in blocks", 4096)]
    for rows in 64, 128, 512, 8192:
        cases += [
            (fused_quantisation, "FP8 in blocks", rows),
            (fused_quantisation, "FP8 by channel", rows),
        ]
        cases += [(fused_quantisation, "FP8 in blocks", rows, 256)]
    if chip == "sm_90":  # each tile of the Gluon kernels for experts
        cases += [(experts, "MXFP4", tokens) for tokens in (8, 64, 128, 256)]
        for name in "FP8 in blocks", "FP8 by channel", INT4:
            cases += [(narrow_experts, name, tokens) for tokens in (1, 16, 128, 8192)]
    described = []
    with compiling_for(chip) as kernels:
        for launch, *arguments in cases:
            start = len(kernels)
            launch(*arguments)
            described += [
                {
                    "case": f"{launch.__name__} {arguments}",
                    "shared": kernel.metadata.shared,
                    "spilled": spilled_bytes(kernel),
                    "16 bits": torch.float32 not in arguments,
                    "wgmma": "wgmma" in kernel.asm.get("ptx", ""),
                    "small M": kernel.name == "quantised_small_m_kernel",
                }
                for kernel in kernels[start:]
                if kernel.name.startswith("quantised_")
            ]
        warm = {kernel.hash for kernel in kernels}
        for rows in 1, 3, 17, 48, 65, 300, 8192:
            dense(INT4, rows)
        experts("MXFP4", 1001)
        for tokens in (2, 7, 9, 33, 1000, 2049) if chip == "sm_90" else ():
            narrow_experts("FP8 in blocks", tokens)
    return {"kernels": described, "late": len({kernel.hash for kernel in kernels} - warm)}


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1])))
