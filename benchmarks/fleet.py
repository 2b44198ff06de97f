"""Times sleep, KV offloading and an idle connector: `python -m benchmarks.fleet MODEL`.

It prints one engine's medians in milliseconds. VLLM_TRITON_TARGET=off measures stock vLLM's.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from vllm import LLM, SamplingParams

Times = dict[str, float]


def start(args: argparse.Namespace, **settings: Any) -> LLM:
    length = args.prompt_tokens + args.new_tokens
    return LLM(args.model, skip_tokenizer_init=True, max_model_len=length, **settings)


def generate(llm: LLM, prompt: list[int], new_tokens: int) -> Any:
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


def milliseconds(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - began)


def decode_step(llm: LLM, args: argparse.Namespace) -> float:
    """Time a step of one request, whose prompt fills no block for a connector to save."""
    long, short = (
        statistics.median(milliseconds(generate, llm, [3], tokens) for _ in range(args.rounds))
        for tokens in (args.new_tokens, 1)
    )
    return (long - short) / (args.new_tokens - 1)


def plain(args: argparse.Namespace) -> Times:
    return {"decode step": decode_step(start(args), args)}


def offloading(args: argparse.Namespace) -> Times:
    llm = start(args, kv_offloading_size=args.offloading_size, enable_prefix_caching=True)
    times = {"decode step with an idle connector": decode_step(llm, args)}
    prompt, firsts = random.Random(0).choices(range(3, 300), k=args.prompt_tokens), []

    def first_token() -> None:
        if generate(llm, prompt, 1).num_cached_tokens < len(prompt) // 2:
            raise RuntimeError("The prefix was computed again. Raise --offloading-size.")

    generate(llm, prompt, 1)
    for _ in range(args.rounds):
        generate(llm, [3], args.new_tokens)  # Saves start and end in later steps.
        llm.reset_prefix_cache(reset_connector=False)
        firsts.append(milliseconds(first_token))
    return times | {"first token of a prefix in host memory": statistics.median(firsts)}


def sleeping(args: argparse.Namespace) -> Times:
    llm = start(args, enable_sleep_mode=True)

    def one_round(level: int) -> None:
        llm.sleep(level)
        llm.wake_up(["weights"])
        if level == 2:
            llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"])
        generate(llm, [3], 1)

    return {
        name: statistics.median(milliseconds(one_round, level) for _ in range(args.rounds))
        for level, name in ((1, "sleep and wake"), (2, "sleep, wake and reload"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--offloading-size", type=float, default=4, help="in GiB")
    args = parser.parse_args()
    times: Times = {}
    for measure in plain, offloading, sleeping:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            times |= child.submit(measure, args).result()
    print(json.dumps(times, indent=1))


if __name__ == "__main__":
    main()
