"""The tensors that a checkpoint lacks or has in excess, from the trace of its load."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from vllm_plugin.worker.checkpoint.trace import Destination, LoadTrace

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert
# A layer's tensors that change what it computes. Loaders rightly drop others, such as `g_idx`.
_COMPUTING = re.compile(r"bias|scales|q?weight(?!_shape|_g_idx).*")


class Reading(NamedTuple):
    """What one rank made of a checkpoint. Another rank may have read what this one left."""

    shapes: dict[str, tuple[int, ...]]
    whole: set[str]
    cut: set[str]  # A shard that is too small for its tensor leaves out the tensor's end.
    zeros: set[str]

    @classmethod
    def of(cls, trace: LoadTrace) -> "Reading":
        read = [source for source in trace.sources if source.is_read]
        cut = {source.name for source in read if not source.is_read_to_the_end}
        return cls(trace.shapes, {source.name for source in read} - cut, cut, trace.zeros)


def _pattern(name: str) -> str:
    return _INDEX.sub("{}", name)


def _split(name: str) -> tuple[str, int]:
    """Return what precedes a name's first index, and that index or -1."""
    index = _INDEX.search(name)
    return (name[: index.start()], int(index[0])) if index else (name, -1)


def _layers_beyond(names: Set[str], used: Set[str], depth: int) -> set[str]:
    """Find the tensors of further layers like the model's. A drafter's layer has others too."""
    patterns, further = {_pattern(name) for name in used}, defaultdict(set)
    last = dict(sorted(map(_split, used)))  # A vision tower may leave out its last layers.
    for name in names - used:
        stack, index = _split(name)
        if last.get(stack) == depth - 1 and index >= depth:
            further[stack, index].add(name)
    return set().union(*(each for each in further.values() if set(map(_pattern, each)) <= patterns))


def excess(readings: Sequence[Reading], depth: int | None) -> Iterator[str]:
    """Describe each tensor of which all ranks together used a part, or nothing though it counts.

    `depth` is the number of the model's layers, or None for a drafter.
    """
    shapes = {name: shape for each in readings for name, shape in each.shapes.items()}
    whole = {name for each in readings for name in each.whole}
    cut = {name for each in readings for name in each.cut}
    zeros = {name for each in readings for name in each.zeros}
    modules = {name.rpartition(".")[0] for name in whole | cut}
    beyond = _layers_beyond(shapes.keys(), whole | cut, depth) if depth else set()
    for name, shape in shapes.items():
        module, _, kind = name.rpartition(".")
        if name in whole or name in zeros:
            continue
        if name in cut:
            yield f"{name} has the shape {list(shape)}, which is larger than the model's"
        elif name in beyond or (module in modules and _COMPUTING.fullmatch(kind)):
            yield f"{name} has no place in the model"


def _names_by_analogy(trace: LoadTrace, destination: Destination) -> list[str]:
    """Name the absent tensors whose likes filled this parameter in other layers or experts."""
    indices = defaultdict(set)  # those after the layer's, by the name up to the last index
    for name in trace.shapes:
        indices[_pattern(name).rpartition("{}")[0]].add(tuple(_INDEX.findall(name)[1:]))
    alike = [
        d for d in trace.destinations.values() if _pattern(d.name) == _pattern(destination.name)
    ]
    patterns = {_pattern(name) for each in alike for name in each.sources}
    names = {
        pattern.format(layer, *rest)
        for layer in _INDEX.findall(destination.name)[:1]
        for pattern in patterns
        for rest in indices[pattern.rpartition("{}")[0]]
    }
    return sorted(names - trace.shapes.keys())


def missing(
    trace: LoadTrace, destination: Destination, parts: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    """Describe what would have filled a parameter. `parts` has those of each fused layer."""
    names = _names_by_analogy(trace, destination)
    layer, _, kind = destination.name.rpartition(".")
    parent, _, fused = layer.rpartition(".")
    for part in () if names else parts.get(fused, ()):
        if not any(f".{part}." in source for source in destination.sources):
            names.append(f"{parent}.{part}.{kind}")
    if not (names or destination.regions):
        names.append(destination.name)
    yield from (f"{name} is missing" for name in names)
    if not names:
        sources = sorted(destination.sources)
        yield f"{destination.name} is filled only in part, from {', '.join(sources[:4])}"
