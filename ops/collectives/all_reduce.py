"""An all-reduce, the residual add and the norm after it, which a target may do in one kernel."""

from typing import Protocol

import torch
import torch.distributed as dist

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.norm.kernels import rms_norm
from vllm_plugin.ops.runtime import replaceable
from vllm_plugin.ops.shapes import FLOAT_DTYPES


class Ranks(Protocol):
    """The ranks of a collective. The engine passes vLLM's tensor-parallel group."""

    @property
    def device_group(self) -> dist.ProcessGroup | None:
        """Torch's group of them, or None if only `all_reduce` reaches the others."""

    def all_reduce(self, part: torch.Tensor, /) -> torch.Tensor:
        """Return the sum of every rank's `part`."""


@replaceable
def all_reduce_add_norm(
    stream: torch.Tensor,
    part: torch.Tensor,
    ranks: Ranks,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
) -> torch.Tensor | None:
    """Add the sum of every rank's `part` in place to `stream`, the residual. Both are [M, N].

    With `norm_weight`, return the RMSNorm of the new residual as a tensor of its own.
    """
    check_tensor("part", part, (None, None), FLOAT_DTYPES, part.device)
    check_tensor("stream", stream, tuple(part.shape), FLOAT_DTYPES, part.device)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (part.shape[1],), FLOAT_DTYPES, part.device)
    stream.add_(ranks.all_reduce(part))
    if norm_weight is None:
        return None
    return rms_norm(stream, norm_weight, eps, weight_offset=norm_offset)
