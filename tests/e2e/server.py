"""`vllm serve` in a child process, on the loopback interface."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import requests

from tests.support import ON_GPU, environment

# Test servers share the card.
SMALL_CACHE = ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.05"]
VLLM = "vllm.entrypoints.cli.main"


class Server:
    def __init__(self, process, port, log_path):
        self.process, self.log_path = process, log_path
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until_ready(self, seconds=900):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                if requests.get(f"{self.url}/health").ok:
                    return
            time.sleep(0.3)
        raise RuntimeError("the server did not start")

    def call(self, method, worker=0):
        """A method of the Probe, on every worker. Returns one's result."""
        response = requests.post(f"{self.url}/collective_rpc", json={"method": method})
        response.raise_for_status()
        return response.json()["results"][worker] if response.content else None

    def metric(self, name, engine=0):
        text = requests.get(f"{self.url}/metrics").text
        return float(re.search(rf'^vllm:{name}{{engine="{engine}".*}} (\S+)$', text, re.M)[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def launch(
    model, *arguments, main=VLLM, python=sys.executable, memory=SMALL_CACHE, under=(), **variables
):
    """`serve`, without waiting for it."""
    port = free_port()
    command = [*under, python, "-m", main, "serve", model, *arguments]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "model"]
    command += ["--worker-extension-cls", "probe.Probe", *(memory if ON_GPU else [])]
    if not ON_GPU:  # It saves importing vLLM again in each process.
        variables.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        # The checkout stays off the server's path, so that it runs the plugin as installed.
        for module in "probe.py", "loopback.py":
            shutil.copy(Path(__file__).with_name(module), folder)
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment(VLLM_SERVER_DEV_MODE=1, **variables),
            cwd=folder,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server = Server(process, port, Path(log.name))
        try:
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(server.log)  # pytest shows it for a test that fails


@contextlib.contextmanager
def serve(model, *arguments, **settings):
    with launch(model, *arguments, **settings) as server:
        server.wait_until_ready()
        server.call("watch")
        yield server
