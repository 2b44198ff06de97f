"""Rounds of sleep, and of a prefix's return from host memory. Each must leave the answers alone."""

import statistics
import time
from typing import Any

from vllm import LLM, SamplingParams

from benchmarks.measurements import GREEDY

Answer = dict[int, float]  # the best first tokens, with their log-probabilities


def _first_token(llm: LLM, prompt: Any) -> tuple[Answer, int]:
    """Return the answer, and how many of the prompt's tokens were cached."""
    params = SamplingParams(**GREEDY, max_tokens=1, logprobs=5)
    (result,) = llm.generate(prompt, params, use_tqdm=False)
    (best,) = result.outputs[0].logprobs
    return {token: entry.logprob for token, entry in best.items()}, result.num_cached_tokens


def returning_prefix_ms(llm: LLM, prompt: Any, rounds: int) -> float:
    """Time the first token of a prompt whose prefix is in host memory alone."""
    _first_token(llm, prompt)
    from_the_device, times = _first_token(llm, prompt), []
    for _ in range(rounds):
        idling = SamplingParams(**GREEDY, max_tokens=32)  # Saves start and end in later steps.
        llm.generate({"prompt_token_ids": [3]}, idling, use_tqdm=False)
        if not llm.reset_prefix_cache(reset_connector=False):
            raise SystemExit("The prefix stayed on the device.")
        start = time.perf_counter()
        from_the_host = _first_token(llm, prompt)
        times.append(time.perf_counter() - start)
        if from_the_host != from_the_device:
            raise SystemExit(
                f"The answer and the cached tokens are {from_the_host} from host memory, and "
                f"{from_the_device} from the device. For fewer tokens, raise --offloading-size."
            )
    return 1000 * statistics.median_low(times)


def sleeping_seconds(llm: LLM, prompt: Any, level: int, rounds: int) -> float:
    """Time rounds of sleep, wake and a first token. At level 2 the weights are loaded anew."""
    llm.reset_prefix_cache()
    before, start = _first_token(llm, prompt), time.perf_counter()
    for _ in range(rounds):
        llm.sleep(level)
        llm.wake_up(["weights"])
        if level == 2:
            llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"])
        if (after := _first_token(llm, prompt)) != before:
            raise SystemExit(f"A sleep at level {level} turned the answer {before} into {after}.")
    return time.perf_counter() - start
