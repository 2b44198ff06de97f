"""One engine's half of `benchmarks.engines`. VLLM_TRITON_TARGET says which."""

import importlib
import os
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import LLM, EngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.checkpoint_shapes import load_config
from benchmarks.compile_clock import CompileClock
from benchmarks.fleet_rounds import returning_prefix_ms, sleeping_seconds
from benchmarks.measurements import Measurements
from benchmarks.seeded_loader import takes_images  # A worker gets the loader by this import too.
from benchmarks.step_profile import Recorder
from benchmarks.stock_backends import describe_backends, fallback_flags, missing_libraries
from benchmarks.verify_steps import StepCounter

ENGINE: dict[str, Any] = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 8192,
    "worker_extension_cls": "benchmarks.engine_run.WorkerCalls",
}
BATCH_SIZES = (1, 8, 64)
TOP_P: dict[str, Any] = {"temperature": 1.0, "top_p": 0.9}
FILTERS: dict[str, Any] = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
# The list is longer than any run, so that no request ends early.
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 32}


def is_stock() -> bool:
    return os.environ.get("VLLM_TRITON_TARGET") == "off"


class WorkerCalls:
    """A worker extension: the methods that the benchmarks call by `collective_rpc`."""

    device: torch.device
    model_runner: Any
    model_config: Any

    def seed_weights(self) -> None:
        """Reseed the weights: vLLM's dummy ones are so small that every engine would agree."""
        generator, kind = torch.Generator(self.device), self.model_config.hf_config.model_type
        for name, weight in self.model_runner.get_model().named_parameters():
            if ".W_U" in name:  # MLA's views of kv_b_proj, which each engine names differently
                continue
            generator.manual_seed(zlib.crc32(name.encode()))
            mean = 1.0 if "norm" in name and "gemma" not in kind else 0.0
            weight.data.normal_(mean, 0.02, generator=generator)
        torch.accelerator.synchronize()

    def card(self) -> str:
        return str(current_platform.get_device_name())

    def weight_bytes(self) -> int:
        """Return the bytes that loading left allocated, which vLLM takes from the KV cache."""
        return int(self.model_runner.model_memory_usage)

    def backends(self) -> str:
        return describe_backends(self.model_runner.get_model()) if is_stock() else ""

    def longest_chunk(self) -> int:
        """Return the most tokens of a prompt that one step can take."""
        return int(min(self.model_runner.max_num_tokens, self.model_config.max_model_len - 1))

    def time_compiles(self) -> None:
        self.compile_clock = CompileClock()

    def take_compile_seconds(self) -> float:
        return self.compile_clock.take()

    def count_steps(self) -> None:
        self.step_counter = StepCounter(self.model_runner)

    def take_step_counts(self) -> tuple[int, int]:
        return self.step_counter.take()

    def start_recording(self) -> bool:
        """Start timing steps if the runner is the plugin's, and return whether it is."""
        ours = type(self.model_runner).__name__ == "TritonModelRunner"
        if ours:
            self.recorder = Recorder(self.model_runner)
        return ours

    def trace_kernels(self) -> None:
        self.recorder.trace()

    def finish_recording(self) -> dict[str, Any]:
        return self.recorder.finish()


def run(llm: LLM, cases: list[str], adapter: str | None, repeats: int) -> dict[str, Any]:
    config = llm.llm_engine.vllm_config
    is_plain = config.load_config.load_format == "dummy"
    if is_plain:
        llm.collective_rpc("seed_weights")
    if config.speculative_config:
        llm.collective_rpc("count_steps")
    (card,), (weight_bytes,) = map(llm.collective_rpc, ("card", "weight_bytes"))
    measure, cache = Measurements(llm, adapter, repeats), config.cache_config
    measurements: dict[str, Callable[[], float]] = {
        **{f"step-{batch}": partial(measure.step_ms, batch) for batch in BATCH_SIZES},
        **{f"top-p-{batch}": partial(measure.step_ms, batch, **TOP_P) for batch in BATCH_SIZES},
        **{f"verify-{batch}": partial(measure.verify_ms, batch) for batch in BATCH_SIZES},
        **{f"image-{batch}": partial(measure.step_ms, batch, images=True) for batch in BATCH_SIZES},
        "filters-8": partial(measure.step_ms, 8, **FILTERS),
        "penalty-8": partial(measure.step_ms, 8, **FILTERS, presence_penalty=1.5),
        "schema-8": partial(measure.step_ms, 8, structured_outputs=StructuredOutputsParams(SCHEMA)),
        "short-prompt": measure.short_prompt_ms,
        "prompt": lambda: 1000 * measure.seconds(1, 8192, 1),
        "throughput": lambda: 128 * 256 / measure.seconds(128, 256, 256),
        "stream": partial(measure.stream_tokens_per_second, 128),
        "long-stream": partial(measure.stream_tokens_per_second, 1024),
        "clients": measure.clients_tokens_per_second,
        # With one token more, the device and the host both have all 8,192 to give.
        "host-prefix": lambda: returning_prefix_ms(llm, measure.prompts(1, 8193), repeats),
        "sleep-1": lambda: sleeping_seconds(llm, measure.prompts(1, 8), level=1, rounds=3),
        "sleep-2": lambda: sleeping_seconds(llm, measure.prompts(1, 8), level=2, rounds=20),
        "capacity": lambda: cache.num_gpu_blocks * cache.block_size,
        "weights": lambda: weight_bytes / 2**30,
    }
    results = {"card": card, "backends": llm.collective_rpc("backends")[0], **measure.answers()}
    if takes_images(config.model_config):
        results["after-images"] = measure.answers(images=True)
    results |= {case: measurements[case]() for case in cases}
    results["profile"] = measure.profile() if is_plain and "step-1" in cases else None
    return results


def prepare(
    model: str, cases: list[str] | None, engine: dict[str, Any], adapter: str | None, repeats: int
) -> Callable[[], dict[str, Any]]:
    """Do the untimed set-up, and return the function that measures the engine.

    Without `cases`, only the start is measured. The config is made here, because making one
    imports the model in another process.
    """
    importlib.import_module("vllm.v1.worker.gpu.model_runner")
    importlib.import_module("vllm.v1.worker.gpu_worker")
    if is_stock():
        family, cache_dtype = load_config(model)["model_type"], engine.get("kv_cache_dtype", "auto")
        engine = engine | fallback_flags(family, missing_libraries(), cache_dtype)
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
