"""The device's back end for torch.distributed: gloo, on views of its memory."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_simulated import BACKEND
from torch_simulated.dispatch import on_host
from torch_simulated.graphs import Graph, launch


class _Captured(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


def _over_gloo(name: str) -> Any:
    def collective(self: "Group", *args: Any, **kwargs: Any) -> dist.Work:
        call, args = getattr(self.gloo, name), tuple(map(on_host, args))
        if Graph.capturing is None:
            return call(*args, **kwargs)
        launch(lambda: call(*args, **kwargs).wait())
        return _Captured()

    return collective


class Group(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self) -> str:
        return BACKEND

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    allreduce, broadcast = _over_gloo("allreduce"), _over_gloo("broadcast")
    send, recv = _over_gloo("send"), _over_gloo("recv")
