"""The decoder takes a model only if it understands all of its config."""

import json

import pytest
from transformers import AutoConfig
from vllm.config import ModelConfig

from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import TINY
from vllm_plugin.models.coverage import describe, obstacles

pytestmark = pytest.mark.xdist_group("refusals")

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}


def model_config(folder, model_type, dtype="bfloat16", **changes):
    """The changes go into the file as a person would write them."""
    entry = FAMILIES[model_type]
    config = AutoConfig.for_model(model_type, **TINY | entry.tiny).to_dict()
    if {"rope_scaling", "partial_rotary_factor"} & changes.keys():
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    changes.setdefault("architectures", [entry.architecture])
    (folder / "config.json").write_text(json.dumps(config | changes))
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype=dtype)


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 1.0}}, "rope_type"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"is_causal": None}, "is_causal"),
        ("llama", {"a_key_of_next_year": False}, "a_key_of_next_year"),
        ("mistral", {"architectures": ["LlamaForCausalLM"], "sliding_window": None}, "model_type"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"approximate_experts": {"1": [2]}}, "approximate_experts"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 32}, "shared_expert_intermediate_size"),
        ("deepseek_v2", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v2", {"dtype": "float16"}, "routed_scaling_factor in float16"),
    ],
)
def test_what_it_does_not_know_sends_the_model_to_vllm(tmp_path, model_type, changes, named):
    config = model_config(tmp_path, model_type, **changes)
    assert describe(config) is None
    assert named in " ".join(obstacles(config))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"rope_scaling": None, "sliding_window": None, "partial_rotary_factor": 1.0}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}, "unsloth_fixed": True}),
        ("llama", {"rope_scaling": YARN, "torch_dtype": "float16", "_name_or_path": "a/b"}),
        ("mistral", {"attention_bias": False, "mlp_bias": False}),
        ("qwen3_moe", {"max_window_layers": 48, "shared_expert_intermediate_size": 0}),
        ("deepseek_v2", {"aux_loss_alpha": 0.001, "seq_aux": True, "scoring_func": "softmax"}),
    ],
)
def test_keys_that_change_nothing_keep_it_there(tmp_path, model_type, changes):
    config = model_config(tmp_path, model_type, **changes)
    assert obstacles(config) == []
    assert describe(config) is not None
