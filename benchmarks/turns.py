"""Processes that import side by side, and then measure one at a time."""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

# Benchmarks that are started together also wait for one another.
CARD = FileLock(Path(tempfile.gettempdir(), "vllm-plugin-benchmarks.lock"))
TARGETS = ("cuda", "off")  # the plugin, then stock vLLM


class Job(NamedTuple):
    prepare: str  # "module:function". It does what is not timed, and returns what is.
    arguments: dict[str, Any]
    variables: dict[str, str]


def run_in_turn(jobs: Sequence[Job]) -> list[Any]:
    """Prepare all jobs in parallel, then run them one at a time, and return their results."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = []
        for index, job in enumerate(jobs):
            result = Path(folder, str(index))
            command = [sys.executable, "-m", __name__, job.prepare, json.dumps(job.arguments)]
            process = subprocess.Popen(
                [*command, result], env=os.environ | job.variables, stdin=subprocess.PIPE
            )
            started.append((stack.enter_context(process), result))
        for process, result in started:
            while not result.exists():
                if process.poll() is not None:
                    raise SystemExit("A process failed to start; its log is above.")
                time.sleep(0.1)
        with CARD:
            for process, _ in started:
                process.communicate(b"go\n")
                if process.returncode:
                    raise SystemExit("A process failed; its log is above.")
        return [json.loads(result.read_text()) for _, result in started]


def _take_a_turn(prepare: str, arguments: str, result: str) -> None:
    measure = pkgutil.resolve_name(prepare)(**json.loads(arguments))
    Path(result).touch()
    if sys.stdin.readline():  # It is empty if another job has failed.
        Path(result).write_text(json.dumps(measure()))
        sys.stdout.flush()
        os._exit(0)  # Unloading vLLM takes seconds, for which the next job would wait.


if __name__ == "__main__":
    _take_a_turn(*sys.argv[1:])
