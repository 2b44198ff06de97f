"""The client of `vllm bench serve`, called in this process so that it is imported only once."""

import asyncio
import contextlib
import gc
import io
import math
from typing import Any

import numpy as np
from vllm.benchmarks import serve
from vllm.benchmarks.datasets import SampleRequest

MODEL = "model"  # the name that the servers give it
_LATENCIES = ["ttft", "tpot", "itl", "e2el"]
_KEPT = (
    *("completed", "duration", "request_throughput", "output_throughput"),
    *(f"{statistic}_{name}_ms" for name in _LATENCIES for statistic in ("median", "p99")),
)


def figures(result: dict[str, Any], output_lens: list[int]) -> dict[str, float]:
    """Keep the figures of a run, or exit unless every request got all its tokens."""
    if result["output_lens"] != output_lens:
        error = next(filter(None, result["errors"]), "an answer has another length")
        raise SystemExit(
            f"The server did not finish every request: {error}. If the requests are too long for "
            "it, raise its --max-model-len or lower --scale."
        )
    return {key: round(float(result[key]), 4) for key in _KEPT}


def send(
    url: str,
    tokenizer: Any,
    requests: list[tuple[list[int], int]],
    clients: int | None = None,
    rate: float = math.inf,
) -> dict[str, float]:
    """Send requests from a closed loop of `clients`, or as a Poisson process of `rate` a second."""
    samples = [SampleRequest(prompt, len(prompt), new_tokens) for prompt, new_tokens in requests]
    np.random.seed(0)  # Every server gets the same arrivals.
    gc.collect()
    gc.freeze()  # As in vLLM's command: a full collection would count as the server's latency.
    run = serve.benchmark(
        task_type=serve.TaskType.GENERATION, endpoint_type="openai", base_url=url,
        api_url=f"{url}/v1/completions", model_id=MODEL, model_name=MODEL, tokenizer=tokenizer,
        input_requests=samples, request_rate=rate, burstiness=1.0, max_concurrency=clients,
        ignore_eos=True, extra_body={"temperature": 0}, selected_percentile_metrics=_LATENCIES,
        selected_percentiles=[99], ready_check_timeout_sec=0, num_warmups=0, disable_tqdm=True,
        logprobs=None, profile=False, goodput_config_dict={}, lora_modules=None, extra_headers=None,
    )  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()):
        result = asyncio.run(run)
    gc.unfreeze()
    return figures(result, [new_tokens for _, new_tokens in requests])
