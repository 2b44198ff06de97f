"""Mamba2, its hybrids and Kimi Linear: vLLM's Triton kernels beside our attention and experts."""

import json
from unittest import mock

import pytest

from tests.e2e import forked
from tests.e2e.architectures import build, prepare_child
from tests.e2e.schedules import PROMPTS, assert_equal_on_any_schedule
from tests.e2e.seeded import assert_equal_in_fp32, complete
from tests.e2e.server import serve
from tests.e2e.test_reload import reload_path, with_other_weights
from tests.e2e.tiny_configs import HAS_OLD_MAMBA2
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]  # A GPU does not take them in fp32.

KIMI = "KimiLinearForCausalLM"
needs_kimi = pytest.mark.skipif(is_older_than("0.36.0"), reason="Kimi Linear is refused")
# Settings as published checkpoints have them, and chunks of the scan that a prompt outgrows.
MODELS = {
    "Mamba2ForCausalLM": {
        "n_groups": 1 if HAS_OLD_MAMBA2 else 2, "chunk_size": 32, "tie_word_embeddings": True,
    },
    "NemotronHForCausalLM": {
        "n_groups": 2, "chunk_size": 32, "routed_scaling_factor": 2.5, "n_group": 2,
    },
    "GraniteMoeHybridForCausalLM": {
        "mamba_chunk_size": 32, "position_embedding_type": "nope", "tie_word_embeddings": True,
        "attention_multiplier": 0.3, "embedding_multiplier": 6.0, "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
    "FalconH1ForCausalLM": {
        "mamba_chunk_size": 32, "mamba_n_groups": 2, "mamba_rms_norm": True,
        "mamba_norm_before_gate": False, "embedding_multiplier": 3.0, "lm_head_multiplier": 0.5,
        "key_multiplier": 0.7, "attention_in_multiplier": 0.9, "attention_out_multiplier": 0.6,
        "ssm_in_multiplier": 1.2, "ssm_out_multiplier": 0.8, "mlp_multipliers": [0.6, 1.3],
        "ssm_multipliers": [0.5, 0.7, 0.9, 1.1, 1.3],
    },
    KIMI: {"rms_norm_eps": 1e-3},
}  # fmt: skip
EACH = [pytest.param(name, marks=[needs_kimi] if name == KIMI else []) for name in MODELS]


def assert_equal_when_served(model):
    with forked.engine(model, before=prepare_child) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[2:]))


@pytest.mark.parametrize("architecture", EACH)
def test_states_carry_over_chunks_prefix_hits_and_preemption(tmp_path, architecture):
    assert_equal_on_any_schedule(build(architecture, tmp_path, **MODELS[architecture]))


def complete_without_autotuning(llm):
    with mock.patch("triton.runtime.Autotuner._bench", side_effect=AssertionError("it searched")):
        return forked.complete(llm, PROMPTS[2:])


@pytest.mark.parametrize("architecture", [EACH[0], EACH[-1]])
def test_no_kernel_is_autotuned(tmp_path, architecture):
    model = build(architecture, tmp_path, **MODELS[architecture])
    with forked.engine(model, before=prepare_child) as call:
        assert_equal_in_fp32(model, call(complete_without_autotuning))


@pytest.mark.parametrize("architecture", EACH)
def test_a_reload_gives_the_new_weights_answers(tmp_path, architecture):
    old = build(architecture, tmp_path / "old", **MODELS[architecture])
    new = with_other_weights(old)
    with forked.engine(old, before=prepare_child) as call:
        call(reload_path, new)
        assert_equal_in_fp32(new, call(forked.complete, PROMPTS[2:3]))


@pytest.mark.parametrize("architecture", EACH)
def test_two_ranks(tmp_path, architecture):
    model = build(architecture, tmp_path, **MODELS[architecture])
    engine = "--dtype", "float32", "--skip-tokenizer-init", "--max-model-len", 128
    with serve(model, *engine, "--max-num-seqs", 4, "-tp", 2) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS[2:], 3))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("NemotronHForCausalLM", {"moe_latent_size": 32}),
        ("GraniteMoeHybridForCausalLM", {"num_local_experts": 0, "num_experts_per_tok": 0}),
        ("GraniteMoeHybridForCausalLM", {"position_embedding_type": "rope"}),
    ],
    ids=["latent experts", "no experts", "rotary embedding"],
)
def test_other_published_layouts(tmp_path, architecture, settings):
    assert_equal_when_served(build(architecture, tmp_path, **settings))


@needs_kimi
def test_kimi_linears_config_as_it_is_published(tmp_path):
    model = build(KIMI, tmp_path)
    config = json.loads((model / "config.json").read_text())
    own = "layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim"
    config = {key: value for key, value in config.items() if key not in own}
    config |= {"first_k_dense_replace": 1, "mla_use_nope": True}
    config["linear_attn_config"] = {
        "kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 32,
        "short_conv_kernel_size": 4,
    }  # fmt: skip
    (model / "config.json").write_text(json.dumps(config))
    assert_equal_when_served(model)


def test_what_kimi_linear_cannot_have_is_refused(tmp_path):
    """In a child, since vLLM replaces Transformers' config class where it reads this config."""
    model = build(KIMI, tmp_path, q_lora_rank=32)
    with (
        pytest.raises(UnsupportedError, match="Kimi Linear with q_lora_rank"),
        forked.engine(model, before=prepare_child),
    ):
        pass
