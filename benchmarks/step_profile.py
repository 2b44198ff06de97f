"""Where a decode step's time goes. `benchmarks.engines` records it inside the plugin's worker."""

import collections
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

FIRST_KERNEL = "_begin_decode_kernel"


@dataclass(frozen=True)
class StepProfile:
    setup: str
    kernels: list[tuple[str, float, float]]  # name, launches a step, microseconds a step
    step_us: float  # measured without the profiler
    host_us: float  # in the runner's Python
    weight_bytes: int  # that a step reads
    copy_bytes_per_us: float  # read and written

    @classmethod
    def load(cls, path: Path) -> "StepProfile":
        return cls(**json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")
        print(self.table())

    def table(self) -> str:
        rows = [(f"`{name}`", count, us) for name, count, us in self.kernels]
        rows.append(("**All**", sum(row[1] for row in rows), sum(row[2] for row in rows)))
        table = tabulate(rows, ["Kernel", "Launches", "us"], "github", floatfmt=".0f")
        share = self.weight_bytes / self.step_us / self.copy_bytes_per_us
        return (
            f"{self.setup}.\n\n{table}\n\n"
            f"Without the profiler the step takes {self.step_us:,.0f} us, and the runner's Python "
            f"{self.host_us:,.0f} us beside it.\nIt reads {self.weight_bytes / 1e9:.1f} GB of "
            f"weights, at {share:.0%} of the {self.copy_bytes_per_us / 1000:,.0f} GB/s that a "
            "plain copy moves."
        )


def time_by_kernel(ends: list[tuple[float, str]]) -> list[tuple[str, float, float]]:
    """Total each kernel's launches and time a step, from (end time, name) pairs.

    Kernels overlap under PDL, so each is charged the time since the previous one's end.
    """
    ends = sorted(ends)
    starts = [index for index, (_, name) in enumerate(ends) if name == FIRST_KERNEL]
    times = collections.defaultdict(list)
    for (before, _), (end, name) in itertools.pairwise(ends[starts[1] : starts[-1] + 1]):
        times[name.split("<")[0].split("::")[-1].strip("_")].append(end - before)
    steps = len(starts) - 2
    totals = [(name, len(each) / steps, sum(each) / steps) for name, each in times.items()]
    return sorted(totals, key=lambda total: -total[2])


def _head_weight(model: Any) -> Any:
    """Return the head's weight. A model whose head is always tied, as Gemma's is, has no module."""
    return (model.lm_head if hasattr(model, "lm_head") else model.model.embed_tokens).weight.data


def weight_bytes_a_token(model: Any) -> int:
    """Count what one token reads: the head, and the layers without the experts that it skips."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    total: int = _head_weight(model).nbytes
    for module in model.model.layers.modules():
        own = sum(
            weight.nbytes
            for name, weight in module.named_parameters(recurse=False)
            if not name.startswith("W_U")  # MLA's views of kv_b_proj
        )
        is_routed = isinstance(module, RoutedExperts)
        total += own * module.top_k // module.global_num_experts if is_routed else own
    return total


class Recorder:
    """A step profiler inside a worker. Host time comes first, since tracing slows launches."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.host_seconds: list[float] = []
        self.sampling_seconds: list[float] = []
        runner.execute_model = self._timed(runner.execute_model, self.host_seconds)
        runner.sample_tokens = self._timed(runner.sample_tokens, self.sampling_seconds)

    @staticmethod
    def _timed(call: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = call(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return timed

    def trace(self) -> None:
        import torch

        del self.runner.execute_model, self.runner.sample_tokens
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.profiler.start()

    def finish(self) -> dict[str, Any]:
        import torch
        from triton.testing import do_bench

        self.profiler.stop()
        on_gpu = [e for e in self.profiler.events() if e.device_type.name == "CUDA"]
        model = self.runner.get_model()
        source = _head_weight(model)
        copy = torch.empty_like(source[: (256 << 20) // source[0].nbytes])
        copy_ms = do_bench(lambda: copy.copy_(source[: len(copy)]), return_mode="median")
        return {
            "kernels": time_by_kernel([(e.time_range.end, e.name) for e in on_gpu]),
            "host_us": 1e6
            * sum(map(statistics.median, (self.host_seconds, self.sampling_seconds))),
            "weight_bytes": weight_bytes_a_token(model),
            "copy_bytes_per_us": 2 * copy.nbytes / copy_ms / 1000,
        }
