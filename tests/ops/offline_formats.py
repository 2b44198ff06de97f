"""Prints how Triton's cache and the precompiler tell weight formats apart."""

import json

import torch
import triton

from tests.ops.offline_compiler import compiling_for, meta
from vllm_plugin import ops
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.matmul.quantised.dequantise import dequantise_weight
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.precompile import Precompilation, record_launches
from vllm_plugin.ops.runtime import runtime_for


def launch(weight_format):
    x = meta(1, dtype=torch.bfloat16)
    weight, _ = make_weight(next(iter(weight_format.samples)), (32, 128), x.dtype, "meta")
    dequantise_weight(runtime_for("x", x), weight, x)


def hopper_edits_missed(weight_format):
    """Name the format's functions whose edit would leave a Hopper kernel's key as it was."""
    x = meta(16, 128, dtype=torch.bfloat16)
    weight, _ = make_weight(next(iter(weight_format.samples)), (32, 128), x.dtype, "meta")
    with compiling_for("sm_90") as kernels:
        for rows in (1, 16) if weight_format.bits == 4 else (1,):
            ops.quantised_linear(x[:rows], weight)
    names = ["quantised_small_m_kernel", "persistent_matmul_kernel"]
    assert [kernel.name for kernel in kernels] == names[: 8 // weight_format.bits]
    missed = []
    for function in (getattr(weight_format, name) for name in dir(weight_format)):
        if isinstance(function, triton.JITFunction):
            before = {kernel.src.hash() for kernel in kernels}
            function._unsafe_update_src(function.src + "\n# edited")
            if before & {kernel.src.hash() for kernel in kernels}:
                missed.append(f"{weight_format}.{function.__name__}")
    return missed


def report():
    hooked = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **event: hooked.append(event["key"])
    with compiling_for("sm_90") as kernels:
        for weight_format in FORMATS:
            launch(weight_format)
        with record_launches(runtime_for("x", meta(1))) as launches:
            for weight_format in 2 * FORMATS:
                launch(weight_format)
    variants = list(Precompilation(launches, torch.device("meta")))
    before = [kernel.src.hash() for kernel in kernels]
    functions = [function for each in FORMATS for function in each.functions]
    global_names = [name for each in functions for name, _ in each.used_global_vals]
    for weight_format in FORMATS:
        weight_format.dequantise._unsafe_update_src(weight_format.dequantise.src + "\n# edited")
    return {
        "hooked": len(hooked),
        "variants": len(variants),
        "globals": global_names,
        "keys": before,
        "keys after an edit": [kernel.src.hash() for kernel in kernels],
        "edits missed on Hopper": [name for each in FORMATS for name in hopper_edits_missed(each)],
    }


if __name__ == "__main__":
    print(json.dumps(report()))
