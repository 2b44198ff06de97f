"""`vllm bench serve` against the plugin and against stock vLLM: `python -m benchmarks.serving`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import requests
import torch

from benchmarks.report import Report, Row, describe_setup, parse_arguments

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
LOAD = {"input-len": 1024, "output-len": 256, "max-concurrency": 64, "num-prompts": 512}
MEASURES = {
    "output_throughput": ("throughput, 1,024 in and 256 out, 64 at once", "tokens/s"),
    "median_tpot_ms": ("median time for an output token", "ms"),
    "median_ttft_ms": ("median time to the first token", "ms"),
}


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            requests.get(f"http://127.0.0.1:{port}/health").raise_for_status()
            return
        except requests.RequestException:
            time.sleep(0.5)
    raise SystemExit("A server failed; its log is above.")


def measure(model: str, target: str, load: dict[str, int] = LOAD) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    variables = os.environ | {"VLLM_TRITON_TARGET": target}
    engine = ["--load-format", "dummy", "--dtype", "bfloat16", "--no-enable-prefix-caching"]
    server = subprocess.Popen([*VLLM, "serve", model, *address, *engine], env=variables)
    try:
        _wait_for(server, port)
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            client = [*VLLM, "bench", "serve", "--model", model, *address, "--ignore-eos"]
            client += ["--dataset-name", "random", *(f"--{k}={v}" for k, v in load.items())]
            client += ["--num-warmups", "4", "--save-result", "--result-filename", str(result)]
            subprocess.run(client, env=variables, check=True)
            measured: dict[str, Any] = json.loads(result.read_text())
    finally:
        server.terminate()
        server.wait()
    if measured["total_output_tokens"] != load["num-prompts"] * load["output-len"]:
        raise SystemExit(f"The target {target} did not finish every request.")
    return measured


def main() -> None:
    args = parse_arguments(__doc__, "serving", model=True)
    ours, stock = (measure(args.model, target) for target in ("cuda", "off"))
    rows = [
        Row("", case, unit, round(ours[key], 2), round(stock[key], 2))
        for key, (case, unit) in MEASURES.items()
    ]
    setup = f"{Path(args.model).name} on {describe_setup(torch.cuda.get_device_name())}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
