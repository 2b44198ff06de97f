"""A decoder that rounds to FP8 as it goes is as accurate as one that rounds in further kernels."""

import pytest
import torch

from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import TINY, complete, random_prompts, transformers_log_probabilities
from tests.e2e.server import serve
from tests.e2e.test_families import build_family
from tests.ops.test_quantised import needs_fp8
from tests.support import ON_GPU, with_path

# The interpreter gets FP8 arithmetic. A target's own product is never given rounded rows.
TARGET = """
import os
from dataclasses import replace
from vllm_plugin.targets import hookimpl

@hookimpl
def target_base():
    return os.environ["BASE"]

@hookimpl
def target_limits(device):
    from vllm_plugin.ops.limits import INTERPRETER_LIMITS
    return replace(INTERPRETER_LIMITS, fp8=True) if device.type == "cpu" else None

@hookimpl
def target_kernels():
    from vllm_plugin import ops
    return {"quantised_linear": ops.quantised_linear.__wrapped__} if "APART" in os.environ else {}
"""
SIZES = {"hidden_size": 256, "intermediate_size": 256}
# Every token takes all experts, so that rounding cannot change its route.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
MLA = {"v_head_dim": 128, "kv_lora_rank": 128, "q_lora_rank": 128, "moe_intermediate_size": 128}
PROMPTS = random_prompts([150, 190, 120, *[40] * 6], TINY["vocab_size"])
# Only short prompts are absorbed, and on most chips only several make a batch that is rounded.
ALONE, TOGETHER = PROMPTS[:3], PROMPTS[3:]


@pytest.mark.slow
@needs_fp8
@pytest.mark.parametrize(
    ("model_type", "name", "sizes", "saved"),
    [
        pytest.param(
            "llama", "fp8_per_block", {"head_dim": 64}, ["quantise_activations"], id="heads of 64"
        ),
        pytest.param(
            "gemma2", "fp8_per_block", {"head_dim": 256}, ["quantise_activations"], id="of 256"
        ),
        pytest.param(
            "deepseek_v3",
            "fp8_per_block",
            EXPERTS | MLA,
            ["quantise_activations", "norm"],
            id="MLA",
        ),
        pytest.param("gpt_bigcode", "fp8_per_channel", {}, ["norm", "activation"], id="no gate"),
    ],
)
def test_rounding_in_the_kernel_before(tmp_path, install_package, model_type, name, sizes, saved):
    model = build_family(tmp_path / "model", model_type, **SIZES | sizes)
    variables = {
        "PYTHONPATH": with_path(install_package("vllm_plugin.targets", "rounding", TARGET)),
        "VLLM_TRITON_TARGET": "rounding",
        "BASE": "cuda" if ON_GPU else "interpreter",
    }
    arguments = ["--quantization", name, "--dtype", "bfloat16", "--skip-tokenizer-init"]
    arguments += ["--max-num-batched-tokens", 256, "--max-num-seqs", 8]
    # Graphs would hide the launches, and --enforce-eager would also skip vLLM's own compiles.
    arguments += ["--compilation-config", '{"cudagraph_mode": "NONE"}']

    def run(**more):
        with serve(checkpoint, *arguments, **variables, **more) as server:
            completions = [complete(server, [prompt], 1)[0] for prompt in ALONE]
            launches = server.call("report")["launches"]
            completions += complete(server, TOGETHER, 1)
            report = server.call("report")
        assert (report["fused"], report["compiles"]) == (True, {})
        rounds_latents = model_type == "deepseek_v3" and not more
        assert ("latent_values_kernel" in report["launches"]) == rounds_latents
        exact = transformers_log_probabilities(model, completions, torch.float32)
        error = (torch.cat([values for _, values in completions]) - exact).abs().mean()
        print(f"mean error {error:.4f} with {launches}")
        return error, launches

    checkpoint = quantise_model(model, name)
    (error, launches), (error_apart, launches_apart) = run(), run(APART=1)
    assert error_apart < 0.25
    assert error <= 1.25 * error_apart
    for kernel in saved:
        assert launches.get(f"{kernel}_kernel", 0) < launches_apart[f"{kernel}_kernel"]
