"""A drafter's INT8 copy gives nearly its drafts, and leaves the model's tokens alone."""

import pytest
import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from tests.e2e import drafters, forked
from tests.e2e.drafters import VOCABULARY
from tests.e2e.seeded import assert_equal_in_fp32, random_prompts
from tests.e2e.test_drafts import chains_of_three, engine
from tests.e2e.test_mismatches import change
from tests.e2e.test_reload import reload_path
from vllm_plugin.worker import quantised_drafter

pytestmark = pytest.mark.slow


def copy_every_matrix():
    quantised_drafter._pays_for = lambda weight: True


def errors_of_copies(llm):
    """Each copy's largest error, in steps of its scale."""
    copies = forked.runner(llm).quantised_drafter.copies
    errors = ((c.weight.format.values(c.weight) - c.layer.weight) / c.weight.scales for c in copies)
    return [error.abs().max().item() for error in errors]


@pytest.mark.parametrize("name", ["EAGLE-3 with its own ids", "Qwen3.5", "DeepSeek"])
def test_drafts_are_rounded_and_answers_are_not(tmp_path, name):
    model, started = engine(tmp_path, name, drafts=3, before=copy_every_matrix, enforce_eager=True)
    with started as call:
        (_, rounded), (_, exact) = call(chains_of_three)
        completions = call(forked.complete, random_prompts([5], VOCABULARY), 8)
    first_pass = (rounded[1] - exact[1])[0]  # of the first step after the prompt's
    assert 1e-4 < first_pass.abs().max() / exact[1][0].std() < 0.05
    assert_equal_in_fp32(model, completions)


def test_a_reload_reaches_the_copies(tmp_path):
    model, started = engine(tmp_path, "Qwen3.5", before=copy_every_matrix, enforce_eager=True)
    with started as call:
        head = load_file(model / "model.safetensors")["lm_head.weight"]
        call(reload_path, change(model, add={"lm_head.weight": torch.randn_like(head)}))
        errors = call(errors_of_copies)
    assert errors == pytest.approx([0.5] * 6, abs=0.02)  # fc, the layer's four, and the head


def make_heads_the_embedding_itself():
    copy_every_matrix()
    ParallelLMHead.tie_weights = lambda head, embedding: embedding  # as some models do


@pytest.mark.parametrize("before", [copy_every_matrix, make_heads_the_embedding_itself])
def test_a_tied_head_is_copied_and_the_embedding_still_looked_up(tmp_path, before):
    model, speculation = drafters.build_qwen3_5(tmp_path, tie_word_embeddings=True)
    settings = {"speculative_config": speculation | {"num_speculative_tokens": 2}}
    with forked.engine(model, before=before, **settings) as call:
        completions = call(forked.complete, random_prompts([5], VOCABULARY), 8)
        assert len(call(errors_of_copies)) == 6
    assert_equal_in_fp32(model, completions)


def test_the_switch_does_without_them(tmp_path):
    settings = {"additional_config": {"quantise_drafter": False}, "enforce_eager": True}
    with engine(tmp_path, "Qwen3.5", before=copy_every_matrix, **settings)[1] as call:
        assert call(errors_of_copies) == []


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "pays"), [((4096, 4096), True), ((128, 4096), False)])
def test_hopper_copies_large_matrices(shape, pays):
    weight = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert quantised_drafter._pays_for(weight) == (pays and on_hopper)
