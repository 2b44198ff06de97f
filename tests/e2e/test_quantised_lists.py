"""Checkpoints whose lists of quantised layers are silent, or use other names than vLLM's layers.

The lists are those that AutoRound, llm-compressor and ModelOpt write for such models.
"""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from tests.e2e import seeded_vision
from tests.e2e.forked import complete, engine
from tests.e2e.quantised import MATRICES, quantise_matrix, quantise_model, save_pair, settings_of
from tests.e2e.seeded import build_model, random_prompts
from tests.e2e.test_gemma4 import EXPERTS as GEMMAS_EXPERTS
from tests.e2e.test_gemma4 import GEMMA4
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5
from tests.e2e.test_quantised_layouts import build, by_expert, check, modules_in
from tests.e2e.test_vision import rope
from tests.e2e.tiny_configs import tiny_config
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 128, "intermediate_size": 128}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
FULL_ATTENTION = r"model\.language_model\.layers\.1\.self_attn"
SHARED = "model.language_model.layers.0.mlp.shared_expert"
# The settings, and the format of the modules that each pattern matches.
QWENS = {
    "AutoRound leaves routers and experts unlisted": (
        AUTO_ROUND
        | {"block_name_to_quantize": "model.language_model.layers"}
        | {"extra_config": {".*in_proj_[ab]": {"bits": 16}, ".*_expert_gate": {"bits": 16}}},
        {r"(attn|shared_expert)\.\w+_proj$|in_proj_(qkv|z)|1\.mlp\.experts": "gptq"},
    ),
    "GPTQ's rules have the checkpoint's prefix": (
        settings_of("gptq")
        | {"modules_in_block_to_quantize": [["self_attn", "mlp.shared_expert.", "mlp.experts.0"]]}
        | {
            "dynamic": {
                f"+:.*{FULL_ATTENTION}.*": {"bits": 8, "group_size": -1},
                f"-:.*{re.escape(SHARED)}.*": {},
            }
        },
        {FULL_ATTENTION: "gptq in eight bits by channel", r"experts|1\.mlp\.\w+t\.": "gptq"},
    ),
    "ModelOpt quantises a shared expert alone": (
        settings_of("modelopt fp8")
        | {"quant_algo": "MIXED_PRECISION"}
        | {
            "quantized_layers": {
                f"{SHARED}.{part}_proj": {"quant_algo": "FP8"} for part in ("gate", "up", "down")
            }
        },
        {rf"{SHARED}\.": "modelopt fp8"},
    ),
}


@pytest.mark.parametrize("case", QWENS)
def test_qwen3_5_with_images(tmp_path, case):
    settings, formats = QWENS[case]
    text = QWEN3_5 | EXPERTS | rope(2, 1, 1) | {"num_hidden_layers": 2}
    text |= {"layer_types": QWEN3_5["layer_types"][:2], "moe_intermediate_size": 32}
    text |= {"shared_expert_intermediate_size": 32}
    model = seeded_vision.build_qwen(tmp_path / "model", "qwen3_5_moe", text)
    reference, stored = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32), {}
    for key, weight in by_expert(reference.state_dict()):
        module, tensors = key.removesuffix(".weight"), {}
        name = next((name for rule, name in formats.items() if re.search(rule, module)), None)
        if name and weight.ndim == 2:
            tensors, values = quantise_matrix(name, weight)
            weight.copy_(values)
        stored |= {f"{module}.{suffix}": each for suffix, each in tensors.items()} or {key: weight}
    checkpoint = save_pair(model, stored, {}, settings)
    with engine(checkpoint, skip_tokenizer_init=False, language_model_only=True) as call:
        ((tokens, served),) = call(complete, random_prompts([7], len(seeded_vision.LETTERS)), 1)
    with torch.inference_mode():
        exact = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    torch.testing.assert_close(served, exact[range(len(served)), tokens[1:]], rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "part"), [("awq", "self_attn"), ("gptq", "self_attn"), ("compressed nvfp4", "mlp")]
)
def test_gemma4_has_no_v_proj_and_its_layers_have_a_tensor_of_their_own(tmp_path, name, part):
    """Its stacked experts stay plain too, and no list names them."""
    depth = {"num_hidden_layers": 2, "layer_types": GEMMA4["layer_types"][:2]}
    model = build_model(tmp_path / "model", "gemma4_text", **GEMMA4 | GEMMAS_EXPERTS | WIDE | depth)
    assert "model.layers.1.self_attn.v_proj.weight" not in load_file(model / "model.safetensors")
    left_out = [module for module in modules_in(model, r"proj\.weight") if part not in module]
    assert check(model, quantise_model(model, name, left_out, modules=rf"{part}\.\w+_proj$"))


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("modelopt fp8", MATRICES),
        ("compressed int4", MATRICES),
        ("compressed int4", f"{MATRICES}|lm_head"),
        ("compressed nvfp4", f"{MATRICES}|lm_head"),
    ],
)
def test_the_files_tell_whether_an_unlisted_head_is_quantised(tmp_path, name, modules):
    model = build(tmp_path, "qwen3", num_hidden_layers=1, tie_word_embeddings=False)
    config = quantise_model(model, name, modules=modules) / "config.json"
    settings = json.loads(config.read_text())
    settings["quantization_config"]["ignore"].remove("lm_head")
    config.write_text(json.dumps(settings))
    assert check(model, config.parent)


def build_with_quantised_attention(folder, model_type, name, **sizes):
    model = build_model(folder / "model", model_type, **tiny_config(model_type) | WIDE | sizes)
    attention = r"self_attn\.\w+_proj$|query_key_value$"
    left_out = [m for m in modules_in(model, r"\.weight$") if not re.search(attention, m)]
    return model, quantise_model(model, name, left_out, modules=attention)


def test_llama4s_reordered_queries_and_keys_may_be_packed_by_row(tmp_path):
    check(*build_with_quantised_attention(tmp_path, "llama4_text", "compressed int4"))


@pytest.mark.parametrize("model_type", ["bloom", "falcon"])
@pytest.mark.parametrize("name", ["compressed int4", "modelopt nvfp4"])
def test_a_reordered_matrix_may_have_tensors_without_rows(tmp_path, model_type, name):
    check(*build_with_quantised_attention(tmp_path, model_type, name, ffn_hidden_size=512))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama4_text", "gptq"),
        ("llama4_text", "awq"),
        ("llama4_text", "compressed int4 with zero points"),
        ("bloom", "gptq"),
    ],
)
def test_a_format_that_a_models_loader_cannot_reorder_is_refused(tmp_path, model_type, name):
    with pytest.raises(UnsupportedError, match="whose outputs vLLM reorders"):
        check(*build_with_quantised_attention(tmp_path, model_type, name))
