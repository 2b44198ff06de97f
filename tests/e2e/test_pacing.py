"""Pacing changes no answer of a hybrid, or with drafts. test_fast_step.py has the plain case."""

import pytest
from vllm import SamplingParams

from tests.e2e import forked, test_drafts
from tests.e2e.drafters import REJECTED, VOCABULARY
from tests.e2e.expected_tokens import assert_seeded_tokens
from tests.e2e.random_schedule import make_schedule, play_and_count_cuts
from tests.e2e.schedules import scored
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.test_hybrid import QWEN3_5

pytestmark = pytest.mark.slow

PACED = {"additional_config": {"pacing": {"step_tokens": 16}}}


def test_a_random_schedule_with_drafts_gets_the_tokens_of_its_seeds(tmp_path):
    model, started = test_drafts.engine(tmp_path, "EAGLE-3", **PACED)
    with started as call:
        schedule = make_schedule(VOCABULARY, 24, REJECTED)
        requests, counts = call(play_and_count_cuts, schedule)
    assert assert_seeded_tokens(test_drafts.in_transformers(model), requests) > 150
    assert counts["cut"] > 0
    assert counts["spec_decode_num_accepted_tokens"] > 0


def join_a_decode(llm):
    """Returns both completions, and how many blocks of the second prompt each step had reached."""
    engine, block = llm.llm_engine, llm.llm_engine.vllm_config.cache_config.block_size
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    results, reached = [], set()
    for name, prompt in enumerate(random_prompts([3, 3 * block + 5], TINY["vocab_size"])):
        engine.add_request(str(name), {"prompt_token_ids": prompt}, params)
        results += engine.step()
    _, joining = engine.engine_core.engine_core.scheduler.running
    while engine.has_unfinished_requests():
        reached.add(joining.num_computed_tokens / block)
        results += engine.step()
    return [scored(result) for result in results if result.finished], sorted(reached)


def test_a_hybrids_prompt_joins_a_decode_block_by_block(tmp_path):
    model = build_model(tmp_path, "qwen3_5_text", **QWEN3_5)
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 512, "enable_prefix_caching": True}
    with forked.engine(model, **sizes, **PACED) as call:
        completions, reached = call(join_a_decode)
    assert reached[:3] == [1, 2, 3]
    assert len(completions) == 2
    assert_equal_in_fp32(model, completions)
