"""One engine's half of `benchmarks.engines`. VLLM_TRITON_TARGET says which."""

import importlib
import random
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest

import benchmarks.seeded_loader  # noqa: F401  (A worker imports this module for `WorkerCalls`.)
from benchmarks.step_profile import Recorder
from benchmarks.verify_steps import Run, StepCounter, verify_step_ms

ENGINE: dict[str, Any] = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 8192,
    "worker_extension_cls": "benchmarks.engine_run.WorkerCalls",
}
BATCH_SIZES = (1, 8, 64)
STEPS = 128
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "detokenize": False}
TOP_P: dict[str, Any] = {"temperature": 1.0, "top_p": 0.9}


class WorkerCalls:
    """Mixed into vLLM's worker."""

    model_runner: Any
    model_config: Any

    def seed_weights(self) -> None:
        """vLLM's dummy weights are so small that every engine would agree on them."""
        generator, kind = torch.Generator("cuda"), self.model_config.hf_config.model_type
        for name, weight in self.model_runner.get_model().named_parameters():
            if ".W_U" in name:  # MLA's views of kv_b_proj, which each engine names differently
                continue
            generator.manual_seed(zlib.crc32(name.encode()))
            mean = 1.0 if "norm" in name and "gemma" not in kind else 0.0
            weight.data.normal_(mean, 0.02, generator=generator)
        torch.cuda.synchronize()

    def card_and_weight_bytes(self) -> tuple[str, int]:
        """The bytes are those that loading left allocated, which vLLM takes from the cache."""
        return str(torch.cuda.get_device_name()), int(self.model_runner.model_memory_usage)

    def count_steps(self) -> None:
        self.step_counter = StepCounter(self.model_runner)

    def take_step_counts(self) -> tuple[int, int]:
        return self.step_counter.take()

    def start_recording(self) -> bool:
        """Only the plugin's decoder is profiled."""
        ours = type(self.model_runner.get_model()).__name__ == "TritonDecoderForCausalLM"
        if ours:
            self.recorder = Recorder(self.model_runner)
        return ours

    def trace_kernels(self) -> None:
        self.recorder.trace()

    def finish_recording(self) -> dict[str, Any]:
        return self.recorder.finish()


class Measurements:
    def __init__(self, llm: LLM, adapter: str | None, repeats: int) -> None:
        self.llm, self.repeats = llm, repeats
        request = LoRARequest("seeded", 1, adapter) if adapter else None
        self.generate = partial(llm.generate, use_tqdm=False, lora_request=request)
        self.random = random.Random(0)
        self.vocabulary = range(llm.model_config.get_vocab_size())

    def prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        tokens = (self.random.choices(self.vocabulary, k=length) for _ in range(count))
        return [{"prompt_token_ids": prompt} for prompt in tokens]

    def timed_runs(
        self, requests: int, tokens_in: int, tokens_out: int, **settings: Any
    ) -> Iterator[float]:
        params = SamplingParams(**(GREEDY | settings), max_tokens=tokens_out)
        prompts = self.prompts(requests, tokens_in)
        for _ in range(self.repeats):
            start = time.perf_counter()
            self.generate(prompts, params)
            yield time.perf_counter() - start

    def seconds(self, requests: int, tokens_in: int, tokens_out: int, **settings: Any) -> float:
        return statistics.median_low(self.timed_runs(requests, tokens_in, tokens_out, **settings))

    def step_ms(self, batch: int, **settings: Any) -> float:
        """The difference between two runs is decode steps alone."""
        long, short = (self.seconds(batch, 512, new, **settings) for new in (8 + STEPS, 8))
        return 1000 * (long - short) / STEPS

    def verify_ms(self, batch: int) -> float:
        """The target's pass over the drafts, and the drafter's passes for the next."""
        call = partial(self.llm.collective_rpc, "take_step_counts")
        call()
        long, short = (
            [Run(seconds, *call()[0]) for seconds in self.timed_runs(batch, 512, new)]
            for new in (8 + STEPS, 8)
        )
        drafts = self.llm.llm_engine.vllm_config.speculative_config.num_speculative_tokens
        return verify_step_ms(long, short, batch * drafts)

    def profile(self) -> dict[str, Any] | None:
        if not self.llm.collective_rpc("start_recording")[0]:
            return None
        for then in "trace_kernels", "finish_recording":
            params = SamplingParams(**GREEDY, max_tokens=48)
            self.generate(self.prompts(1, 512), params)
            (result,) = self.llm.collective_rpc(then)
        return result

    def greedy_tokens(self) -> list[list[tuple[int, float]]]:
        """At batches that take each product kernel. Forced tokens do not take the fast step."""
        params = SamplingParams(**GREEDY, max_tokens=8, logprobs=0)
        batches = [self.prompts(size, 40) for size in (1, 1, 1, 8, 16, 32, 64)]
        results = [r for batch in batches for r in self.generate(batch, params)]
        return [
            [
                (token, score.logprob)
                for step in r.outputs[0].logprobs
                for token, score in step.items()
            ]
            for r in results
        ]

    def forced_tokens(self) -> list[float]:
        """Their log-probabilities. Both engines prefill and decode the same sequences."""
        prompts = [*self.prompts(14, 40), *self.prompts(2, 3000)]
        params = [
            SamplingParams(
                allowed_token_ids=[100 + n], logprobs=0, max_tokens=8, ignore_eos=True,
                detokenize=False,
            )
            for n in range(len(prompts))
        ]  # fmt: skip
        outputs = [r.outputs[0] for r in self.generate(prompts, params)]
        return [step[out.token_ids[0]].logprob for out in outputs for step in out.logprobs]


def run(llm: LLM, cases: list[str], adapter: str | None, repeats: int) -> dict[str, Any]:
    config = llm.llm_engine.vllm_config
    is_plain = config.load_config.load_format == "dummy"
    if is_plain:
        llm.collective_rpc("seed_weights")
    if config.speculative_config:
        llm.collective_rpc("count_steps")
    ((card, weight_bytes),) = llm.collective_rpc("card_and_weight_bytes")
    measure, cache = Measurements(llm, adapter, repeats), config.cache_config
    ways: dict[str, Callable[[], float]] = {
        **{f"step-{batch}": partial(measure.step_ms, batch) for batch in BATCH_SIZES},
        **{f"top-p-{batch}": partial(measure.step_ms, batch, **TOP_P) for batch in BATCH_SIZES},
        **{f"verify-{batch}": partial(measure.verify_ms, batch) for batch in BATCH_SIZES},
        "prompt": lambda: 1000 * measure.seconds(1, 8192, 1),
        "throughput": lambda: 128 * 256 / measure.seconds(128, 256, 256),
        "capacity": lambda: cache.num_gpu_blocks * cache.block_size,
        "weights": lambda: weight_bytes / 2**30,
    }
    results = {"card": card, "forced": measure.forced_tokens(), "greedy": measure.greedy_tokens()}
    results |= {case: ways[case]() for case in cases}
    results["profile"] = measure.profile() if is_plain and "step-1" in cases else None
    return results


def prepare(
    model: str, cases: list[str] | None, engine: dict[str, Any], adapter: str | None, repeats: int
) -> Callable[[], dict[str, Any]]:
    """Without `cases`, it only starts. Making a config imports the model in another process."""
    importlib.import_module("vllm.v1.worker.gpu.model_runner")
    importlib.import_module("vllm.v1.worker.gpu_worker")
    EngineArgs(model, **ENGINE | engine).create_engine_config()
    # By default an engine takes the whole card, so it has to wait for its turn.
    started = LLM(model, **ENGINE | engine) if "kv_cache_memory_bytes" in engine else None

    def measure() -> dict[str, Any]:
        start = time.perf_counter()
        llm = started or LLM(model, **ENGINE | engine)
        results = {"start": time.perf_counter() - start}
        if cases is not None:
            results |= run(llm, cases, adapter, repeats)
        llm.llm_engine.engine_core.shutdown()
        return results

    return measure
