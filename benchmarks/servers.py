"""The servers that the serving benchmark compares, each a `vllm serve` on the loopback address."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import requests

from vllm_plugin.pacing import SWITCH
from vllm_plugin.variables import TARGET_VARIABLE

NAMES = "stock, stock-BUDGET, plugin, unpaced, paced-STEP_TOKENS or paced-STEP_TOKENS-DRAIN_STEPS"


def is_stock(name: str) -> bool:
    return name.partition("-")[0] == "stock"


def own_settings(name: str) -> dict[str, Any]:
    """Return the engine's arguments that a server's name stands for."""
    kind, *words = name.split("-")
    numbers = [int(word) for word in words if word.isdigit()]
    match kind, numbers:
        case _ if len(numbers) < len(words):
            pass
        case "stock" | "plugin", []:
            return {}
        case "stock", [budget]:
            return {"max_num_batched_tokens": budget}
        case "unpaced", []:
            return {"additional_config": {SWITCH: False}}
        case "paced", [_] | [_, _]:
            pace = dict(zip(("step_tokens", "drain_steps"), numbers, strict=False))
            return {"additional_config": {SWITCH: pace}}
    raise SystemExit(f"There is no server named {name}. Give any of {NAMES}.")


def as_flags(settings: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


def environment(name: str) -> dict[str, str]:
    """Start from this process's first environment: importing the plugin sets vLLM's variables."""
    variables: dict[str, str] = psutil.Process().environ() | {"VLLM_SERVER_DEV_MODE": "1"}
    if is_stock(name):
        variables[TARGET_VARIABLE] = "off"
    elif variables.get(TARGET_VARIABLE, "off") == "off":
        variables[TARGET_VARIABLE] = "cuda"
    return variables


@dataclass
class Server:
    name: str
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                if requests.get(f"{self.url}/health").ok:
                    return
            time.sleep(0.5)
        raise SystemExit(f"The server {self.name} did not start. Its log is {self.log}.")

    def call(self, method: str) -> Any:
        """Run a method of `WorkerCalls`, and return the first worker's result as text."""
        response = requests.post(f"{self.url}/collective_rpc", json={"method": method})
        response.raise_for_status()
        return response.json()["results"][0] if response.content else None

    def take_compile_seconds(self) -> float:
        return float(self.call("take_compile_seconds"))

    def complete(self, prompt: list[int]) -> None:
        request: dict[str, Any] = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
        requests.post(f"{self.url}/v1/completions", json=request).raise_for_status()

    def describe(self) -> str:
        """Say which back ends stock vLLM chose, or whether the plugin paces."""
        if is_stock(self.name):
            return str(self.call("backends"))
        line = re.search(r"Prompts are (not )?paced.*", self.log.read_text())
        return f"{line[0]}." if line else "Its log does not say whether prompts are paced."


@contextlib.contextmanager
def serving(name: str, model: str, flags: list[str], log: Path) -> Iterator[Server]:
    """Start a server without waiting for it, and end all its processes afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += as_flags(own_settings(name) | {"host": "127.0.0.1", "port": port})
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment(name), stdout=output, stderr=output, process_group=0
        )
    try:
        yield Server(name, f"http://127.0.0.1:{port}", process, log)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
