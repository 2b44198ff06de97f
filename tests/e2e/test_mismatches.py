"""A checkpoint that does not match its model stops the start with the tensors' names."""

import json

import pytest
import safetensors.torch
import torch

from tests.e2e import forked
from tests.e2e.seeded import assert_equal_in_fp32, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import DECODER, build_family
from vllm_plugin.errors import UnsupportedError

slow = pytest.mark.slow
LAYER = "model.layers.1."
VLLMS_MODEL = {"hf_overrides": {"a_key_of_next_year": 1}}


def change(model, drop=(), add=(), **config):
    path = model / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    for name in drop:
        del weights[name]
    safetensors.torch.save_file(weights | dict(add), path, {"format": "pt"})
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
    "biases that are off": ("llama", {"mlp_bias": False}, "mlp.down_proj.bias has no place"),
}
ALWAYS_RUN = ("one expert's", "a narrower MLP")


@pytest.mark.parametrize("settings", [{}, VLLMS_MODEL], ids=["decoder", "vllm"])
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[] if name in ALWAYS_RUN else [slow]) for name in MISMATCHES]
)
def test_a_mismatch_is_named(tmp_path, case, settings):
    model_type, changes, named = MISMATCHES[case]
    model = change(build_family(tmp_path, model_type), **changes)
    with pytest.raises(UnsupportedError) as refusal, forked.engine(model, **settings):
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
@pytest.mark.parametrize("settings", [{}, VLLMS_MODEL], ids=["decoder", "vllm"])
def test_tensors_that_change_nothing_may_be_left_over(tmp_path, settings):
    model = build_family(tmp_path / "clean", "qwen3")
    extras = {"mlp.up_proj.bias": torch.zeros(160), "self_attn.rotary_emb.inv_freq": torch.ones(16)}
    extras = {LAYER + name: tensor for name, tensor in extras.items()}
    served = change(build_family(tmp_path / "served", "qwen3"), add=extras)
    with forked.engine(served, **settings) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))
        assert (call(forked.model_name) == DECODER) == (not settings)


@slow
def test_vllms_switch_turns_the_check_off(tmp_path):
    model = change(build_family(tmp_path, "llama"), num_hidden_layers=1)
    with forked.engine(model, model_loader_extra_config={"enable_weights_track": False}) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([9], 320)))
