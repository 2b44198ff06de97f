"""Features that deployments use together, held to the same references as each one alone."""

import pytest

from tests.e2e import test_families, test_hybrid, test_lora, test_speculation, test_vision
from tests.e2e.drafters import LOOKUP, build_deepseek, build_eagle3
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, PROMPTS, build_family
from tests.e2e.test_gemma4 import EXPERTS, GEMMA4
from tests.e2e.test_parallel import EP, needs, one_front_end
from tests.e2e.test_quantised import SIZES, build
from tests.e2e.test_speculation import drafting

pytestmark = pytest.mark.slow

TWO_DELTA_HEADS = test_hybrid.QWEN3_5 | {"linear_num_key_heads": 2}


def check(model, *arguments, served=None):
    with serve(served or model, "--dtype", "float32", *arguments) as server:
        completions = complete(server, PROMPTS, 5)
    assert_equal_in_fp32(model, completions)


def on_two_ranks(*flags):
    cases = [pytest.param(text.split(), id=text, marks=needs(2)) for text in flags]
    return pytest.mark.parametrize("arguments", cases)


@on_two_ranks("-tp 2", "-tp 2 --fully-sharded-loras", "-pp 2")
def test_adapters_on_two_ranks(tmp_path, arguments):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    assert test_lora.check(tmp_path, model, *arguments)


def test_adapters_on_quantised_weights(tmp_path):
    model = build(tmp_path, "qwen3")
    assert test_lora.check(tmp_path, model, served=quantise_model(model, "awq"))


def test_adapters_with_drafts(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    assert test_lora.check(tmp_path, model, *drafting(**LOOKUP))


def test_adapters_in_transformers_layers(tmp_path):
    model = build_model(tmp_path / "model", "llama", **TINY)
    assert test_lora.check(tmp_path, model, "--model-impl", "transformers")


@on_two_ranks("-tp 2", "-pp 2")
def test_eagle3_on_two_ranks(tmp_path, arguments):
    model, drafter = build_eagle3(tmp_path)
    test_speculation.check(model, *arguments, **drafter)


@on_two_ranks("-pp 2")
def test_drafts_cross_windows_and_stages(tmp_path, arguments):
    model = build_family(tmp_path, "gemma2", vocab_size=test_speculation.VOCABULARY)
    test_speculation.check(model, *arguments, **LOOKUP)


@on_two_ranks(f"-tp 2 {EP}", "-pp 2")
def test_deepseek_in_fp8_with_its_drafter(tmp_path, arguments):
    sizes = SIZES["deepseek_v3"] | {"moe_intermediate_size": 256, "v_head_dim": 64}
    model, _ = build_deepseek(tmp_path / "model", **sizes)
    checkpoint = quantise_model(model, "fp8 in blocks", ["model.layers.2.eh_proj"])
    test_speculation.check(model, *arguments, served=checkpoint, method="mtp")


@on_two_ranks("-dp 2", f"-dp 2 {EP}", "-pp 2")
def test_quantised_experts_on_two_ranks(tmp_path, arguments):
    model = build(tmp_path, "qwen3_moe", mlp_only_layers=[])  # vLLM wants experts on each stage.
    if "-dp" in arguments:
        arguments = *arguments, *one_front_end()
    check(model, *ENGINE, *arguments, served=quantise_model(model, "awq"))


@on_two_ranks("-tp 2", "-tp 2 --mm-encoder-tp-mode data", "-pp 2")
def test_images_on_two_ranks(tmp_path, arguments):
    test_vision.check(test_vision.build_qwen3_vl(tmp_path, deepstack=[0]), 48, *arguments)


@pytest.mark.interpreter
@on_two_ranks("-tp 2", "-pp 2")
def test_linear_attention_on_two_ranks(tmp_path, arguments):
    model = build_model(tmp_path, "qwen3_5_text", **TWO_DELTA_HEADS)
    check(model, *test_hybrid.ENGINE, *arguments)


@pytest.mark.interpreter
def test_linear_attention_on_quantised_weights(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "linear_value_head_dim": 64}
    model = build_model(tmp_path / "model", "qwen3_5_text", **(TWO_DELTA_HEADS | sizes))
    gates = [f"model.layers.{layer}.linear_attn.in_proj_{x}" for layer in (0, 2) for x in "ab"]
    check(model, *test_hybrid.ENGINE, served=quantise_model(model, "fp8 in blocks", gates))


def test_images_with_drafts(tmp_path):
    test_vision.check(test_vision.build_qwen3_vl(tmp_path, deepstack=[0]), 48, *drafting(**LOOKUP))


def test_gemma4_on_quantised_weights(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "hidden_size_per_layer_input": 0}
    model = build_model(tmp_path / "model", "gemma4_text", **(GEMMA4 | sizes))
    test_families.check(model, "--block-size", 16, served=quantise_model(model, "compressed int4"))


@on_two_ranks("-tp 2")
def test_gemma4_on_two_ranks(tmp_path, arguments):
    model = build_model(tmp_path, "gemma4_text", **GEMMA4, **EXPERTS)
    test_families.check(model, "--block-size", 16, *arguments)
