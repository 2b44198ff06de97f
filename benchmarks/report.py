"""Benchmark results as JSON, a table and a plot.

`python -m benchmarks.report` rewrites the tables in the docs from benchmarks/results/.
"""

import argparse
import json
import re
import statistics
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from tabulate import tabulate

import vllm_plugin
from benchmarks.load_curves import LoadCurves
from benchmarks.step_profile import StepProfile

ROOT = Path(__file__).parent.parent
PUBLISHED = ROOT / "benchmarks" / "results"
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").glob("*benchmarks.md")))


@dataclass(frozen=True)
class Row:
    group: str
    case: str
    unit: str
    plugin: float
    peer: float

    @property
    def ratio(self) -> float:
        """Return the plugin's advantage over the peer: above 1 is better."""
        is_cost = self.unit in ("us", "ms", "s", "GiB")
        return self.peer / self.plugin if is_cost else self.plugin / self.peer


@dataclass(frozen=True)
class Report:
    name: str
    peer: str
    setup: str
    rows: list[Row]
    note: str = ""  # under the table

    @classmethod
    def load(cls, path: Path) -> "Report":
        fields = json.loads(path.read_text())
        return cls(**{**fields, "rows": [Row(**row) for row in fields["rows"]]})

    def means(self) -> dict[str, float]:
        """Return the geometric mean of the ratios in each named group."""
        groups = dict.fromkeys(row.group for row in self.rows if row.group)
        return {
            group: statistics.geometric_mean(r.ratio for r in self.rows if r.group == group)
            for group in groups
        }

    def table(self) -> str:
        lines = [
            (
                row.case,
                _figure(row.plugin, row.unit),
                _figure(row.peer, row.unit),
                f"{row.ratio:.2f}x",
            )
            for row in self.rows
        ]
        lines += [
            (f"**{g}, geometric mean**", "", "", f"**{m:.2f}x**") for g, m in self.means().items()
        ]
        table = tabulate(lines, ["Case", "Plugin", self.peer, "Ratio"], "github")
        return f"{self.setup}.\n\n{table}\n\n{self.note}".rstrip()

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.name}.json").write_text(json.dumps(asdict(self), indent=1) + "\n")
        (folder / f"{self.name}.md").write_text(self.table() + "\n")
        self.plot(folder / f"{self.name}.png")
        print(self.table())

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 1.3 + 0.32 * len(self.rows)), layout="constrained")
        axes = figure.subplots()
        ratios = [row.ratio for row in self.rows]
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
        bars = axes.barh([row.case for row in self.rows], ratios, color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xlabel(f"Plugin against {self.peer} (above 1 is better)")
        figure.suptitle(self.setup, fontsize=9)
        figure.savefig(path, dpi=110)


def _figure(value: float, unit: str) -> str:
    decimals = 0 if value >= 1000 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f} {unit}"


def parse_arguments(
    purpose: str, name: str, *, model: bool = False, own: argparse.ArgumentParser | None = None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=purpose, parents=[own] if own else [])
    if model:
        parser.add_argument("--model", default="Qwen/Qwen3-8B", help="its weights are not read")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--name", default=name, help="of the files written there")
    return parser.parse_args()


def describe_setup(card: str, formats: str = "bf16") -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("vllm", "torch", "triton"))
    return f"{card}, {formats}; plugin {vllm_plugin.__version__}, {packages}"


def ratios_by_model(reports: list[Report]) -> str:
    """Tabulate reports of the same cases, with a row of ratios for each."""
    cases = [row.case for row in reports[0].rows]
    lines = []
    for report in reports:
        ratios = {row.case: f"{row.ratio:.2f}x" for row in report.rows}
        lines.append([report.setup.partition(" on ")[0], *(ratios[case] for case in cases)])
    return str(tabulate(lines, ["Model", *cases], "github"))


def with_published_tables(page: str) -> str:
    """Rebuild the table of each `<!-- results: NAME -->` block in `page` from NAME.json.

    A block of several names gets only their ratios.
    """

    def block(match: re.Match[str]) -> str:
        path, *others = paths = [PUBLISHED / f"{name}.json" for name in match[1].split()]
        if others:
            table = ratios_by_model([*map(Report.load, paths)])
        elif match[1].startswith("load"):
            table = LoadCurves.load(path).table()
        else:
            table = (StepProfile if match[1].endswith("-profile") else Report).load(path).table()
        return f"<!-- results: {match[1]} -->\n{table}\n<!-- end -->"

    return re.sub(r"<!-- results: ([^>]+) -->.*?<!-- end -->", block, page, flags=re.S)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_published_tables(path.read_text()))
