"""Graphs. As on a GPU, a capture runs nothing, and a replay runs no Python of the captured code."""

from collections.abc import Callable
from typing import ClassVar

import torch


class Graph:
    """It keeps its tensors allocated, so it has no use for a pool."""

    capturing: ClassVar["Graph | None"] = None

    def __init__(self) -> None:
        self.launches: list[Callable[[], object]] = []

    def capture_begin(self, pool: object = None) -> None:
        Graph.capturing = self

    def capture_end(self) -> None:
        Graph.capturing = None

    @torch.inference_mode()
    def replay(self) -> None:
        for each in self.launches:
            each()

    def reset(self) -> None:
        self.launches = []


def launch(work: Callable[[], object]) -> None:
    """Do a piece of the device's work, or add it to the graph that is being captured."""
    if Graph.capturing is None:
        work()
    else:
        Graph.capturing.launches.append(work)
