"""The workloads that an engine is timed on, and the outputs by which two engines are compared."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from PIL import Image
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from benchmarks.verify_steps import Run, verify_step_ms

STEPS, WARMUP_STEPS = 128, 8
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "detokenize": False}
STREAM_OUTPUT_LENS = [16 + 37 * request % 97 for request in range(192)]  # so that few end together
IMAGE_MARKS = "vision_start_token_id", "image_token_id", "vision_end_token_id"
IMAGE_SIDE = 512  # 256 tokens of Qwen's
CLIENT_REQUESTS, MOST_CLIENT_RUNS = 192, 5


def settled_seconds(run: Callable[[], float]) -> float:
    """Repeat a run until it gains under 3%, and return the best: stock compiles as it serves."""
    times = [run(), run()]
    while len(times) < MOST_CLIENT_RUNS and times[-1] < 0.97 * min(times[:-1]):
        times.append(run())
    return min(times)


class Measurements:
    def __init__(self, llm: LLM, adapter: str | None, repeats: int) -> None:
        self.llm, self.repeats = llm, repeats
        request = LoRARequest("seeded", 1, adapter) if adapter else None
        self.generate = partial(llm.generate, use_tqdm=False, lora_request=request)
        self.add_request = partial(llm.llm_engine.add_request, lora_request=request)
        self.names = map("added-{}".format, itertools.count())
        self.random = random.Random(0)
        model = llm.model_config
        marks = (getattr(model.hf_config, name, None) for name in IMAGE_MARKS)
        self.image_marks = [mark for mark in marks if mark is not None]
        self.vocabulary = range(min([model.get_vocab_size(), *self.image_marks]))

    def prompts(self, count: int, length: int, images: bool = False) -> list[Any]:
        if images:
            return [self.image_prompt(length) for _ in range(count)]
        tokens = (self.random.choices(self.vocabulary, k=length) for _ in range(count))
        return [{"prompt_token_ids": prompt} for prompt in tokens]

    def image_prompt(self, length: int) -> Any:
        """Make a random image and `length` tokens after it, preprocessed so that no step waits."""
        tokens = self.image_marks + self.random.choices(self.vocabulary, k=length)
        image = Image.frombytes("RGB", (8, 8), self.random.randbytes(3 * 8 * 8))
        media = {"image": image.resize((IMAGE_SIDE, IMAGE_SIDE))}
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": media}
        return self.llm.renderer.render_cmpl([prompt])[0]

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

    def median(self, run: Callable[[], float]) -> float:
        return statistics.median_low(run() for _ in range(self.repeats))

    def short_prompt_ms(self) -> float:
        return 1000 * statistics.median_low(self.seconds(1, 256, 1) for _ in range(5))

    def step_ms(self, batch: int, images: bool = False, **settings: Any) -> float:
        """Time a decode step, over the steps that advance every request, so prefill is left out."""
        engine, each_step = self.llm.llm_engine, RequestOutputKind.DELTA
        settings = GREEDY | settings | {"max_tokens": WARMUP_STEPS + STEPS}

        def run() -> float:
            for prompt in self.prompts(batch, 256 if images else 512, images):
                params = SamplingParams(**settings, output_kind=each_step)
                self.add_request(next(self.names), prompt, params)
            arrivals = []
            while engine.has_unfinished_requests():
                if len(engine.step()) == batch:
                    arrivals.append(time.perf_counter())
            steady = arrivals[WARMUP_STEPS:]
            if len(steady) < STEPS // 2:
                raise SystemExit(f"Only {len(arrivals)} steps held all {batch} requests.")
            return 1000 * (steady[-1] - steady[0]) / (len(steady) - 1)

        return self.median(run)

    def closed_loop_seconds(self, prompts: list[Any], output_lens: list[int]) -> float:
        """Time requests with 64 always in flight, so that many steps hold a prefill."""
        engine, at_the_end = self.llm.llm_engine, RequestOutputKind.FINAL_ONLY
        waiting = zip(prompts, output_lens, strict=True)
        room, start = 64, time.perf_counter()
        while True:
            for prompt, length in itertools.islice(waiting, room):
                params = SamplingParams(**GREEDY, max_tokens=length, output_kind=at_the_end)
                self.add_request(next(self.names), prompt, params)
            if not engine.has_unfinished_requests():
                return time.perf_counter() - start
            room = len(engine.step())

    def stream_tokens_per_second(self, tokens_in: int) -> float:
        def run() -> float:
            prompts = self.prompts(len(STREAM_OUTPUT_LENS), tokens_in)
            return self.closed_loop_seconds(prompts, STREAM_OUTPUT_LENS)

        return sum(STREAM_OUTPUT_LENS) / self.median(run)

    def clients_tokens_per_second(self) -> float:
        between = random.Random(0).randint  # The lengths do not depend on the cases before.
        prompts = [self.prompts(1, between(512, 1536))[0] for _ in range(CLIENT_REQUESTS)]
        lens = [between(128, 384) for _ in prompts]
        return sum(lens) / settled_seconds(partial(self.closed_loop_seconds, prompts, lens))

    def verify_ms(self, batch: int) -> float:
        """Time a speculative step: verifying the drafts, and drafting the next ones."""
        call = partial(self.llm.collective_rpc, "take_step_counts")
        call()
        long, short = (
            [Run(seconds, *call()[0]) for seconds in self.timed_runs(batch, 512, new)]
            for new in (WARMUP_STEPS + STEPS, WARMUP_STEPS)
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

    def answers(self, images: bool = False) -> dict[str, Any]:
        return {"forced": self.forced_tokens(images), "greedy": self.greedy_tokens(images)}

    def greedy_tokens(self, images: bool) -> list[list[tuple[int, float]]]:
        """Return greedy (token, logprob) pairs, at batch sizes that reach each matmul kernel."""
        params = SamplingParams(**GREEDY, max_tokens=8, logprobs=0)
        sizes = (1, 1, 1, 8) if images else (1, 1, 1, 8, 16, 32, 64)
        batches = (self.prompts(size, 40, images) for size in sizes)
        results = [r for batch in batches for r in self.generate(batch, params)]
        return [
            [
                (token, entry.logprob)
                for step in r.outputs[0].logprobs
                for token, entry in step.items()
            ]
            for r in results
        ]

    def forced_tokens(self, images: bool) -> list[float]:
        """Return the logprobs of forced tokens, so that both engines run the same sequences."""
        prompts = [*self.prompts(14, 40, images), *self.prompts(2, 3000, images)]
        params = [
            SamplingParams(
                allowed_token_ids=[100 + n], logprobs=0, max_tokens=8, ignore_eos=True,
                detokenize=False,
            )
            for n in range(len(prompts))
        ]  # fmt: skip
        outputs = [r.outputs[0] for r in self.generate(prompts, params)]
        return [step[out.token_ids[0]].logprob for out in outputs for step in out.logprobs]
