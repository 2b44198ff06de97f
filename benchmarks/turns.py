"""Processes that start side by side, and then measure one at a time.

That holds among benchmarks too: while one measures, no other starts an engine or measures.
"""

import contextlib
import fcntl
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

TARGETS = ("cuda", "off")  # the plugin, then stock vLLM


class Job(NamedTuple):
    prepare: str  # "module:function". It does what is not timed, and returns what is.
    arguments: dict[str, Any]
    variables: dict[str, str]


@contextlib.contextmanager
def turn(*, alone: bool) -> Iterator[None]:
    """Wait for the card: alone to measure, or beside others that only start."""
    with Path(tempfile.gettempdir(), "vllm-plugin-benchmarks.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked engine keeps the file open.


def _start(job: Job, result: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", __name__, job.prepare, json.dumps(job.arguments), str(result)]
    return subprocess.Popen(command, env=os.environ | job.variables, stdin=subprocess.PIPE)


def run_in_turn(jobs: Sequence[Job]) -> list[Any]:
    """Prepare all jobs in parallel, then run them one at a time, and return their results."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        results = [Path(folder, str(index)) for index in range(len(jobs))]
        with turn(alone=False):
            processes = [*map(stack.enter_context, map(_start, jobs, results))]
            for process, result in zip(processes, results, strict=True):
                while not result.exists() and process.poll() is None:
                    time.sleep(0.1)
        if not all(result.exists() for result in results):
            raise SystemExit("A process failed to start; its log is above.")
        with turn(alone=True):
            for process in processes:
                process.communicate(b"go\n")
                if process.returncode:
                    raise SystemExit("A process failed; its log is above.")
        return [json.loads(result.read_text()) for result in results]


def _take_a_turn(prepare: str, arguments: str, result: str) -> None:
    measure = pkgutil.resolve_name(prepare)(**json.loads(arguments))
    Path(result).touch()
    if sys.stdin.readline():  # It is empty if another job has failed.
        Path(result).write_text(json.dumps(measure()))
        sys.stdout.flush()
        os._exit(0)  # Unloading vLLM takes seconds, for which the next job would wait.


if __name__ == "__main__":
    _take_a_turn(*sys.argv[1:])
