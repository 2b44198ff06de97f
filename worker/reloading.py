"""Makes a reload of weights that cannot be done raise, where vLLM would report success.

Reloading layer by layer, vLLM fills what is missing of a layer with zeros, and only warns of a
layer that it did not replace.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import nn
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import (
    Attention,
    MLAAttention,
    is_deferred_attention_layer,
)
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

from vllm_plugin.compat.batch import cache_owner, cache_scales
from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.compat.reloads import abandon_reload, set_cache_scales, unfinished_layers

_MOST_NAMES = 8
_Weights = Iterable[tuple[str, torch.Tensor]]
_Shapes = dict[str, tuple[int, ...]]
_first_loads: WeakKeyDictionary[nn.Module, tuple[_Shapes, set[str]]] = WeakKeyDictionary()


def _has_tied_head(model: nn.Module) -> bool:
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    return len({id(layer.weight) for layer in tables}) < len(tables)


def remember_checkpoints(loads: Iterable[Any]) -> None:
    """Keeps the shapes that each model's first load was given, and the names that it needs."""
    for load in loads:
        if (reading := load.reading) is not None:
            used = reading.whole | reading.cut
            if _has_tied_head(load.model):  # vLLM reads a stored copy, only to compare it.
                used = {name for name in used if not name.endswith("lm_head.weight")}
            _first_loads[load.model] = reading.shapes, used


def _stop(problem: str) -> NoReturn:
    raise ValueError(
        f"The reload {problem}. Layers that came before may have their new weights, and the "
        "others have the old. Reload a complete checkpoint of this model."
    )


def _is_filled_whole(layer: nn.Module) -> bool:
    """Whether a checkpoint fills every element, as it does not in a padded layer."""
    if isinstance(layer, RoutedExperts):
        moe = layer.moe_config
        return moe.intermediate_size_per_partition * moe.tp_size == moe.intermediate_size
    return isinstance(layer, LinearBase)


def _missing(model: nn.Module, reported: set[str], whole: bool) -> Iterator[str]:
    """Yields what the reload has not brought: of every layer if `whole`, else of those it began."""
    records = unfinished_layers(model)
    waiting = {name for name, record in records.items() if not record.load_numel}
    # A tied head is replaced with the embedding.
    replaced = {
        id(param)
        for name, layer in model.named_modules()
        if name not in waiting
        for param in (
            records[name].kernel_tensors[0].values() if name in records else layer.parameters(False)
        )
    }
    for prefix, record in records.items():
        layer = model.get_submodule(prefix)
        if is_deferred_attention_layer(layer):  # Its scales are optional.
            continue
        first, arrived = record.kernel_tensors[0], {name for name, _ in record.loaded_weights}
        absent = [
            f"{prefix}.{name}"
            for name, param in layer.named_parameters(recurse=False)
            if get_tensor_load_numel(param)
            and name not in arrived | SKIP_LOAD_TENSORS
            and (arrived or id(first.get(name)) not in replaced)
        ]
        # A model that writes past a parameter's loader reports a tensor that went nowhere.
        yield from (name for name in absent if whole or arrived or name in reported)
        if arrived and not absent and _is_filled_whole(layer):
            yield f"part of {prefix}"


def _follow(weights: _Weights, shapes: _Shapes, seen: set[str]) -> _Weights:
    """Notes each tensor's name. vLLM's loaders would cut a tensor that is too large to size."""
    for name, tensor in weights:
        first = shapes.get(name, tensor.shape)
        if first != tensor.shape and not math.prod(first) == tensor.numel() == 1:
            _stop(f"gives {name} the shape {list(tensor.shape)}, where the model has {list(first)}")
        seen.add(name)
        yield name, tensor


class Arrivals:
    """What a reload has brought to one model, over any number of calls of its `load_weights`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._shapes, self._used = _first_loads.get(model, ({}, set()))
        self.seen: set[str] = set()
        self._reported: set[str] = set()

    @contextlib.contextmanager
    def noted(self, after_each: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Notes what the model loads inside the block."""
        load_weights = self.model.load_weights

        def load(weights: _Weights) -> Any:
            reported = load_weights(_follow(weights, self._shapes, self.seen))
            self._reported.update(reported or ())
            after_each()
            return reported

        self.model.load_weights = load
        try:
            yield
        finally:
            self.model.load_weights = load_weights

    def check(self, whole: bool) -> None:
        """Raises if a layer has come only in part, or if `whole` and one has not come."""
        missing = list(_missing(self.model, self._reported, whole))
        # Under other names, the same weights may be fused.
        if whole and self.seen <= self._shapes.keys():
            missing = sorted(self._used - self.seen) or missing
        if missing:
            more = f" and {len(missing) - _MOST_NAMES} more" if missing[_MOST_NAMES:] else ""
            _stop(f"lacks {', '.join(missing[:_MOST_NAMES])}{more}")


def scales_in_graphs(runner: Any) -> dict[Any, dict[str, float]]:
    """Returns the FP8 cache's scales for each layer, if CUDA graphs hold them as constants."""
    compilation = runner.compilation_config
    if compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return {}
    return {
        layer: cache_scales(layer)
        for layer in compilation.static_forward_context.values()
        if isinstance(layer, Attention | MLAAttention) and layer.kv_cache_dtype in FP8_CACHES
        if not cache_owner(layer)
    }


def keep_scales(scales: dict[Any, dict[str, float]]) -> None:
    """Raises if a reload has changed what `scales_in_graphs` gave before it, and undoes that."""
    if changed := [layer for layer, old in scales.items() if cache_scales(layer) != old]:
        for layer in changed:  # or steps outside graphs would read the cache by other scales
            set_cache_scales(layer, **scales[layer])
        raise ValueError(
            f"The reload changes the FP8 KV cache's scales of {changed[0].layer_name}, which CUDA "
            "graphs hold as constants. The new weights now run with the old scales. Restart on "
            "the new checkpoint, or pass --enforce-eager."
        )


@contextlib.contextmanager
def checked_reload(runner: Any, whole: bool) -> Iterator[None]:
    """Checks the reload that runs inside it. `whole` says that it must replace every layer."""
    target, scales = runner.get_model(), scales_in_graphs(runner)
    # A drafter borrows layers from its target, which its own weights lack.
    models = {target: whole} | ({draft: False} if (draft := runner.get_draft_model()) else {})
    config, speculation = runner.model_config, runner.speculative_config
    # vLLM reloads a drafter only while its config names the same checkpoint as its target's.
    configs = [config, speculation.draft_model_config] if draft else [config]
    sources = [(each.model, each.model_weights, each.revision) for each in configs]
    try:
        with contextlib.ExitStack() as stack:
            for model, all_layers in models.items():
                arrivals = Arrivals(model)
                stack.enter_context(arrivals.noted(functools.partial(arrivals.check, all_layers)))
            yield
    except Exception:
        for each, source in zip(configs, sources, strict=True):  # what no path will reload
            each.model, each.model_weights, each.revision = source
        for model in models:
            abandon_reload(model, config)
        raise
    keep_scales(scales)
