"""Compile the quantised matmuls at real sizes, for a GPU that is not there."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton

from tests.ops.offline_compiler import compiling_for, meta
from tests.ops.wgmma_races import races_of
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
OTHERS = "NVFP4", "MXFP8", "INT8 by channel", "INT8 in groups of 32 with zero points"
W8A8 = "INT8 with INT8 inputs"
INTEGER_MMA = r"mma.*\.s8\.s8|kind::i8|v_mfma_i32"


def weight_of(name, shape, dtype=BF16):
    if name == W8A8:
        return replace(weight_of("INT8 by channel", shape, dtype), int8_inputs=True)
    return make_weight(name, shape, dtype, "meta")[0]


def dense(name, rows, dtype=BF16, gated=True):
    """Qwen3-8B's MLP."""
    x, intermediate = meta(rows, 4096, dtype=dtype), meta(rows, 12_288, dtype=dtype)
    weight = weight_of(name, (24_576, 4096) if gated else (4096, 12_288), dtype)
    if gated:
        ops.quantised_linear(x, weight, norm_weight=x[0], activation="silu")
    else:
        ops.quantised_linear(intermediate, weight, add_to=x)


def fused_quantisation(name, rows, group=128):
    """The same MLP on quantised activations, from attention where the gate does not quantise."""
    x = meta(rows, 4096, dtype=BF16)
    sizes = (24_576, 4096), (4096, 12_288)
    up, down = (weight_of(name, size) for size in sizes)
    if fused_quant.prefers_block_scales(down, x):
        matmul(x, up, Epilogue(activation="silu", quantise=True), InputNorm(x[0]))
        matmul(empty_quantised(x, rows, down.k, group), down, Epilogue(residual=x))


def experts(name, tokens):
    """gpt-oss-20b's, whose K is no multiple of 128."""
    x, topk = meta(tokens, 2880, dtype=BF16), meta(tokens, 4)
    w13, w2 = (weight_of(name, (32, rows, 2880)) for rows in (5760, 2880))
    biases = {"w13_bias": meta(32, 5760, dtype=BF16), "w2_bias": meta(32, 2880, dtype=BF16)}
    ops.quantised_experts(x, w13, w2, topk.float(), topk, **biases, activation="swigluoai")


def narrow_experts(name, tokens):
    """Qwen3.5-35B-A3B's."""
    x, topk = meta(tokens, 2048, dtype=BF16), meta(tokens, 8)
    sizes = (256, 1024, 2048), (256, 2048, 512)
    w13, w2 = (weight_of(name, size) for size in sizes)
    ops.quantised_experts(x, w13, w2, topk.float(), topk, add_to=x)


def spilled_bytes(kernel):
    if "cubin" not in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def is_for_small_m(kernel):
    """Up to 8 rows, the Gluon kernel takes mma.sync, and so does Triton 3.6 in the portable one."""
    if kernel.name != "quantised_matmul_kernel":
        return kernel.name == "quantised_small_m_kernel"
    return kernel.src.constants[(kernel.src.fn.arg_names.index("BLOCK_M"),)] == BLOCK_MS[0]


def other_cases(chip):
    """NVFP4, MXFP8 and INT8. Hopper compiles every tile of them."""
    batches = (1, *BLOCK_MS) if chip == "sm_90" else (8, 64)
    cases = [(dense, name, rows) for name in OTHERS for rows in batches]
    cases += [(dense, name, 64, torch.float16, False) for name in ("NVFP4", W8A8)]
    cases += [(dense, "NVFP4", 8, torch.float32), (dense, W8A8, 64), (dense, W8A8, 8192)]
    cases += [(dense, name, 8192) for name in OTHERS]
    cases += [(narrow_experts, "NVFP4", tokens) for tokens in (1, 64, 8192)]
    if chip == "sm_90":
        cases += [(narrow_experts, name, m) for name in (*OTHERS[1:], W8A8) for m in (1, 64)]
        cases += [(narrow_experts, name, 128) for name in ("NVFP4", W8A8)]
    return [*cases, (narrow_experts, W8A8, 8192), (dense, "INT8 in groups of 128", 64)]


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
    cases += other_cases(chip)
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
                    "wgmma": "wgmma.mma_async" in kernel.asm.get("ptx", ""),
                    "integer MMA": bool(
                        re.search(INTEGER_MMA, kernel.asm.get("ptx") or kernel.asm["amdgcn"])
                    ),
                    "races": races_of(kernel),
                    "small M": is_for_small_m(kernel),
                }
                for kernel in kernels[start:]
                if kernel.name.startswith(("quantised_", "persistent_"))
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
