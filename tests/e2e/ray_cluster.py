"""Serves a model on two ranks of a Ray cluster of one node, and checks the answers.

Ray listens on every interface, so this belongs in a network namespace that has only loopback.
"""

import contextlib
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.e2e.seeded import assert_equal_in_fp32, complete
from tests.e2e.server import free_port, serve
from tests.e2e.test_families import ENGINE, PROMPTS
from tests.support import ON_GPU, environment, with_path


@contextlib.contextmanager
def cluster(folder):
    """Yields the variables that lead vLLM to it."""
    port = free_port()
    variables = {
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # or it finds its address by a route to 8.8.8.8
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_TMPDIR": folder,
        "VLLM_TRITON_TARGET": "cuda" if ON_GPU else "interpreter",
    }
    # Without this file Ray asks metadata services which cloud it is on, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    shutil.copy(Path(__file__).with_name("probe.py"), folder)
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    command += ["--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=1", "--num-gpus=2"]
    command += ["--include-dashboard=false", "--disable-usage-stats"]
    command += [f"--object-store-memory={100 << 20}"]
    settings = environment(**variables, HOME=folder, PYTHONPATH=with_path(folder))
    head = subprocess.Popen(command, env=settings)
    try:
        while not (folder / "ray" / "ray_current_cluster").exists():
            assert head.poll() is None, "Ray did not start"
            time.sleep(0.5)
        yield {**variables, "RAY_ADDRESS": f"127.0.0.1:{port}"}
    finally:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def main(model):
    arguments = "--dtype", "float32", *ENGINE, "-tp", 2, "--distributed-executor-backend", "ray"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        cluster(Path(folder)) as variables,
        serve(model, *arguments, VLLM_WORKER_MULTIPROC_METHOD=None, **variables) as server,
    ):
        completions = complete(server, PROMPTS, 5)
        assert server.call("report")["fused"]
        assert psutil.Process(server.call("resources")["pid"]).parent().name() == "raylet"
    assert_equal_in_fp32(model, completions)


if __name__ == "__main__":
    main(sys.argv[1])
