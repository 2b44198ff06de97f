"""The allow-list by which a fusion recognises a layer: it must name all that the layer holds."""

from collections.abc import Iterator
from typing import Any

from torch import nn

_INERT = (nn.Dropout, nn.Identity)


class UnrecognisedError(Exception):
    """What keeps a model's layers from being fused, as it would follow "because of"."""


def unrecognised(module: Any) -> UnrecognisedError:
    return UnrecognisedError(f"their {type(module).__name__}")


class Parts:
    """A layer, or a block within it, and what a fusion has taken of the layer so far."""

    def __init__(self, module: Any, layer: "Parts | None" = None) -> None:
        self.module = module
        self.blocks: list[nn.Module] = layer.blocks if layer else []  # whose forward is replaced
        self.blocks.append(module)
        self._taken: set[int] = layer._taken if layer else set()

    @property
    def names(self) -> set[str]:
        """The names of its modules."""
        children = self.module.named_children()
        return {name for name, child in children if not isinstance(child, _INERT)}

    def optional(self, *names: str) -> Any:
        """Take the first of these modules or tensors that is there, or return None."""
        present = (getattr(self.module, name, None) for name in names)
        found = next((each for each in present if each is not None), None)
        self._taken.add(id(found))
        return found

    def take(self, *names: str) -> Any:
        """Take the first of these modules that is there."""
        if (found := self.optional(*names)) is None:
            raise unrecognised(self.module)
        return found

    def block(self, *names: str) -> "Parts":
        """Take a module whose own modules are to be taken one by one."""
        return Parts(self.take(*names), self)

    def setting(self, name: str, default: Any) -> Any:
        """Read an attribute that only some families have. The start-up check catches a rename."""
        return getattr(self.module, name, default)

    def left_over(self) -> Iterator[str]:
        """Name the layer's modules, parameters and buffers that nothing has taken."""
        for block in self.blocks:
            own = *block.named_parameters(recurse=False), *block.named_buffers(recurse=False)
            for name, member in *block.named_children(), *own:
                if id(member) not in self._taken and not isinstance(member, _INERT):
                    yield f"{type(block).__name__}.{name}"
