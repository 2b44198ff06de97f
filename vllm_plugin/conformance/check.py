"""What a check of an op is, and what comes of any check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from vllm_plugin.conformance.bench import Bench
from vllm_plugin.ops.shapes import FLOAT_DTYPES


@dataclass(frozen=True)
class Check:
    """A function that raises if `op` is wrong."""

    op: str
    run: Callable[[Bench], None]
    detail: str = ""
    needs_fp8: bool = False  # The engine makes these calls only if the limits have `fp8`.
    portable_only: bool = False  # The engine never makes these calls of a replacement.
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES  # only one, if the op sees no floats
    through: str | None = None  # the op that shows whether a plan is right; its checks come first

    def name(self, dtype: torch.dtype) -> str:
        name = f"{self.op}, {self.detail}" if self.detail else self.op
        return f"{name} ({str(dtype).removeprefix('torch.')})" if len(self.dtypes) > 1 else name


@dataclass(frozen=True)
class Result:
    name: str
    op: str | None  # None for a model
    status: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    blamed: str | None = None  # the op whose kernel made it fail
    fatal: bool = False  # The device did not work any more afterwards.
