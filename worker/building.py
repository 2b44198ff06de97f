"""A hook between building a model and loading its weights, which vLLM lacks."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_listeners: ContextVar[tuple[Callable[[Any], None], ...]] = ContextVar("listeners", default=())


def build_and_announce(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = build(*args, **kwargs)
    for listener in _listeners.get():
        listener(model)
    return model


@contextlib.contextmanager
def on_each_model(listener: Callable[[Any], None]) -> Iterator[None]:
    """Inside the block, call `listener` with each model that vLLM builds: a drafter's is second."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
