"""What a model's own loader does with each tensor, seen from the torch ops that it runs.

Each model renames, splits, shards and stacks tensors in its own way. All end in copies, so the ops
show what was read of each tensor, and what was written of each parameter.
"""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

_NOTHING_IF_ZERO = re.compile(r"\.(bias|weight_zero_point)$")
_IN_A_LAYER = re.compile(r"\.\d+\.")


def fingerprint(name: str, tensor: torch.Tensor) -> int:
    """Hash a few values of a layer's tensor, or one of each row of another, such as a head."""
    count = 16 if _IN_A_LAYER.search(name) or not tensor.ndim else len(tensor)
    sample = tensor.detach().flatten()[:: max(tensor.numel() // count, 1)]
    sample = sample.clone(memory_format=torch.contiguous_format).cpu()
    if sample.dtype in (torch.bfloat16, torch.float16):
        sample = sample.float()
    return zlib.crc32(sample.view(torch.uint8).numpy().tobytes())


def _last_address(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes - tensor.element_size()
    steps = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr() + steps * tensor.element_size()


def _tensors(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for each in arguments:
        if isinstance(each, (list, tuple)):
            yield from _tensors(each)
        elif isinstance(each, torch.Tensor) and each.numel() and not each.is_meta:
            yield each


@dataclass(slots=True)
class Source:
    """A checkpoint's tensor in memory, or a converted copy of it."""

    name: str
    first: int  # the addresses of its first and last element
    last: int
    is_read: bool = False
    is_read_to_the_end: bool = False


@dataclass(slots=True)
class Destination:
    """A parameter. Tied ones share one."""

    name: str
    module: nn.Module
    size: int  # without padding
    regions: set[tuple[int, tuple[int, ...]]] = field(default_factory=set)  # (address, shape)
    sources: set[str] = field(default_factory=set)

    @property
    def is_full(self) -> bool:
        return sum(math.prod(shape) for _, shape in self.regions) >= self.size


class LoadTrace(TorchDispatchMode):
    """While it is entered, it follows the tensors that `follow` hands to the model's loader."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.current: str | None = None  # the tensor that the loader is at
        self.zeros: set[str] = set()  # biases and zero points that hold nothing else
        self.reordering: set[str] = set()  # group indices that put a layer's inputs out of order
        self.fingerprints: dict[str, set[int]] = {}  # Several files may hold one name.
        self.sources: list[Source] = []
        self.destinations: WeakKeyDictionary[Any, Destination] = WeakKeyDictionary()
        self._in_storage: WeakKeyDictionary[Any, list[Source]] = WeakKeyDictionary()
        for prefix, module in model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if not parameter.is_meta:
                    size = int(parameter.numel() * vars(parameter).get("stored_share", 1))
                    destination = Destination(name, module, size)
                    self.destinations.setdefault(parameter.untyped_storage(), destination)

    def follow(
        self, weights: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        remaining = iter(weights)
        while True:
            with no_dispatch():  # These ops are not the loader's, and each traced one takes time.
                if (named := next(remaining, None)) is None:
                    return
                self._note(*named)
            self.current = named[0]
            yield named
            self.current = None

    def _note(self, name: str, tensor: torch.Tensor) -> None:
        self.shapes[name] = tuple(tensor.shape)
        if _NOTHING_IF_ZERO.search(name) and not tensor.float().any():
            self.zeros.add(name)
        if name.endswith("g_idx") and (tensor.diff() < 0).any():
            self.reordering.add(name)
        for each in _tensors([tensor]):
            self.fingerprints.setdefault(name, set()).add(fingerprint(name, each))
            self._add_source(name, each)

    def _add_source(self, name: str, tensor: torch.Tensor) -> None:
        self.sources.append(Source(name, tensor.data_ptr(), _last_address(tensor)))
        self._in_storage.setdefault(tensor.untyped_storage(), []).append(self.sources[-1])

    def _read(self, tensor: torch.Tensor) -> Source | None:
        """A file's tensors may share one storage."""
        for source in reversed(self._in_storage.get(tensor.untyped_storage(), ())):
            if source.first <= tensor.data_ptr() <= source.last:
                source.is_read = True
                source.is_read_to_the_end |= _last_address(tensor) >= source.last
                return source
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        read = [(source, each) for each in _tensors(args) if (source := self._read(each))]
        for out in _tensors([result]):
            if destination := self.destinations.get(out.untyped_storage()):
                destination.regions.add((out.data_ptr(), tuple(out.shape)))
                destination.sources.update(source.name for source, _ in read)
            # What is padded or repeated, as a block's scale is, may rightly be cut short.
            elif read and out.numel() == read[0][1].numel() and all(read[0][1].stride()):
                self._add_source(read[0][0].name, out)
        return result
