"""Llama 4's text model: chunked local attention, and routing weights on the experts' input."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import Llama4Config, Llama4ForCausalLM, Llama4ForConditionalGeneration

from tests.e2e import forked
from tests.e2e.architectures import build, prepare_child
from tests.e2e.drafters import LOOKUP
from tests.e2e.quantised import quantise_matrix, save_pair, settings_of
from tests.e2e.schedules import PROMPTS, assert_equal_on_any_schedule
from tests.e2e.seeded import assert_equal_in_fp32, complete, random_prompts, save_seeded
from tests.e2e.server import serve
from tests.e2e.test_speculation import drafting
from tests.e2e.tiny_configs import tiny_config

pytestmark = pytest.mark.slow

LLAMA4 = "Llama4ForCausalLM"
# A step's tokens reach three chunks, decoding crosses into the next, and the temperature rises.
SMALL = {"attention_chunk_size": 16, "floor_scale": 8}


@pytest.mark.parametrize("top_k", [1, 2])
def test_chunks_of_attention_on_any_schedule(tmp_path, top_k):
    assert_equal_on_any_schedule(build(LLAMA4, tmp_path, **SMALL, num_experts_per_tok=top_k))


def test_drafts_across_chunks_on_two_ranks_or_one(tmp_path):
    model = build(LLAMA4, tmp_path, **SMALL, vocab_size=6)
    engine = ["--dtype", "float32", "--skip-tokenizer-init", "--block-size", 16]
    engine += ["--max-num-seqs", 4, "-tp", 1 if torch.cuda.device_count() == 1 else 2]
    with serve(model, *engine, *drafting(**LOOKUP)) as server:
        completions = complete(server, random_prompts([27, 11], 6), 10, echo=False)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
    assert_equal_in_fp32(model, completions)


def test_the_language_model_of_a_checkpoint_with_images(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    config = Llama4Config(text_config=tiny_config("llama4_text") | SMALL, vision_config=vision)
    torch.manual_seed(0)
    whole = Llama4ForConditionalGeneration(config)
    model = save_seeded(whole, tmp_path / "whole")
    text = Llama4ForCausalLM(config.text_config)
    text.load_state_dict(whole.language_model.state_dict())
    text.save_pretrained(tmp_path / "text")
    with forked.engine(
        model, before=prepare_child, block_size=16, language_model_only=True
    ) as call:
        assert_equal_in_fp32(tmp_path / "text", call(forked.complete, PROMPTS[2:]))


def quantise_experts(model, name):
    """Published checkpoints have a module for each expert, and Transformers' have one stack."""
    values = load_file(model / "model.safetensors")
    stacks = {key: value for key, value in values.items() if ".experts." in key}
    stored = {key: value for key, value in values.items() if key not in stacks}
    for key, stack in stacks.items():
        experts, _, kind = key.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrices in enumerate(stack):
            for part, matrix in zip(parts, matrices.T.chunk(len(parts)), strict=True):
                tensors, rounded = quantise_matrix(name, matrix.contiguous())
                matrix.copy_(rounded)
                stored |= {f"{experts}.{expert}.{part}.{end}": t for end, t in tensors.items()}
    left_out = ["re:.*self_attn", "re:.*router", "re:.*shared_expert"]
    return save_pair(model, stored, values, settings_of(name, left_out))


@pytest.mark.parametrize(
    ("name", "top_k"), [("compressed fp8 weights alone", 1), ("compressed int4 by channel", 2)]
)
def test_quantised_experts(tmp_path, name, top_k):
    model = build(LLAMA4, tmp_path / "model", num_experts_per_tok=top_k, intermediate_size=128)
    with forked.engine(quantise_experts(model, name), before=prepare_child) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[2:]))
