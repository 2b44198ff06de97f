"""Noticing weights that nothing has replaced, after a sleep at level 2 or a start on dummies.

Trainers also write to parameters directly, so it goes by a mark in each of them.
"""

import itertools
from collections.abc import Collection

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

_MARK = b"\x3a\x1d\x27\x35\x0b\x39\x16\x2e"  # small and finite in every dtype
SLEEP, DUMMIES = "Sleep at level 2 discarded", "--load-format dummy made up"


def _places(layer: nn.Module, param: torch.Tensor) -> torch.Tensor:
    """Return the first bytes of each row if several tensors may fill it, else of the first."""
    has_parts = isinstance(layer, LinearBase | RoutedExperts) and param.ndim > 1
    has_room = has_parts and param.shape[-1] * param.element_size() >= len(_MARK)
    rows = param.detach().view(-1, param.shape[-1] if has_room else param.numel())
    return rows.view(torch.uint8)[:, : len(_MARK)]


class LostWeights:
    def __init__(self, model: nn.Module, storages: Collection[int], cause: str) -> None:
        """Take the parameters on the storages at these addresses, and mark them."""
        self.cause = cause
        self._places = {
            name: _places(model.get_submodule(name.rpartition(".")[0]), param)
            for name, param in model.named_parameters()
            if param.untyped_storage().data_ptr() in storages
            and param.is_contiguous()
            and param.nbytes >= len(_MARK)
        }
        device = next(model.parameters()).device
        self._mark = torch.tensor(list(_MARK), dtype=torch.uint8, device=device)
        self.mark()

    @torch.inference_mode()
    def mark(self) -> None:
        for places in self._places.values():
            places.copy_(self._mark)

    def names(self) -> list[str]:
        """Name those that still have a mark. It waits for the device."""
        if not self._places:
            return []
        found = torch.stack([(each == self._mark).all(1).any() for each in self._places.values()])
        return list(itertools.compress(self._places, found.tolist()))

    def check(self) -> None:
        if names := self.names():
            more = f" and {len(names) - 1} more" if names[1:] else ""
            raise RuntimeError(
                f"{self.cause} {names[0]}{more}, and a request came before all new weights did. "
                "Call reload_weights or send a weight update, with a complete checkpoint."
            )
