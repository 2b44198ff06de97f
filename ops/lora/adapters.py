"""The adapters of one weight, and their argument checks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_plugin.ops.checks import INDEX_DTYPES, check_tensor
from vllm_plugin.ops.shapes import FLOAT_DTYPES


class Adapters(NamedTuple):
    """LoRA adapters in slots, and each token's slot. One out of range, such as -1, adds nothing.

    A weight's rows may be in parts, such as q, k and v, each with an A and a B of its own. For
    experts, both have a second dimension: the experts, or 1 if they share the matrix.
    """

    a: Sequence[torch.Tensor]  # for each part, [slots, rank, K]
    b: Sequence[torch.Tensor]  # for each part, [slots, its N, rank], with the adapter's scale in it
    slots: torch.Tensor  # [tokens]


def _check_stacks(
    name: str, stacks: Sequence[torch.Tensor], shape: tuple[int | None, ...], device: torch.device
) -> None:
    for index, stack in enumerate(stacks):
        dtypes = (stacks[0].dtype,) if index else FLOAT_DTYPES
        check_tensor(f"{name}[{index}]", stack, shape, dtypes, device)
        if not stack.numel() or not stack.is_contiguous() or stack.data_ptr() % 16:
            raise ValueError(f"{name}[{index}] must be contiguous, 16-byte aligned and not empty")


def check_adapters(
    adapters: Adapters,
    x: torch.Tensor,
    n: int,
    k: int,
    experts: int | None = None,
    name: str = "adapters",
) -> None:
    """Check adapters for a weight of [n, k], or one for each expert, and for the tokens of x."""
    a, b, slots = adapters
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor) or not 0 < len(a) == len(b):
        raise ValueError(f"{name}.a and {name}.b must each list one tensor for each part")
    check_tensor(f"{name}.slots", slots, (len(x),), INDEX_DTYPES, x.device)
    stacked = (None,) if experts is None else (None, None)
    _check_stacks(f"{name}.a", a[:1], (*stacked, None, k), x.device)
    _check_stacks(f"{name}.b", b[:1], (*stacked, None, None), x.device)
    _check_stacks(f"{name}.a", a, a[0].shape, x.device)
    _check_stacks(f"{name}.b", b, (len(a[0]), *b[0].shape[1:-2], None, a[0].shape[-2]), x.device)
    if experts is not None and not {a[0].shape[1], b[0].shape[1]} <= {1, experts}:
        raise ValueError(f"{name}.a and {name}.b must each have {experts} experts, or 1")
    if (rows := sum(part.shape[-2] for part in b)) != n:
        raise ValueError(f"the parts of {name}.b must have {n} rows together, not {rows}")


def experts_of(stack: torch.Tensor) -> int:
    """Return how many matrices one slot has."""
    return stack.shape[1] if stack.ndim == 4 else 1
