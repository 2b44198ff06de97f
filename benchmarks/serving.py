"""`vllm bench serve` against the plugin and against stock vLLM: `python -m benchmarks.serving`."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import requests
import torch

from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.turns import TARGETS, Job, run_in_turn

LOAD = {"input-len": 1024, "output-len": 256, "max-concurrency": 64, "num-prompts": 320}
# Both servers are up at once. Each cache holds the whole load of Qwen3-8B.
ENGINE = {
    "load-format": "dummy",
    "dtype": "bfloat16",
    "gpu-memory-utilization": 0.25,
    "kv-cache-memory-bytes": 14 << 30,
}
MEASURES = {
    "output_throughput": ("throughput, 1,024 in and 256 out, 64 at once", "tokens/s"),
    "median_tpot_ms": ("median time for an output token", "ms"),
    "median_ttft_ms": ("median time to the first token", "ms"),
}


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


@contextlib.contextmanager
def _serving(model: str, target: str) -> Iterator[dict[str, Any]]:
    """Run `vllm serve` for a target, and yield the arguments of `prepare`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += [*_flags({"host": "127.0.0.1", "port": port, **ENGINE})]
    command += ["--no-enable-prefix-caching"]
    with subprocess.Popen(command, env=os.environ | {"VLLM_TRITON_TARGET": target}) as server:
        try:
            yield {"model": model, "pid": server.pid, "port": port}
        finally:
            server.terminate()


def _wait_for(pid: int, port: int) -> None:
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        try:
            requests.get(f"http://127.0.0.1:{port}/health").raise_for_status()
            return
        except requests.RequestException:
            time.sleep(0.5)
    raise SystemExit("A server failed; its log is above.")


def prepare(model: str, pid: int, port: int) -> Callable[[], dict[str, float]]:
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.add_cli_args(parser := FlexibleArgumentParser())
    client = {"model": model, "host": "127.0.0.1", "port": port, "dataset-name": "random"}
    args = parser.parse_args([*_flags({**client, **LOAD, "num-warmups": 4}), "--ignore-eos"])
    _wait_for(pid, port)

    def measure() -> dict[str, float]:
        measured = serve.main(args)
        if measured["total_output_tokens"] != LOAD["num-prompts"] * LOAD["output-len"]:
            raise SystemExit("A server did not finish every request.")
        return {key: round(float(measured[key]), 2) for key in MEASURES}

    return measure


def main() -> None:
    args = parse_arguments(__doc__, "serving", model=True)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(_serving(args.model, target)) for target in TARGETS]
        ours, stock = run_in_turn([Job("benchmarks.serving:prepare", each, {}) for each in servers])
    rows = [Row("", case, unit, ours[key], stock[key]) for key, (case, unit) in MEASURES.items()]
    setup = f"{Path(args.model).name} on {describe_setup(torch.cuda.get_device_name())}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
