"""One engine's half of `benchmarks.engines`. VLLM_TRITON_TARGET says which."""

import json
import random
import statistics
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from vllm import LLM, SamplingParams

BATCH_SIZES = (1, 8, 64)
STEPS = 128
REPEATS = 3


class WorkerCalls:
    """Mixed into vLLM's worker."""

    model_runner: Any

    def seed_weights(self) -> str:
        """vLLM's dummy weights are so small that every engine would agree on them."""
        generator = torch.Generator("cuda")
        for name, weight in self.model_runner.get_model().named_parameters():
            generator.manual_seed(zlib.crc32(name.encode()))
            mean = 1.0 if "norm" in name else 0.0
            weight.data.normal_(mean, 0.02, generator=generator)
        torch.cuda.synchronize()
        return str(torch.cuda.get_device_name())


class Measurements:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.random = random.Random(0)
        self.vocabulary = range(llm.model_config.get_vocab_size())

    def prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        tokens = (self.random.choices(self.vocabulary, k=length) for _ in range(count))
        return [{"prompt_token_ids": prompt} for prompt in tokens]

    def seconds(self, requests: int, tokens_in: int, tokens_out: int) -> float:
        params = SamplingParams(
            temperature=0, max_tokens=tokens_out, ignore_eos=True, detokenize=False
        )
        prompts = self.prompts(requests, tokens_in)
        samples = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            self.llm.generate(prompts, params, use_tqdm=False)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)

    def step_ms(self, batch: int) -> float:
        """The difference between two runs is decode steps alone."""
        return 1000 * (self.seconds(batch, 512, 8 + STEPS) - self.seconds(batch, 512, 8)) / STEPS

    def log_probabilities(self) -> list[float]:
        """Of forced tokens, so that both engines prefill and decode the same sequences."""
        prompts = [*self.prompts(14, 40), *self.prompts(2, 3000)]
        params = [
            SamplingParams(
                allowed_token_ids=[100 + n], logprobs=0, max_tokens=8, ignore_eos=True,
                detokenize=False,
            )
            for n in range(len(prompts))
        ]  # fmt: skip
        outputs = [r.outputs[0] for r in self.llm.generate(prompts, params, use_tqdm=False)]
        return [step[out.token_ids[0]].logprob for out in outputs for step in out.logprobs]


def run(model: str) -> dict[str, Any]:
    llm = LLM(
        model,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_num_batched_tokens=8192,
        worker_extension_cls="benchmarks.engine_run.WorkerCalls",
    )
    (card,) = llm.collective_rpc("seed_weights")
    measure = Measurements(llm)
    cache = llm.llm_engine.vllm_config.cache_config
    results = {
        "card": card,
        "log_probabilities": measure.log_probabilities(),
        **{f"step {batch}": measure.step_ms(batch) for batch in BATCH_SIZES},
        "prompt": 1000 * measure.seconds(1, 8192, 1),
        "throughput": 128 * 256 / measure.seconds(128, 256, 256),
        "capacity": cache.num_gpu_blocks * cache.block_size,
    }
    llm.llm_engine.engine_core.shutdown()
    return results


if __name__ == "__main__":
    result_path = Path(sys.argv[2])
    # Each engine takes the whole card, as it does by default. Only their imports overlap.
    with FileLock(result_path.with_name("gpu.lock")):
        result_path.write_text(json.dumps(run(sys.argv[1])))
