"""Decode beside FlashAttention-3, by batch and context: `python -m benchmarks.heat_map`."""

import itertools
from pathlib import Path

import numpy as np

from benchmarks.kernels import decode_case, measure
from benchmarks.racing import start_on_hopper
from benchmarks.report import Report, parse_arguments

BATCHES = (1, 2, 4, 8, 16, 32, 48, 64, 80, 128, 160, 256, 512)
CONTEXTS = (128, 512, 2048, 8192, 32_768, 131_072)
MAX_KEYS = 1 << 21  # 8 GiB a layer. No card holds a model's layers of more.
POINTS = [each for each in itertools.product(BATCHES, CONTEXTS) if each[0] * each[1] <= MAX_KEYS]


class HeatMap(Report):
    """A report with a row for each of POINTS, plotted by batch and context."""

    def plot(self, path: Path) -> None:
        from matplotlib.colors import TwoSlopeNorm
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 6), layout="constrained")
        axes, ratios = figure.subplots(), np.full((len(BATCHES), len(CONTEXTS)), np.nan)
        for (batch, context), row in zip(POINTS, self.rows, strict=True):
            y, x = BATCHES.index(batch), CONTEXTS.index(context)
            ratios[y, x] = row.ratio
            axes.text(x, y, f"{row.ratio:.2f}", ha="center", va="center")
        axes.imshow(ratios, cmap="RdBu", norm=TwoSlopeNorm(1, 0.5, 2.5), aspect="auto")
        axes.set_xticks(range(len(CONTEXTS)), [f"{context:,}" for context in CONTEXTS])
        axes.set_yticks(range(len(BATCHES)), map(str, BATCHES))
        axes.set(xlabel="Context", ylabel="Requests", title=f"Plugin against {self.peer}")
        figure.suptitle(self.setup, fontsize=9)
        figure.savefig(path, dpi=110)


def main() -> None:
    args, setup = parse_arguments(__doc__, "heat-map"), start_on_hopper()
    rows = [measure(decode_case(*point), rounds=5) for point in POINTS]
    HeatMap(args.name, "FA3", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
