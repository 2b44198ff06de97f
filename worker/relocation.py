"""Moving tensors to other memory, with every view of them."""

import gc
from collections.abc import Iterable

import torch


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def with_their_views(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Return all tensors on each of these tensors' storages, if Python holds all of them.

    A storage that something else holds too is left out, since that would keep its old address.
    """
    storages = {_key(tensor): tensor.untyped_storage() for tensor in tensors}
    groups: dict[int, dict[int, torch.Tensor]] = {key: {} for key in storages}
    for each in gc.get_objects():
        is_dense = issubclass(type(each), torch.Tensor) and torch._C._has_storage(each)
        if is_dense and (group := groups.get(_key(each))) is not None:
            views = (view for view in (each, each._base) if view is not None)
            group |= {id(view): view for view in views if _key(view) == _key(each)}
    # Its object in `storages` is one more user of each.
    return [
        list(group.values())
        for key, group in groups.items()
        if group and torch._C._storage_Use_Count(key) == len(group) + 1
    ]


@torch.inference_mode()
def move(views: list[torch.Tensor], destination: torch.UntypedStorage) -> None:
    """Copy the storage of these views, and put them on the copy. That frees the original."""
    destination.copy_(views[0].untyped_storage())
    for view in views:
        view.set_(destination, view.storage_offset(), view.shape, view.stride())
