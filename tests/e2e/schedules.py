"""One engine's answers over chunked prompts, a prefix hit and a preemption."""

from pathlib import Path

from tests.e2e import forked  # isort: skip

import torch
import vllm
from vllm import SamplingParams

from tests.e2e.architectures import prepare_child
from tests.e2e.seeded import TINY, assert_equal_in_fp32, random_prompts

PROMPTS = random_prompts([75, 1, 7, 30], TINY["vocab_size"])
_ENGINE = {"enable_prefix_caching": True, "max_num_batched_tokens": 50, "block_size": 16}
_ENGINE["max_model_len"] = 256
_GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


def scored(result):
    (output,) = result.outputs
    steps = zip(output.token_ids, output.logprobs, strict=True)
    values = torch.tensor([at[token].logprob for token, at in steps])
    return [*result.prompt_token_ids, *output.token_ids], values


def _continue_a_cached_prompt(llm):
    """Blocks of a hybrid model grow until one holds a state."""
    block = llm.llm_engine.vllm_config.cache_config.block_size
    (prefix,) = random_prompts([max(block, 32) + 5], TINY["vocab_size"], seed=1)
    llm.generate({"prompt_token_ids": prefix}, SamplingParams(max_tokens=1))
    (result,) = llm.generate({"prompt_token_ids": prefix + PROMPTS[2]}, _GREEDY)
    assert result.num_cached_tokens > 0
    return [scored(result)]


def _preempt_while_decoding(llm):
    engine = llm.llm_engine
    for index, prompt in enumerate(PROMPTS[2:]):
        engine.add_request(f"preempted {index}", {"prompt_token_ids": prompt}, _GREEDY)
    results = [result for _ in range(3) for result in engine.step()]
    running = list(engine.engine_core.engine_core.scheduler.running)
    engine.reset_prefix_cache(reset_running_requests=True)
    assert [request.num_preemptions for request in running] == [1, 1]
    while engine.has_unfinished_requests():
        results += engine.step()
    return [scored(result) for result in results if result.finished]


def _compiled_modules(llm):
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return [path for path in mapped if path.startswith(f"{Path(vllm.__file__).resolve().parent}/")]


def assert_equal_on_any_schedule(model, **settings):
    with forked.engine(model, before=prepare_child, **_ENGINE | settings) as call:
        completions = call(forked.complete, PROMPTS)
        completions += call(_continue_a_cached_prompt) + call(_preempt_while_decoding)
        assert call(_compiled_modules) == []
    assert_equal_in_fp32(model, completions)
