"""One engine plays a seeded schedule twice, with and without the fast step, and writes both out.

Run as a module, with the model, its dtype and the file to write.
"""

import collections
import json
import random
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

PLAIN = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.8, "logprobs": 0},
    {"temperature": 1.2, "top_k": 7},
    {"temperature": 1.5, "min_p": 0.1, "top_k": 50, "top_p": 0.9},
]
FORBIDDEN = list(range(3, 160))
# Each of these keeps its steps on vLLM's path, so its neighbours cross back and forth.
PROCESSED = [
    {"temperature": 1.0, "allowed_token_ids": [5, 6, 7, 8, 9, 10], "frequency_penalty": 2.0},
    {"temperature": 1.0, "logit_bias": dict.fromkeys(FORBIDDEN, -100), "logprobs": 1},
    {"temperature": 0, "repetition_penalty": 100.0},
    {"temperature": 0, "logprob_token_ids": [11, 12]},
    {"temperature": 1.0, "choice": ["abba", "baab"]},
]


def make_schedule(vocabulary, requests):
    """For each step, the requests that arrive and those that are aborted."""
    generator = random.Random(0)
    prefixes = [generator.choices(range(3, vocabulary), k=size) for size in (0, 16, 32)]
    arrivals, aborts, step = collections.defaultdict(list), collections.defaultdict(list), 0
    for number in range(requests):
        step += generator.choice([0, 0, 2, 9])
        tail = generator.choices(range(3, vocabulary), k=generator.randint(1, 17))
        settings = {**PLAIN[number % 6], "max_tokens": generator.randint(15, 40)}
        if number % 4 == 3:
            settings = {**PROCESSED[number // 4 % 5], "max_tokens": 6}
        arrivals[step].append((str(number), generator.choice(prefixes) + tail, settings))
        if number in (1, 6, 13, 16):
            aborts[step + generator.randint(3, 14)].append(str(number))
    return arrivals, aborts


def parameters(name, choice=None, **settings):
    grammar = choice and StructuredOutputsParams(choice=choice)
    return SamplingParams(
        seed=int(name), ignore_eos=not choice, structured_outputs=grammar, **settings
    )


def play(engine, arrivals, aborts):
    results, step = {}, 0
    while step <= max(arrivals) or engine.has_unfinished_requests():
        for name, prompt, settings in arrivals.get(step, ()):
            engine.add_request(name, {"prompt_token_ids": prompt}, parameters(name, **settings))
            results[name] = {"prompt": prompt, "settings": settings, "tokens": [], "scores": []}
        engine.abort_request(aborts.get(step, []))
        for result in engine.step() if engine.has_unfinished_requests() else ():
            (output,) = result.outputs
            results[result.request_id].update(
                tokens=list(output.token_ids),
                text=output.text,
                scores=[{t: s.logprob for t, s in at.items()} for at in output.logprobs or ()],
                cached=result.num_cached_tokens,
                finished=result.finished,
            )
        step += 1
    for _ in range(4):
        engine.step()  # what is still in flight
    assert engine.reset_prefix_cache()
    return results


def main(model, dtype, path):
    llm = LLM(
        model,
        dtype=dtype,
        block_size=16,
        num_gpu_blocks_override=11,
        max_model_len=96,
        max_num_seqs=6,
        max_num_batched_tokens=32,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=1 << 26,
    )
    engine = llm.llm_engine
    runner = engine.model_executor.driver_worker.model_runner
    counts, try_step = collections.Counter(), runner.fast_step.try_step

    def counting(step):
        pending = try_step(step)
        counts["fast_steps" if pending else "other_steps"] += 1
        counts["preemptions"] += len(step.preempted_req_ids or ())
        return pending

    runner.fast_step.try_step = counting
    schedule = make_schedule(llm.model_config.get_vocab_size(), 20)
    fast = play(engine, *schedule)
    runner.fast_step = None
    Path(path).write_text(json.dumps({"fast": fast, "host": play(engine, *schedule), **counts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
