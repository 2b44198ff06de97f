"""Noticing weights that a sleep at level 2 discarded, and that nothing has replaced.

Trainers also write to parameters directly, so it goes by a mark in each of them.
"""

from collections.abc import Collection

import torch
from torch import nn

_MARK = b"\x3a\x1d\x27\x35\x0b\x39\x16\x2e"  # small and finite in every dtype


class LostWeights:
    def __init__(self, model: nn.Module, storages: Collection[int]) -> None:
        """Take the parameters on the storages at these addresses, and mark them."""
        self._starts = {
            name: param.detach().view(-1).view(torch.uint8)[: len(_MARK)]
            for name, param in model.named_parameters()
            if param.untyped_storage().data_ptr() in storages
            and param.is_contiguous()
            and param.nbytes >= len(_MARK)
        }
        self.mark()

    @torch.inference_mode()
    def mark(self) -> None:
        for start in self._starts.values():
            start.copy_(torch.tensor(list(_MARK), dtype=torch.uint8))

    def names(self) -> list[str]:
        """Name those that still have the mark. It waits for the device."""
        if not self._starts:
            return []
        starts = zip(self._starts, torch.stack([*self._starts.values()]).tolist(), strict=True)
        return [name for name, start in starts if bytes(start) == _MARK]

    def check(self) -> None:
        if names := self.names():
            more = f" and {len(names) - 1} more" if names[1:] else ""
            raise RuntimeError(
                f"Sleep at level 2 discarded {names[0]}{more}, and a request came before new "
                "weights did. After waking, call reload_weights or send a weight update."
            )
