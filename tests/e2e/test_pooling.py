"""A decoder that embeds or classifies reads its config as one that generates does."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from benchmarks.seeded_tokenizer import write_tokenizer
from tests.e2e import forked
from tests.e2e.seeded import random_prompts, save_seeded
from tests.e2e.test_families import build_family
from tests.e2e.test_mismatches import change
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow

(PROMPT,) = random_prompts([40], 320)
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


def pool(llm, task):
    (result,) = llm.encode([{"prompt_token_ids": PROMPT}], pooling_task=task)
    return result.outputs.data.tolist()


def assert_pools_as_transformers(model, task="embed", **settings):
    tokens = torch.tensor([PROMPT])
    if task == "embed":
        states = AutoModel.from_pretrained(model)(tokens).last_hidden_state
        expected = torch.nn.functional.normalize(states[0, -1], dim=0)
    else:
        logits = AutoModelForSequenceClassification.from_pretrained(model)(tokens).logits
        expected = logits[0].softmax(0)
    write_tokenizer(words := model / "words", 320)
    settings |= {"runner": "pooling", "tokenizer": str(words), "skip_tokenizer_init": False}
    with forked.engine(model, **settings) as call:
        torch.testing.assert_close(torch.tensor(call(pool, task)), expected)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", SOME_WINDOWS),
        ("qwen3", {"attention_bias": True}),
        ("qwen2_moe", SOME_WINDOWS | {"head_dim": 24}),
    ],
    ids=str,
)
def test_settings_that_vllms_model_reads_otherwise(tmp_path, model_type, changes):
    assert_pools_as_transformers(build_family(tmp_path, model_type, **changes))


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("llama", {"sliding_window": 8}), ("gemma", {"partial_rotary_factor": 0.5})],
    ids=str,
)
def test_keys_that_transformers_model_does_not_read(tmp_path, model_type, keys):
    assert_pools_as_transformers(change(build_family(tmp_path, model_type), **keys))


def build_without_a_language_head(folder, auto, **changes):
    config = AutoConfig.from_pretrained(build_family(folder / "first", "qwen3", **changes))
    return save_seeded(auto.from_config(config), folder / "model")


def test_a_base_model_on_transformers_code_still_pools_its_last_token(tmp_path):
    model = build_without_a_language_head(tmp_path, AutoModel, **SOME_WINDOWS)
    assert_pools_as_transformers(model, max_num_batched_tokens=128)  # vLLM 0.34 needs it whole.


def test_a_classifier_is_refused_if_its_prompts_can_pass_its_windows(tmp_path):
    windows = SOME_WINDOWS | {"sliding_window": 64}
    model = build_without_a_language_head(tmp_path, AutoModelForSequenceClassification, **windows)
    with pytest.raises(UnsupportedError, match="window in only some layers in a classifier"):
        assert_pools_as_transformers(model, "classify", max_model_len=65)
    assert_pools_as_transformers(model, "classify", max_model_len=64)
