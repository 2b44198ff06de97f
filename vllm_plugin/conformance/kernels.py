"""Running the ops' checks, and finding the op that is to blame for a failure."""

import bisect
from dataclasses import replace

import torch

from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check, Result
from vllm_plugin.conformance.checks import CHECKS
from vllm_plugin.ops.reference import TORCH_OPS
from vllm_plugin.ops.runtime import Runtime, runtime_for, using


def _runtime(device: torch.device) -> Runtime:
    return runtime_for("device", torch.empty(0, device=device))


def _reason_to_skip(check: Check, runtime: Runtime) -> str | None:
    if check.needs_fp8 and not runtime.limits.fp8:
        return "the target's limits have no fp8"
    if check.portable_only and check.op in runtime.kernels:
        return "the engine never asks this of a replacement"
    return None


def _checks_of(op: str, dtype: torch.dtype, runtime: Runtime) -> list[Check]:
    own = (check for check in CHECKS if check.op == op and not _reason_to_skip(check, runtime))
    return [check for check in own if dtype in check.dtypes or len(check.dtypes) == 1]


def _run(check: Check, bench: Bench) -> None:
    torch.default_generator.manual_seed(0)
    check.run(bench)


def check_op(op: str, device: torch.device, dtype: torch.dtype) -> None:
    """Run one op's checks for a model of `dtype`, and raise the first failure."""
    if op not in TORCH_OPS:
        raise ValueError(f"op must be one of {list(TORCH_OPS)}, not {op!r}")
    for check in _checks_of(op, dtype, _runtime(device)):
        _run(check, Bench(device, dtype))


class KernelChecker:
    """Runs checks with the runtime that is configured when it is made."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.runtime = device, _runtime(device)

    def result_of(self, check: Check, dtype: torch.dtype) -> Result:
        name, bench = check.name(dtype), Bench(self.device, dtype)
        if reason := _reason_to_skip(check, self.runtime):
            return Result(name, check.op, "skipped", reason)
        if (reason := self._failure(check, bench)) is None:
            return Result(name, check.op, "passed")
        blamed = self._blame(check, bench) if self._device_works() else check.op
        return Result(name, check.op, "failed", reason, blamed, fatal=not self._device_works())

    def _failure(self, check: Check, bench: Bench, on_torch: int = 0) -> str | None:
        """Run a check with the first `on_torch` ops on torch, and say why it failed, if it did."""
        kernels = {**self.runtime.kernels, **dict(list(TORCH_OPS.items())[:on_torch])}
        try:
            with using(replace(self.runtime, kernels=kernels)):
                _run(check, bench)
        except AssertionError as error:
            return str(error) or repr(error)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _device_works(self) -> bool:
        """After an error such as a write out of bounds, many devices refuse all further work."""
        try:
            return (torch.ones(1).to(self.device) + 1).item() == 2
        except Exception:
            return False

    def _blame(self, check: Check, bench: Bench) -> str:
        """Name the op whose kernel fails a check, which may be one that the check's op calls.

        It is the last of the fewest leading ops that must go to torch for the check to pass. Going
        there can also steer a caller past its own fault, so that op must fail a check of its own.
        """
        ops = list(TORCH_OPS)

        def passes_up_to(last: int) -> bool:
            return self._failure(check, bench, on_torch=last + 1) is None

        last = bisect.bisect_left(range(len(ops)), True, key=passes_up_to)
        if last == len(ops) or ops[last] == check.op:
            return check.op
        own = _checks_of(ops[last], bench.dtype, self.runtime)
        return ops[last] if any(self._failure(each, bench) for each in own) else check.op
