"""In a long step, the last layer's MLP takes only the tokens that are sampled."""

from unittest import mock

import pytest
import torch
from vllm import SamplingParams

from tests.e2e.forked import complete, engine, runner
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.test_gemma4 import GEMMA4, SHARED_LAYERS
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5

PROMPTS = random_prompts([30, 50, 100], TINY["vocab_size"])  # The last is cut in two.
ENGINE = {"max_num_batched_tokens": 112, "enforce_eager": True}


def generate(llm, prompts):
    """As `complete`, but without the prompts' log-probabilities."""
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=0)
    completions = []
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params):
        (output,) = result.outputs
        values = [
            at[token].logprob for token, at in zip(output.token_ids, output.logprobs, strict=True)
        ]
        completions.append(([*result.prompt_token_ids, *output.token_ids], torch.tensor(values)))
    return completions


def score(llm, prompts):
    """The prompt's log-probabilities, asked for by token id."""
    (prompt,) = prompts
    params = SamplingParams(max_tokens=1, prompt_logprob_token_ids=[[each] for each in prompt[1:]])
    (result,) = llm.generate([{"prompt_token_ids": prompt}], params)
    return [(prompt, torch.tensor(result.prompt_token_id_logprobs)[:, 0])]


def with_kept_rows(llm, function, prompts):
    """Also returns the rows that the MLP took, in each step that left some out."""
    layer = runner(llm).last_layer
    with mock.patch.object(layer, "_by_token", wraps=layer._by_token) as mlp:
        return function(llm, prompts), [len(call.args[0]) for call in mlp.call_args_list]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", TINY),
        pytest.param("qwen3_5_moe_text", QWEN3_5 | EXPERTS, marks=pytest.mark.slow),
        pytest.param("gemma4_text", GEMMA4 | SHARED_LAYERS, marks=pytest.mark.slow),
    ],
)
def test_rows_are_left_out_unless_the_prompts_log_probabilities_are_wanted(
    tmp_path, model_type, settings
):
    model = build_model(tmp_path, model_type, **settings)
    with engine(model, **ENGINE) as call:
        sampled, kept = call(with_kept_rows, generate, PROMPTS)
        scored, kept_for_scores = call(with_kept_rows, complete, PROMPTS[2:])
        scored += call(score, PROMPTS[2:])
    assert kept == [3, 3]
    assert kept_for_scores == []
    assert_equal_in_fp32(model, sampled + scored)
