"""Which torch ops a layer's own code applies between its modules.

Two functions built of the ops below are equal if they agree on a few arbitrary inputs. That does
not hold for a clamp, a comparison or a rounding, which may leave those inputs alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_SMOOTH = """
    add add_ mul mul_ neg sub sigmoid gelu cat stack repeat_interleave clone copy_ _to_copy
    _unsafe_view
"""


class OpWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.others: list[str] = []  # ops that are neither views nor smooth
        self._is_watching = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        is_idle = name == "dropout" and not args[2]  # outside training
        if self._is_watching and not (func.is_view or is_idle or name in _SMOOTH.split()):
            self.others.append(name)
        return func(*args, **kwargs or {})

    def _run(self, forward: Callable[..., Any], is_block: bool, *args: Any, **kwargs: Any) -> Any:
        was_watching, self._is_watching = self._is_watching, is_block
        try:
            # Inside one of vLLM's custom ops, such as its experts', the mode is off.
            with self if is_block else contextlib.nullcontext():
                return forward(*args, **kwargs)
        finally:
            self._is_watching = was_watching

    @contextlib.contextmanager
    def over(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Watch the forwards of `blocks`, but not those of the other modules that they call."""
        children = {child for block in blocks for child in block.children()}
        with contextlib.ExitStack() as stack:
            for module in children | {*blocks}:
                forward = functools.partial(self._run, module.forward, module in blocks)
                stack.enter_context(mock.patch.object(module, "forward", forward))
            yield
