"""The RMS norm before a matmul, which its kernel fuses in where it can."""

from typing import NamedTuple

import torch

from vllm_plugin.ops.norm.kernels import rms_norm


class InputNorm(NamedTuple):
    """An RMS norm that multiplies by `weight + offset`. Without a weight, there is no norm."""

    weight: torch.Tensor | None = None
    eps: float = 0.0  # from `checked_eps`
    offset: float = 0.0

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """Run the norm as a kernel of its own."""
        if self.weight is None:
            return x
        return rms_norm(x, self.weight, self.eps, weight_offset=self.offset)


NO_NORM = InputNorm()
