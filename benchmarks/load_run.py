"""How the serving benchmark warms a server and times its points."""

import argparse
import itertools
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import load_client
from benchmarks.load_curves import LATENCIES, THROUGHPUT, Figures, LoadCurves
from benchmarks.measurements import settled_seconds
from benchmarks.report import describe_setup
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Load

_SIZE_STEP = 32  # Stock vLLM compiles gpt-oss's router anew for each span of so many tokens.
_QUIET_SIZES = 4
_MOST_TRIES = 6  # runs of a point, to get one in which nothing compiles


def compile_every_size(server: Server) -> None:
    """Send prompts of falling lengths, until several spans in a row compile nothing.

    A span takes two prompts, since Triton compiles a kernel of its own for multiples of 16.
    """
    tokens, quiet = random.Random(0), 0
    longest = int(server.call("longest_chunk"))
    for end in range(_SIZE_STEP * math.ceil(longest / _SIZE_STEP), 0, -_SIZE_STEP):
        for length in end - _SIZE_STEP + 16, end - _SIZE_STEP + 1:
            server.complete(tokens.choices(range(256), k=min(length, longest)))
        quiet = 0 if server.take_compile_seconds() else quiet + 1
        if quiet == _QUIET_SIZES:
            return


@dataclass
class Run:
    args: argparse.Namespace
    curves: LoadCurves
    formats: str
    tokenizer: Any

    def _send(self, server: Server, workload: str, load: Load, count: int, seed: str) -> Figures:
        requests = WORKLOADS[workload].requests(
            count, f"{workload}, {load}, {seed}", len(self.tokenizer), self.args.scale
        )
        arrivals = load.clients or None, self._rate(workload, load)
        return load_client.send(server.url, self.tokenizer, requests, *arrivals)

    def _rate(self, workload: str, load: Load) -> float:
        capacity = self.curves.capacity(workload)
        return capacity * load.percent / 100 if capacity and load.percent else math.inf

    def _warm_up(self, server: Server, workload: str, loads: list[Load]) -> None:
        """Repeat a closed loop until it stops gaining. As it drains, it meets smaller batches."""
        for prefix in WORKLOADS[workload].shared_prefixes(len(self.tokenizer), self.args.scale):
            server.complete(prefix)  # A few clients would leave some of them cold.
        clients = max(load.clients or WORKLOADS[workload].clients[-2] for load in loads)
        load, seeds = Load(clients=clients), map("warm-up {}".format, itertools.count())
        settled_seconds(
            lambda: self._send(server, workload, load, clients, next(seeds))["duration"]
        )

    def _point(self, server: Server, workload: str, load: Load) -> Figures:
        """Time a point. A run with any compilation does not count: one can set a percentile."""
        count = load.clients * self.args.rounds
        if load.percent:
            count = math.ceil(self._rate(workload, load) * self.args.seconds)
            self._send(server, workload, load, math.ceil(count / 10), "warm-up")  # small batches
        server.take_compile_seconds()
        for attempt in range(_MOST_TRIES):
            figures = self._send(server, workload, load, count, f"timed {attempt}")
            if not server.take_compile_seconds():
                return figures
        raise SystemExit(
            f"{server.name} still compiled kernels in each of {_MOST_TRIES} runs of {workload} at "
            f"{load}, so it is not warm. Run the benchmark again: Triton has cached them. A "
            "--max-model-len below the server's budget of tokens keeps larger steps from warming."
        )

    def _note_setup(self, server: Server) -> None:
        setup = (
            f"{Path(self.args.model).name} on {describe_setup(server.call('card'), self.formats)}"
        )
        if self.curves.setup not in ("", setup):
            raise SystemExit(f"The earlier points are of {self.curves.setup}. Give another --name.")
        self.curves.setup, self.curves.notes[server.name] = setup, server.describe()

    def measure(self, server: Server, missing: dict[str, list[Load]]) -> None:
        self._note_setup(server)
        for workload, loads in missing.items():
            self._warm_up(server, workload, loads)
            for load in loads:
                figures = self._point(server, workload, load)
                self.curves.add(workload, server.name, load, figures)
                self.curves.save(self.args.out)
                shown = ", ".join(f"{key} {figures[key]:,.1f}" for key in (THROUGHPUT, *LATENCIES))
                print(f"{server.name}, {workload}, {load}: {shown}", flush=True)
