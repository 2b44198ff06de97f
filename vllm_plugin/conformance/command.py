"""Choosing the checks that a command line names, and running them in turn."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from tqdm import tqdm

from vllm_plugin.conformance.check import Result
from vllm_plugin.conformance.checks import CHECKS
from vllm_plugin.conformance.kernels import KernelChecker
from vllm_plugin.conformance.models import MODELS, result_of_model
from vllm_plugin.conformance.report import Report, as_line
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.ops.reference import TORCH_OPS
from vllm_plugin.targets.target import Target


class _Job(NamedTuple):
    name: str
    op: str | None
    run: Callable[[], Result]

    def matches(self, pattern: str) -> bool:
        return pattern == (self.op or "model") or fnmatchcase(self.name, pattern)


def _jobs(checker: KernelChecker, patterns: Sequence[str], models: bool) -> list[_Job]:
    jobs = [
        _Job(check.name(dtype), check.op, partial(checker.result_of, check, dtype))
        for check in CHECKS
        for dtype in check.dtypes
    ]
    if models:
        jobs += [_Job(name, None, partial(result_of_model, name)) for name in MODELS]
    for pattern in patterns:
        if not any(job.matches(pattern) for job in jobs):
            raise UnsupportedError(
                f"No check is named {pattern!r}. Give a pattern such as '*FP8*', `model` without "
                f"--skip-models, or an op: {', '.join(TORCH_OPS)}."
            )
    return [job for job in jobs if not patterns or any(map(job.matches, patterns))]


def certify(
    target: Target, device: torch.device, patterns: Sequence[str], *, models: bool
) -> Report:
    """Run the checks that match any of `patterns`, or all, and print each result as it comes."""
    checker = KernelChecker(device)
    jobs, kernels = _jobs(checker, patterns, models), checker.runtime.kernels
    on_torch = [name for name, op in TORCH_OPS.items() if kernels.get(name) is op]
    replaced = [*sorted(kernels.keys() - set(on_torch)), *target.kernels_of_vllm()]
    report = Report(target.name, str(device), replaced, on_torch)
    print(report.heading(), flush=True)
    device_works = True
    for job in (progress := tqdm(jobs, unit="check", leave=False, disable=None)):
        if not device_works:
            report.results.append(Result(job.name, job.op, "skipped", "the device had stopped"))
            continue
        progress.set_description(job.name)
        report.results.append(result := job.run())
        with progress.external_write_mode():
            print(as_line(result), flush=True)  # A kernel may yet crash the process.
        device_works = not result.fatal
    return report
