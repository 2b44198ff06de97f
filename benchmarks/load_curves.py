"""The serving benchmark's points as JSON, tables and plots of latency against throughput."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tabulate import tabulate

from benchmarks.servers import is_stock
from benchmarks.workloads import WORKLOADS, Load

Figures = dict[str, float]
THROUGHPUT = "output_throughput"
LATENCIES = {
    "median_ttft_ms": "First token, median",
    "p99_ttft_ms": "First token, p99",
    "median_tpot_ms": "Per token, median",
    "p99_tpot_ms": "Per token, p99",
    "median_e2el_ms": "Request, median",
}
_LEGEND = (
    "Times are in ms. Ratios above 1 are better. Those of times are against `{peer}`, and those of "
    "throughput against the fastest of `{peer}` and any other stock server that ran."
)


@dataclass
class LoadCurves:
    name: str
    peer: str  # the server whose capacity sets the rates
    settings: str  # Points are added only under the same ones.
    setup: str = ""
    notes: dict[str, str] = field(default_factory=dict)  # by server
    # By workload, then server, then load
    points: dict[str, dict[str, dict[str, Figures]]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "LoadCurves":
        return cls(**json.loads(path.read_text()))

    def get(self, workload: str, server: str, load: Load) -> Figures | None:
        return self.points.get(workload, {}).get(server, {}).get(str(load))

    def add(self, workload: str, server: str, load: Load, figures: Figures) -> None:
        self.points.setdefault(workload, {}).setdefault(server, {})[str(load)] = figures

    def capacity(self, workload: str) -> float | None:
        """Return the peer's requests a second in the closed loop that saturates it."""
        figures = self.get(workload, self.peer, Load(clients=WORKLOADS[workload].clients[-1]))
        return figures["request_throughput"] if figures else None

    def _loads(self, workload: str) -> list[Load]:
        return sorted({Load.parse(each) for run in self.points[workload].values() for each in run})

    def _measured(self, workload: str, load: Load) -> dict[str, Figures]:
        runs = self.points[workload].items()
        return {name: run[str(load)] for name, run in runs if str(load) in run}

    def _shown(self, workload: str, load: Load) -> dict[str, Figures]:
        """Return each server's figures, but of stock's runs with a budget only the best.

        Arrivals fix the throughput, so under them the best has the least request latency.
        """
        measured = self._measured(workload, load)
        ranked = sorted(
            (-figures[THROUGHPUT] if load.clients else figures["median_e2el_ms"], name)
            for name, figures in measured.items()
            if self._has_budget(name)
        )
        worse = {name for _, name in ranked[1:]}
        order = sorted(measured, key=lambda name: (name != self.peer, not is_stock(name)))
        return {name: measured[name] for name in order if name not in worse}

    def _has_budget(self, server: str) -> bool:
        return is_stock(server) and server not in ("stock", self.peer)

    def _rows(self, workload: str, load: Load) -> list[list[str]]:
        shown, rows = self._shown(workload, load), []
        peer = shown.get(self.peer)
        rivals = {
            name: figures[THROUGHPUT]
            for name, figures in self._measured(workload, load).items()
            if name == self.peer or is_stock(name)
        }
        for name, figures in shown.items():
            cells = [f"{figures[THROUGHPUT]:,.0f}", *(f"{figures[key]:,.1f}" for key in LATENCIES)]
            if peer and name not in rivals:
                ratios = [figures[THROUGHPUT] / max(rivals.values())]
                ratios += [peer[key] / (figures[key] or math.nan) for key in LATENCIES]
                cells = [f"{cell} ({r:.2f}x)" for cell, r in zip(cells, ratios, strict=True)]
            rows.append([f"{load} clients" if load.clients else f"Poisson, {load}", name, *cells])
        return rows

    def table(self) -> str:
        parts = [f"{self.setup}."]
        for workload in self.points:
            rows = [row for load in self._loads(workload) for row in self._rows(workload, load)]
            capacity = self.capacity(workload)
            full = f": 100% is {capacity:.2f} requests a second" if capacity else ""
            headers = ["Load", "Server", "Tokens/s", *LATENCIES.values()]
            parts += [
                f"`{workload}`{full}.",
                tabulate(rows, headers, "github", disable_numparse=True),
            ]
        notes = "\n".join(f"- `{server}`: {note}" for server, note in self.notes.items())
        return "\n\n".join([*parts, _LEGEND.format(peer=self.peer), notes]).rstrip()

    def save(self, folder: Path) -> None:
        """Write the JSON and the tables. A run that is killed here keeps its earlier points."""
        (partial := folder / f"{self.name}.partial").write_text(json.dumps(asdict(self), indent=1))
        partial.replace(folder / f"{self.name}.json")
        (folder / f"{self.name}.md").write_text(self.table() + "\n")

    def plot(self, workload: str, folder: Path) -> None:
        """Draw a row of plots for the closed loops, and one for the arrivals."""
        from matplotlib.figure import Figure

        loads, runs = self._loads(workload), self.points[workload]
        kinds = {
            "Closed loops": [load for load in loads if load.clients],
            "Poisson arrivals": [load for load in loads if load.percent],
        }
        kinds = {kind: each for kind, each in kinds.items() if each}
        figure = Figure(figsize=(17, 1 + 3.2 * len(kinds)), layout="constrained")
        grid, lines = figure.subplots(len(kinds), len(LATENCIES), squeeze=False), {}
        for row, (kind, of_kind) in zip(grid, kinds.items(), strict=True):
            for axes, (key, title) in zip(row, LATENCIES.items(), strict=True):
                for index, (server, run) in enumerate(runs.items()):
                    curve = [run[str(load)] for load in of_kind if str(load) in run]
                    style = f"C{index % 10}o" + ("--" if is_stock(server) else "-")
                    xs, ys = ([point[each] for point in curve] for each in (THROUGHPUT, key))
                    (lines[server],) = axes.plot(xs, ys, style)
                axes.update_datalim([(0, 0)])  # Axes that start higher exaggerate a small lead.
                axes.set(xlim=0, ylim=0)
                axes.set(title=title, xlabel=f"{kind}: output tokens/s", ylabel="ms")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
        figure.suptitle(f"{workload}: {self.setup}", fontsize=10)
        figure.savefig(folder / f"{self.name}-{workload}.png", dpi=90)
