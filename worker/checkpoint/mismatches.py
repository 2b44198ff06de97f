"""The tensors that a checkpoint lacks or has in excess, from the trace of its load."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from vllm_plugin.worker.checkpoint.trace import Destination, LoadTrace

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert
# A layer's tensors that change what it computes. Loaders rightly drop others, such as `g_idx`.
_COMPUTING = re.compile(r"bias|scales|pre_quant_scale|q?weight(?!_shape|_g_idx).*")
_WEIGHT = re.compile(r"\.(q?weight|weight_packed)$")
_CACHE_SCALE, _K_FOR_V = re.compile(r"(\.[kv]_proj)?\.[kv]_scale$"), str.maketrans("kv", "vk")
_HEADS = "lm_head.weight", "language_model.lm_head.weight"


class Reading(NamedTuple):
    """What one rank made of a checkpoint. Another rank may have read what this one left."""

    shapes: dict[str, tuple[int, ...]]
    whole: set[str]
    cut: set[str]  # A shard that is too small for its tensor leaves out the tensor's end.
    zeros: set[str]
    reordering: set[str]
    fingerprints: dict[str, set[int]]

    @classmethod
    def of(cls, trace: LoadTrace) -> "Reading":
        read = [source for source in trace.sources if source.is_read]
        cut = {source.name for source in read if not source.is_read_to_the_end}
        whole = {source.name for source in read} - cut
        return cls(trace.shapes, whole, cut, trace.zeros, trace.reordering, trace.fingerprints)


class Layers(NamedTuple):
    """What a config says of its model's layers."""

    depth: int
    are_text_only: bool  # Otherwise they may hold tensors for a modality that is turned off.
    have_head: bool = True  # A pooling model drops its checkpoint's.


def _pattern(name: str) -> str:
    return _INDEX.sub("{}", name)


def _split(name: str) -> tuple[str, int]:
    """Return what precedes a name's first index, and that index or -1."""
    index = _INDEX.search(name)
    return (name[: index.start()], int(index[0])) if index else (name, -1)


def _block(name: str) -> str:
    """Return the module of its layer that a tensor is in, such as "mlp"."""
    return _INDEX.split(name, 1)[-1].split(".")[1] if _INDEX.search(name) else ""


def _layers_beyond(names: Set[str], used: Set[str], depth: int) -> set[str]:
    """Find the tensors of further layers like the model's. A drafter's has other blocks too."""
    blocks, further = set(map(_block, used)), defaultdict(set)
    last = dict(sorted(map(_split, used)))  # A vision tower may leave out its last layers.
    for name in names - used:
        stack, index = _split(name)
        if last.get(stack) == depth - 1 and index >= depth:
            further[stack, index].add(name)
    return set().union(*(each for each in further.values() if set(map(_block, each)) <= blocks))


def _unknown_modules(names: Set[str], used: Set[str]) -> set[str]:
    """Find the weights in the model's layers of which no layer uses the like."""
    layers, patterns = {_split(n) for n in used if _INDEX.search(n)}, set(map(_pattern, used))
    weights = (name for name in names - used if _WEIGHT.search(name))
    return {name for name in weights if _split(name) in layers and _pattern(name) not in patterns}


def _is_tied(name: str, used: Set[str]) -> bool:
    """Tell whether it is an encoder head's bias again, as torch.save writes it."""
    return name.endswith(".decoder.bias") and name.replace(".decoder.bias", ".bias") in used


def _conflicts(readings: Sequence[Reading], used: Set[str], heads: Sequence[str]) -> Iterator[str]:
    """Describe each tensor that the checkpoint has in two versions, of which the model took one."""
    versions = {name: found for each in readings for name, found in each.fingerprints.items()}
    loaded = {version for name in used & versions.keys() for version in versions[name]}
    for name, found in versions.items():
        if name in used and len(found) > 1:
            yield f"{name} is in several files, with different values. Remove the stale file"
        elif name in heads and name not in used and not found <= loaded:
            yield f"{name} differs from the embedding, to which tie_word_embeddings ties it"


def excess(readings: Sequence[Reading], layers: Layers | None) -> Iterator[str]:
    """Describe each tensor of which all ranks together used a part, or nothing though it counts.

    `layers` is None for a drafter.
    """
    shapes = {name: shape for each in readings for name, shape in each.shapes.items()}
    whole = {name for each in readings for name in each.whole}
    cut = {name for each in readings for name in each.cut}
    zeros = {name for each in readings for name in each.zeros}
    reordering = {name for each in readings for name in each.reordering}
    used = whole | cut
    yield from _conflicts(readings, used, _HEADS if layers and layers.have_head else ())
    modules = {name.rpartition(".")[0] for name in used}
    stray = _layers_beyond(shapes.keys(), used, layers.depth) if layers else set()
    if layers and layers.are_text_only:
        stray |= _unknown_modules(shapes.keys(), used)
    for name, shape in shapes.items():
        module, _, kind = name.rpartition(".")
        if name in whole or name in zeros or _is_tied(name, used):
            continue
        if name in cut:
            yield f"{name} has the shape {list(shape)}, which is larger than the model's"
        elif name in reordering and module in modules:
            yield f"{name} reorders its layer's inputs, though the config has no desc_act"
        elif name in stray or (module in modules and _COMPUTING.fullmatch(kind)):
            yield f"{name} has no place in the model"


def unpaired_cache_scales(reading: Reading) -> Iterator[str]:
    """Name the absent half of each pair of cache scales. A layer may have no v_proj to hold one."""
    modules = {name.rpartition(".")[0] for name in reading.shapes}
    for name in sorted(reading.whole):
        other = _CACHE_SCALE.sub(lambda found: found[0].translate(_K_FOR_V), name)
        if other not in reading.shapes and other.rpartition(".")[0] in modules:
            yield f"{other} is missing"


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
