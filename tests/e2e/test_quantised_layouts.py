"""Checkpoints that quantise only some layers, or store them in a family's own way."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.e2e import seeded_vision
from tests.e2e.forked import complete, engine, is_fused, runner
from tests.e2e.quantised import MATRICES, quantise_matrix, quantise_model, save_pair, settings_of
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.test_families import build_family
from tests.e2e.test_hybrid import EXPERTS as HYBRID_EXPERTS
from tests.e2e.test_hybrid import QWEN3_5
from tests.e2e.test_vision import rope
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([7], TINY["vocab_size"])  # too few rows for a GPU to round them to FP8
SMALL = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 128, "mlp_only_layers": []}
SIZES = {"qwen3_moe": EXPERTS, "deepseek_v3": {"moe_intermediate_size": 128, "head_dim": 16}}


def build(folder, model_type, **changes):
    return build_family(folder / "model", model_type, **SMALL | SIZES.get(model_type, {}) | changes)


def check(model, checkpoint, **settings):
    """Returns whether its layers were fused."""
    with engine(checkpoint, **settings) as call:
        completions, fused = call(complete, PROMPTS), call(is_fused)
    assert_equal_in_fp32(model, completions)
    return fused


def online(name):
    return {"quantization": name, "dtype": "float16"}  # vLLM refuses the flag in fp32


def modules_in(model, pattern):
    names = load_file(model / "model.safetensors")
    return [name.removesuffix(".weight") for name in names if re.search(pattern, name)]


@pytest.mark.parametrize("name", ["gptq", "compressed fp8 by channel"])
def test_a_quantised_router_is_fused(tmp_path, name):
    model = build(tmp_path, "qwen3_moe", num_hidden_layers=1)
    assert check(model, quantise_model(model, name, modules=rf"{MATRICES}|\.gate$"))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("qwen3_moe", "gptq"), ("mixtral", "gptq"), ("mixtral", "compressed fp8 by tensor")],
)
def test_one_layers_experts_are_left_plain(tmp_path, model_type, name):
    model = build(tmp_path, model_type)
    checkpoint = quantise_model(model, name, modules_in(model, r"layers\.0\..*\.experts\."))
    assert check(model, checkpoint)


def quantised_layers(llm):
    modules = runner(llm).get_model().named_modules()
    return [name for name, module in modules if "quantised" in vars(module)]


def test_the_flags_ignore_list_names_mixtrals_experts_as_its_checkpoint_does(tmp_path):
    flags = {"quantization_config": {"ignore": ["*.0.block_sparse_moe.experts", "*_proj"]}}
    with engine(build(tmp_path, "mixtral"), **online("fp8_per_tensor"), **flags) as call:
        assert call(quantised_layers) == ["model.layers.1.block_sparse_moe.experts.routed_experts"]


def quantise_stack(name, stack):
    """Returns the stacked tensors by their suffixes, and the values."""
    stored, values = zip(*(quantise_matrix(name, matrix) for matrix in stack), strict=True)
    return {key: torch.stack([each[key] for each in stored]) for key in stored[0]}, torch.stack(
        values
    )


@pytest.mark.parametrize("name", ["compressed fp8 by channel", "fp8 in blocks", "compressed int4"])
def test_granites_stacked_experts(tmp_path, name):
    model = build(tmp_path, "granitemoe", num_hidden_layers=1)
    values, stored = load_file(model / "model.safetensors"), {}
    for key, weight in values.items():
        tensors = {"weight": weight}
        if key.endswith("put_linear.weight"):
            tensors, values[key] = quantise_stack(name, weight)
        stored |= {key.removesuffix("weight") + suffix: t for suffix, t in tensors.items()}
    assert len(stored) > len(values)
    settings = settings_of(name, modules_in(model, "_proj"))
    assert check(model, save_pair(model, stored, values, settings))


def test_granites_stacks_may_stay_plain_without_being_listed(tmp_path):
    model = build(tmp_path, "granitemoe", num_hidden_layers=1)
    assert check(model, quantise_model(model, "compressed fp8 by channel"))


def test_gpt_bigcodes_list_names_its_own_modules(tmp_path):
    model = build(tmp_path, "gpt_bigcode", num_hidden_layers=1)
    left_out = ["transformer.h.0.mlp.c_proj"]
    checkpoint = quantise_model(model, "compressed fp8 by channel", left_out, modules=r"\.c_\w+$")
    assert check(model, checkpoint)


def test_minimax_m2s_spelling_of_fp8(tmp_path):
    sizes = TINY | SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 32}
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True}
    model = build_model(tmp_path / "model", "minimax_m2", **sizes, **routing)
    checkpoint = quantise_model(model, "fp8 in blocks")
    settings = settings_of("fp8 in blocks", ["gate"]) | {"fmt": "float8_e4m3fn"}
    check(model, checkpoint, hf_overrides={"quantization_config": settings})


def test_qwen3_vls_stacked_experts_have_transposed_scales(tmp_path):
    """Their matrices are [experts, inputs, outputs] on disk, and their scales alike."""
    experts = EXPERTS | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    text = TINY | rope(6, 5, 5) | experts | {"num_hidden_layers": 1, "norm_topk_prob": True}
    model = seeded_vision.build_qwen(
        tmp_path / "model", "qwen3_vl_moe", text, deepstack_visual_indexes=[]
    )
    reference = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    stored, left_out = {}, []
    for key, weight in reference.state_dict().items():
        if ".experts." in key:
            tensors, values = quantise_stack("fp8 in blocks", weight)
            weight.copy_(values)
            stored |= {key + suffix.removeprefix("weight"): t.mT for suffix, t in tensors.items()}
        else:
            stored[key] = weight
            left_out.append(key.removesuffix(".weight"))
    checkpoint = save_pair(model, stored, {}, settings_of("fp8 in blocks", left_out))
    with engine(checkpoint, skip_tokenizer_init=False, language_model_only=True) as call:
        ((tokens, served),) = call(complete, random_prompts([9], len(seeded_vision.LETTERS)))
    with torch.inference_mode():
        exact = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    torch.testing.assert_close(served, exact[range(len(served)), tokens[1:]], rtol=0, atol=2e-4)


def by_expert(weights):
    """Yields the weights, with each expert's matrices apart."""
    for key, weight in weights.items():
        stack, _, fused = key.rpartition(".")
        if not stack.endswith("experts"):
            yield key, weight
            continue
        parts = fused.split("_")[:-1]
        for part, matrices in zip(parts, weight.chunk(len(parts), 1), strict=True):
            yield from ((f"{stack}.{n}.{part}_proj.weight", m) for n, m in enumerate(matrices))


@pytest.mark.parametrize("drafts", [False, True], ids=["alone", "with its drafter"])
def test_qwen3_5_in_modelopts_mixed_precision(tmp_path, drafts):
    """As NVIDIA publishes it: FP8 attention, NVFP4 MLPs and head, and an unquantised drafter."""
    text = QWEN3_5 | HYBRID_EXPERTS | rope(2, 1, 1) | {"mtp_num_hidden_layers": 1}
    model = seeded_vision.build_qwen(tmp_path / "model", "qwen3_5_moe", text)
    reference = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    formats = {r"attn\.(\w+_proj|in_proj_(qkv|z))$": "FP8", r"mlp\..*_proj$|lm_head": "W4A16_NVFP4"}
    stored = {
        f"mtp.{n}.weight": torch.ones(96)
        for n in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    stored["mtp.fc.weight"], layers = torch.randn(96, 192) / 14, {}
    for key, weight in by_expert(reference.state_dict()):
        module = key.removesuffix(".weight")
        if ".layers.1." in key:
            stored[f"mtp.layers.0.{key.partition('.layers.1.')[2]}"] = weight.clone()
        if algorithm := next((a for rule, a in formats.items() if re.search(rule, module)), None):
            name = "modelopt fp8" if algorithm == "FP8" else "modelopt nvfp4"
            tensors, values = quantise_matrix(name, weight)
            weight.copy_(values)
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
            layers[re.sub(r"(?<=experts)\..*", "", module)] = {"quant_algo": algorithm}
        else:
            stored[key] = weight
    assert "lm_head" in layers
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "ignore": ["mtp*"]}
    checkpoint = save_pair(model, stored, {}, settings | {"quantized_layers": layers})
    options = (
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}} if drafts else {}
    )
    with engine(checkpoint, skip_tokenizer_init=False, language_model_only=True, **options) as call:
        ((tokens, served),) = call(complete, random_prompts([9], len(seeded_vision.LETTERS)))
        assert call(is_fused)
    with torch.inference_mode():
        exact = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    torch.testing.assert_close(served, exact[range(len(served)), tokens[1:]], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "compressed w8a8", "compressed mxfp8"])
def test_dummy_weights_give_finite_answers(tmp_path, name):
    checkpoint = quantise_model(build(tmp_path, "qwen3_moe", num_hidden_layers=1), name)
    with engine(checkpoint, load_format="dummy", dtype="bfloat16") as call:
        ((_, served),) = call(complete, PROMPTS)
    assert served.isfinite().all()


MISTRALS_NAMES = {
    "model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention", "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2",
    "up_proj": "w3", "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo",
    "weight_scale_inv": "qscale_weight", "weight_scale": "qscale_weight",
    "input_scale": "qscale_act",
}  # fmt: skip
E4M3 = {"qformat_weight": "fp8_e4m3"}
MISTRALS_SETTINGS = {
    "fp8 by tensor": E4M3 | {"qscheme_act": "TENSOR"},
    "fp8 in blocks": E4M3 | {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK"}
    | {"block_size_out": 128, "block_size_in": 128},
    "compressed fp8 by channel": settings_of("compressed fp8 by channel"),
}  # fmt: skip


def in_mistrals_format(tmp_path, name, names):
    """Returns a model, and its checkpoint with the tensors renamed by `names`."""
    model = build(tmp_path, "mistral", num_hidden_layers=1, hidden_size=256, sliding_window=None)
    (native := tmp_path / "native").mkdir()
    tensors = {
        f"layers.0.attention.{letter}_fake_quantizer.qscale_act": torch.tensor(0.5)
        for letter in "qkv"
    }
    for key, tensor in load_file(quantise_model(model, name) / "model.safetensors").items():
        if re.search("[qk]_proj", key) and tensor.ndim and len(tensor) > 2:  # Pairs are neighbours.
            tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        for old, new in names.items():
            key = key.replace(old, new)
        tensors[key] = tensor.contiguous()
    save_file(tensors, native / "consolidated.safetensors")
    settings = MISTRALS_SETTINGS.get(name) or settings_of(name)
    params = {"dim": 256, "n_layers": 1, "head_dim": 32, "hidden_dim": 128, "n_heads": 4}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-6, "vocab_size": 320, "rope_theta": 1e4}
    params |= {"max_position_embeddings": 512, "quantization": settings}
    (native / "params.json").write_text(json.dumps(params))
    return model, native


@pytest.mark.parametrize("name", MISTRALS_SETTINGS)
def test_fp8_in_mistrals_own_format(tmp_path, name):
    assert check(*in_mistrals_format(tmp_path, name, MISTRALS_NAMES))


def test_mistrals_format_with_compressed_tensors_names_for_scales(tmp_path):
    names = {old: new for old, new in MISTRALS_NAMES.items() if "scale" not in old}
    assert check(*in_mistrals_format(tmp_path / "fp8", "compressed fp8 by channel", names))
    with pytest.raises(UnsupportedError, match=r"w[qk]\.weight_packed, packed queries or keys"):
        check(*in_mistrals_format(tmp_path / "int4", "compressed int4", names))
