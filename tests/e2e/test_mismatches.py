"""A checkpoint that does not match its model stops the start with the tensors' names."""

import json

import pytest
import safetensors.torch
import torch

from tests.e2e import forked
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import build_family
from vllm_plugin.errors import UnsupportedError

slow = pytest.mark.slow
LAYER = "model.layers.1."


def change(model, drop=(), add=(), **config):
    path = model / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    for name in drop:
        del weights[name]
    safetensors.torch.save_file(weights | dict(add), path, {"format": "pt"})
    return change_config(model, **config)


def change_config(model, **config):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return model


def lacking(model_type, name):
    return model_type, {"drop": [name]}, f"{name} is missing"


MISMATCHES = {
    "a whole matrix": lacking("llama", LAYER + "mlp.down_proj.weight"),
    "a part of a fused one": lacking("qwen3", LAYER + "self_attn.k_proj.weight"),
    "a bias": lacking("qwen2", LAYER + "self_attn.v_proj.bias"),
    "one expert's": lacking("qwen3_moe", LAYER + "mlp.experts.7.up_proj.weight"),
    "the head": lacking("qwen3", "lm_head.weight"),
    "a norm": lacking("qwen3", "model.norm.weight"),
    "a narrower MLP": ("qwen3", {"intermediate_size": 128}, "0.mlp.down_proj.weight has the shape"),
    "a wider MLP": ("qwen3", {"intermediate_size": 192}, "_proj.weight, of the shape"),
    "narrower experts": ("qwen3_moe", {"moe_intermediate_size": 32}, "experts.0.down_proj.weight"),
    "fewer KV heads": ("qwen3", {"num_key_value_heads": 1}, "k_proj.weight has the shape [64, 96]"),
    "fewer layers": ("llama", {"num_hidden_layers": 1}, LAYER),
    "fewer layers, the next of another kind": ("deepseek_v2", {"num_hidden_layers": 1}, LAYER),
    "no shared expert": ("deepseek_v2", {"n_shared_experts": 0}, LAYER + "mlp.shared_experts"),
    "biases that are off": ("llama", {"mlp_bias": False}, "mlp.down_proj.bias has no place"),
}
ALWAYS_RUN = ("one expert's", "a narrower MLP")


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[] if name in ALWAYS_RUN else [slow]) for name in MISMATCHES]
)
def test_a_mismatch_is_named(tmp_path, case):
    model_type, changes, named = MISMATCHES[case]
    model = change(build_family(tmp_path, model_type), **changes)
    with pytest.raises(UnsupportedError) as refusal, forked.engine(model):
        pass
    assert named in str(refusal.value)


DOWN = LAYER + "mlp.down_proj."
QUANTISED = {  # the format, the changes, and what the message has
    "scales of more rows": (
        "fp8 in blocks",
        {"add": {DOWN + "weight_scale_inv": torch.ones(2, 2)}},
        "needs a weight_scale_inv of [1, 2], not [2, 2]",
    ),
    "inputs in another order": (
        "gptq",
        {"add": {DOWN + "g_idx": torch.arange(192).int() % 6}},
        DOWN + "g_idx reorders",
    ),
    "other zero points": (
        "gptq",
        {"add": {DOWN + "qzeros": torch.full((6, 16), 0x33333333, dtype=torch.int32)}},
        DOWN + "qzeros",
    ),
    "no global scale": (
        "modelopt nvfp4",
        {"drop": [DOWN + "weight_scale_2"]},
        DOWN + "weight_scale_2 is missing",
    ),
    "no global scale for a part": (
        "compressed nvfp4",
        {"drop": [LAYER + "self_attn.k_proj.weight_global_scale"]},
        "k_proj.weight_global_scale is missing",
    ),
    "no exponents": (
        "compressed mxfp4",
        {"drop": [DOWN + "weight_scale"]},
        DOWN + "weight_scale is missing",
    ),
    "NVFP4's scales in MXFP4": (
        "compressed mxfp4",
        {"add": {DOWN + "weight_scale": torch.ones(128, 12).to(torch.float8_e4m3fn)}},
        DOWN + "weight_scale, of the shape",
    ),
    "smaller groups": (
        "modelopt nvfp4",
        {"add": {DOWN + "weight_scale": torch.ones(128, 24).to(torch.float8_e4m3fn)}},
        DOWN + "weight_scale has the shape [128, 24]",
    ),
    "a scale for each input": (
        "modelopt nvfp4",
        {"add": {DOWN + "pre_quant_scale": torch.rand(192)}},
        DOWN + "pre_quant_scale",
    ),
    "zero points of symmetric weights": (
        "compressed w8a8",
        {"add": {DOWN + "weight_zero_point": torch.ones(128, 1, dtype=torch.int8)}},
        DOWN + "weight_zero_point",
    ),
    "an unquantised matrix beside its scales": (
        "compressed fp8 by channel",
        {"add": {DOWN + "weight": torch.full((128, 192), 0.013)}},
        "ask for torch.float8_e4m3fn, not torch.float32",
    ),
    "packed codes in floats": (
        "gptq",
        {"add": {DOWN + "qweight": torch.ones(24, 128)}},
        "ask for torch.int32, not torch.float32",
    ),
    "a global scale of 0": (
        "compressed nvfp4",
        {"add": {DOWN + "weight_global_scale": torch.zeros(1)}},
        "cannot be 0",
    ),
    "a scale for keys, and none for values": (
        "modelopt fp8",
        {"add": {"model.layers.1.self_attn.k_proj.k_scale": torch.tensor(0.02)}},
        "model.layers.1.self_attn.v_proj.v_scale is missing",
    ),
    "a scale for values, and none for keys": (
        "gptq",
        {"add": {"model.layers.1.self_attn.v_scale": torch.tensor(0.02)}},
        "model.layers.1.self_attn.k_scale is missing",
    ),
    "a narrower MLP, quantised as it loads": (
        "fp8_per_block",
        {"intermediate_size": 128},
        DOWN + "weight has the shape [128, 192]",
    ),
}


@slow
@pytest.mark.parametrize("case", QUANTISED)
def test_a_quantised_mismatch_is_named(tmp_path, case):
    name, changes, named = QUANTISED[case]
    sizes = TINY | {"hidden_size": 128, "intermediate_size": 192}
    model = change(quantise_model(build_model(tmp_path / "m", "llama", **sizes), name), **changes)
    online = {"quantization": name, "dtype": "float16"} if name == "fp8_per_block" else {}
    with pytest.raises(UnsupportedError) as refusal, forked.engine(model, **online):
        pass
    assert named in str(refusal.value)


@slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("case", "arguments"), [("a narrower MLP", "-tp 2"), ("one expert's", "-tp 2 -ep")]
)
def test_ranks_find_it_together(tmp_path, capsys, case, arguments):
    model_type, changes, named = MISMATCHES[case]
    model = change(build_family(tmp_path, model_type), **changes)
    engine = serve(model, "--skip-tokenizer-init", *arguments.split())
    with pytest.raises(RuntimeError, match="did not start"), engine:
        pass
    assert named in capsys.readouterr().out


@slow
def test_tensors_that_change_nothing_may_be_left_over(tmp_path):
    model = build_family(tmp_path / "clean", "qwen3")
    extras = {"mlp.up_proj.bias": torch.zeros(160), "self_attn.rotary_emb.inv_freq": torch.ones(16)}
    extras = {LAYER + name: tensor for name, tensor in extras.items()}
    served = change(build_family(tmp_path / "served", "qwen3"), add=extras)
    with forked.engine(served) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))


@slow
def test_vllms_switch_turns_the_check_off(tmp_path):
    model = change(build_family(tmp_path, "llama"), num_hidden_layers=1)
    with forked.engine(model, model_loader_extra_config={"enable_weights_track": False}) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))


@slow
def test_an_old_gpt_bigcodes_causal_mask_may_be_left_over(tmp_path):
    model = build_family(tmp_path / "clean", "gpt_bigcode")
    mask = {"transformer.bias": torch.ones(512, 512).tril().bool()}
    with forked.engine(change(build_family(tmp_path / "served", "gpt_bigcode"), add=mask)) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))


@slow
def test_zero_shared_experts_are_saved_as_empty_tensors(tmp_path):
    model = build_family(tmp_path, "deepseek_v3", n_shared_experts=0)
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))


def pickle_with_head(model, change_head):
    """Replaces the safetensors file with torch's, which vLLM cannot search for a head."""
    weights = safetensors.torch.load_file(model / "model.safetensors")
    head = {"lm_head.weight": change_head(weights["model.embed_tokens.weight"])}
    torch.save(head | weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    return model


@slow
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "phi3"])
def test_a_tied_head_with_one_row_of_its_own_is_named(tmp_path, model_type):
    model = build_family(tmp_path, model_type, tie_word_embeddings=True)
    pickle_with_head(model, lambda embedding: embedding.index_fill(0, torch.tensor(317), 1.0))
    refusal = pytest.raises(UnsupportedError, match=r"lm_head\.weight differs from the embedding")
    with refusal, forked.engine(model):
        pass
    with forked.engine(change_config(model, tie_word_embeddings=False)) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))


@slow
def test_a_tied_head_may_be_pickled_beside_its_embedding(tmp_path):
    model = build_family(tmp_path, "llama", tie_word_embeddings=True)
    with forked.engine(pickle_with_head(model, lambda embedding: embedding)) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))


@slow
def test_a_second_file_may_repeat_a_tensor_but_not_change_it(tmp_path):
    model, name = build_family(tmp_path, "llama"), DOWN + "weight"
    weight = safetensors.torch.load_file(model / "model.safetensors")[name]
    safetensors.torch.save_file({name: weight}, model / "model_old.safetensors")
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))
    safetensors.torch.save_file({name: weight * 1.01}, model / "model_old.safetensors")
    refusal = pytest.raises(UnsupportedError, match=f"{name} is in several files")
    with refusal, forked.engine(model):
        pass


@slow
def test_a_whole_file_beside_indexed_shards_must_equal_them(tmp_path):
    model, name, shard = (
        build_family(tmp_path, "llama"),
        DOWN + "weight",
        "model-1-of-1.safetensors",
    )
    weights = safetensors.torch.load_file(model / "model.safetensors")
    safetensors.torch.save_file(weights, model / shard)
    index = {"weight_map": dict.fromkeys(weights, shard)}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))
    safetensors.torch.save_file(weights | {name: weights[name] * 1.01}, model / shard)
    refusal = pytest.raises(UnsupportedError, match=f"{name} is in several files")
    with refusal, forked.engine(model):
        pass
