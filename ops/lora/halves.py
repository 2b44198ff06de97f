"""`add_lora` in two ops, for layers that do something else between x @ A.T and the rest."""

from collections.abc import Sequence

import torch

from vllm_plugin.ops.lora.epilogue import Expansion
from vllm_plugin.ops.lora.expand import launch_expand
from vllm_plugin.ops.lora.shrink import launch_shrink
from vllm_plugin.ops.runtime import replaceable, runtime_for


@replaceable
def lora_shrink(x: torch.Tensor, a: Sequence[torch.Tensor], slots: torch.Tensor) -> torch.Tensor:
    """Return x @ A.T of each token's adapter as fp32 [tokens, parts * rank].

    `a` and `slots` are those of `Adapters`. A slot must be one of a's, or -1, which gives zeros.
    """
    partials = launch_shrink(runtime_for("x", x), x, a, slots)
    return torch.where(slots[:, None] >= 0, partials.sum(0), 0)


@replaceable
def lora_expand(
    out: torch.Tensor, shrunk: torch.Tensor, b: Sequence[torch.Tensor], slots: torch.Tensor
) -> None:
    """Add each part of `shrunk`, [tokens, parts * rank], times its B.T to `out` in place.

    `b` and `slots` are those of `Adapters`.
    """
    launch_expand(runtime_for("out", out), Expansion.of(shrunk.contiguous()[None], b, slots), out)
