"""Quantised checkpoints give Transformers' log-probabilities for the values that they stand for."""

from unittest import mock

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from tests.e2e.quantised import BY_TENSOR, CHECKPOINTS, quantise_gpt_oss, quantise_model
from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    complete,
    transformers_log_probabilities,
)
from tests.e2e.server import Server, serve
from tests.e2e.test_families import ENGINE, PROMPTS, UNFUSED, build_family

slow, on_a_cpu = pytest.mark.slow, pytest.mark.interpreter
# Whole groups, on each of two ranks too
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
SIZES = {
    "qwen3_moe": WIDE | {"moe_intermediate_size": 256, "mlp_only_layers": [0]},
    "deepseek_v3": {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128},
}
NOT_FOR_STOCK = {"compressed int4 by channel", "compressed fp8 weights alone"}  # in experts
NOT_FOR_STOCK |= {"compressed w8a16 with zero points"}  # It has no kernel for them on Hopper.
DENSE_FOR_STOCK = {"compressed w8a8 by tensor"}
WIDE_HEADS = {"compressed fp8 by channel", "fp8 in blocks"}  # which attention rounds for o_proj
# DeepGEMM and FlashInfer would compile kernels with nvcc.
STOCK = {"VLLM_TRITON_TARGET": "off", "VLLM_USE_DEEP_GEMM": 0, "VLLM_USE_FLASHINFER_SAMPLER": 0}
STATIC = BY_TENSOR | {"dynamic": False}
LEFT_OUT = ["model.layers.1.self_attn.o_proj"]


def build(folder, model_type, **changes):
    return build_family(folder / "model", model_type, **SIZES.get(model_type, WIDE) | changes)


def answers(checkpoint, dtype, *arguments, **variables):
    with serve(checkpoint, "--dtype", dtype, *ENGINE, *arguments, **variables) as server:
        return complete(server, PROMPTS, 5), server.call("report")


with_modelopt_int8 = pytest.mark.skipif(
    "modelopt int8" not in CHECKPOINTS, reason="this vLLM has no such format"
)


def case(*values, marks=(slow,)):
    return pytest.param(*values, marks=marks, id=" ".join(map(str, [*values[:2], *values[2]])))


@pytest.mark.parametrize(
    ("model_type", "name", "arguments"),
    [
        case("qwen3_moe", "compressed int4 with zero points", [], marks=()),
        case("qwen3_moe", "compressed fp8 by channel", ["-tp", 2], marks=(slow, on_a_cpu)),
        case("qwen3_moe", "awq", ["-tp", 2], marks=(slow, on_a_cpu)),
        case("qwen3_moe", "compressed int4 by channel", ["-tp", 2, "-ep"], marks=(slow, on_a_cpu)),
        case("qwen3_moe", "modelopt nvfp4", ["-tp", 2], marks=(slow, on_a_cpu)),
        case("qwen3_moe", "compressed w8a8", ["-tp", 2], marks=(slow, on_a_cpu)),
        case("qwen3_moe", "modelopt int8", ["-tp", 2], marks=(slow, on_a_cpu, with_modelopt_int8)),
        case("qwen3_moe", "compressed w8a16 with zero points", ["-tp", 2], marks=(slow, on_a_cpu)),
        case("qwen3_moe", "compressed mxfp4", ["-tp", 2, "-ep"], marks=(slow, on_a_cpu)),
        case("deepseek_v3", "compressed nvfp4", ["--max-num-batched-tokens", 80]),
        case("mixtral", "gptq in eight bits", []),
        case("mixtral", "gptq", []),
        case("deepseek_v3", "fp8 in blocks", ["--max-num-batched-tokens", 80]),
    ],
)
def test_a_checkpoint_in_fused_layers(tmp_path, model_type, name, arguments):
    model = build(tmp_path, model_type)
    completions, report = answers(quantise_model(model, name, LEFT_OUT), "float32", *arguments)
    assert_equal_in_fp32(model, completions)
    assert report["fused"]
    assert report["graphs"]["whole step"] > 0
    assert "grouped_matmul_kernel" not in report["launches"]


@slow
def test_a_checkpoint_in_unfused_layers(tmp_path):
    model = build(tmp_path, "qwen3_moe")
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
    checkpoint = quantise_model(model, "fp8 by tensor", routers)
    completions, report = answers(checkpoint, "float32", *UNFUSED)
    assert_equal_in_fp32(model, completions)
    assert not report["fused"]


@slow
@on_a_cpu  # A GPU would round the inputs too.
def test_rounding_at_load_time(tmp_path):
    model = build(tmp_path, "qwen3_moe")
    exact = quantise_model(model, "fp8_per_channel")
    completions, _ = answers(exact, "bfloat16", "--quantization", "fp8_per_channel")
    assert_as_close_as_transformers_bf16(model, completions)


@slow
@pytest.mark.parametrize("arguments", [[], pytest.param(["-tp", 2], marks=on_a_cpu)], ids=str)
def test_gpt_oss(tmp_path, arguments):
    """Its 160 inner channels are five groups, so two ranks' shares differ."""
    settings = {"num_local_experts": 10, "num_experts_per_tok": 2, "sliding_window": 20}
    model = build_model(tmp_path / "model", "gpt_oss", **TINY, **settings)
    completions, _ = answers(quantise_gpt_oss(model), "float32", *arguments)
    assert_equal_in_fp32(model, completions)


@slow
@pytest.mark.parametrize(
    ("name", "place", "arguments"),
    [
        ("compressed fp8 by channel", "{}_scale", []),
        ("modelopt fp8", "{0}_proj.{0}_scale", []),
        ("fp8 by tensor", "{0}_proj.{0}_scale", ["--kv-cache-dtype", "fp8"]),
        ("gptq", "{}_scale", ["--kv-cache-dtype", "fp8"]),
    ],
)
def test_a_checkpoints_cache_scales_are_used(tmp_path, name, place, arguments):
    model, scales = build(tmp_path, "qwen3"), [{"k": 0.011, "v": 0.023}, {"k": 0.37, "v": 0.003}]
    extra = {
        f"model.layers.{layer}.self_attn.{place.format(letter)}": torch.tensor([scale])
        for layer, pair in enumerate(scales)
        for letter, scale in pair.items()
    }
    checkpoint = quantise_model(model, name, extra=extra, kv_cache_scheme=STATIC)
    completions, _ = answers(checkpoint, "float32", *arguments)
    served = torch.cat([values for _, values in completions])
    attend = modeling_qwen3.eager_attention_forward

    def rounding(module, q, k, v, *arguments, **options):
        k, v = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((k, v), scales[module.layer_idx].values(), strict=True)
        )
        return attend(module, q, k, v, *arguments, **options)

    exact = transformers_log_probabilities(model, completions, torch.float32)
    with mock.patch.object(modeling_qwen3, "eager_attention_forward", rounding):
        rounded = transformers_log_probabilities(model, completions, torch.float32)
    assert (served - rounded).abs().mean() < (exact - rounded).abs().mean() / 50


def for_stock(folder, name):
    """A model, its checkpoint, and flags that keep stock vLLM off Marlin and Humming.

    Its wheel has most of Marlin only as PTX, and both would be compiled on first use.
    """
    if name == "gpt-oss":
        experts = {"num_local_experts": 32, "num_experts_per_tok": 4}
        model = build_model(folder / "model", "gpt_oss", **(TINY | WIDE | experts))
        return model, quantise_gpt_oss(model), []
    method, weights, _ = CHECKPOINTS[name]
    # Without them, it runs GPTQ experts only in an emulation that takes 7 for the zero point.
    # It rounds the router to blocks too, which needs a multiple of 16 experts.
    experts = {"num_experts": 16} if name == "fp8_per_block" else {}
    heads = {"head_dim": 128} if name in WIDE_HEADS else {}
    is_dense = method == "gptq" or name in DENSE_FOR_STOCK
    model = build(folder, "qwen3" if is_dense else "qwen3_moe", **experts, **heads)
    routers = [] if is_dense else ["model.layers.1.mlp.gate"]  # The first layer is dense.
    flags = ["--moe-backend", "emulation" if weights["type"] == "int" else "triton"]
    if weights.get("group_size") == 32:  # too few for Machete
        flags += ["--linear-backend", "triton"]
    is_int8 = weights["type"] == "int" and weights["num_bits"] == 8
    if is_int8 or "scale_dtype" in weights:  # Stock chooses, and may need Marlin for them.
        flags = []
    return model, quantise_model(model, name, routers), flags


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", [*sorted(CHECKPOINTS.keys() - NOT_FOR_STOCK), "gpt-oss"])
def test_stock_vllm_reads_the_same_files_alike(tmp_path, name):
    """Each engine is held to Transformers, on its own tokens. A wrong layout is off by about 1."""
    model, checkpoint, kernels = for_stock(tmp_path, name)
    flag = ["--quantization", name] if name.startswith("fp8_per") else []

    def error(*arguments, **variables):
        completions, _ = answers(checkpoint, "bfloat16", *flag, *arguments, **variables)
        exact = transformers_log_probabilities(model, completions, torch.float32)
        return (torch.cat([values for _, values in completions]) - exact).abs().mean()

    ours = error()
    with mock.patch.object(Server, "call"):  # The probe knows only our runner.
        stock = error("--enforce-eager", *kernels, **STOCK)
    assert stock < 0.25
    assert ours <= 1.25 * stock
