"""Streams and events for a CPU, where all work is finished when its call returns."""

import contextlib
from typing import Any


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    __init__ = record = wait = synchronize = do_nothing

    def query(self) -> bool:
        return True


class Stream(contextlib.nullcontext[None]):
    wait_stream = wait_event = synchronize = do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self) -> Event:
        return Event()
