"""Stop the start if a checkpoint does not match its model. vLLM would serve many such pairs."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_world_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from vllm_plugin.compat.model_quirks import unread_parameters
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.worker.building import on_each_model
from vllm_plugin.worker.checkpoint.mismatches import (
    Layers,
    Reading,
    excess,
    missing,
    unpaired_cache_scales,
)
from vllm_plugin.worker.checkpoint.trace import Destination, LoadTrace, fingerprint

_MOST_LINES = 20
_LAYER = re.compile(r"(model\.layers|transformer\.h|layers)\.(\d+)\.")


def _stop(problems: Sequence[str]) -> NoReturn:
    lines = [*problems[:_MOST_LINES], *(["and more"] if problems[_MOST_LINES:] else [])]
    listed = "".join(f"\n  - {line}" for line in lines)
    raise UnsupportedError(
        f"The checkpoint does not match the model that its config describes:{listed}\n"
        "Download or save the checkpoint again, or correct its config.json. If the difference is "
        """meant, pass --model-loader-extra-config '{"enable_weights_track": false}'."""
    )


def _first_lines(parts: Iterable[Iterator[str]]) -> list[str]:
    return list(itertools.islice(itertools.chain.from_iterable(parts), _MOST_LINES + 1))


def _is_optional(destination: Destination, parameter: torch.Tensor) -> bool:
    """A cache's scales have defaults, as do tables of indices, such as a drafter's vocabulary."""
    module = destination.module
    if parameter is module._parameters.get("mask_embedding"):  # DFlash reads it only if given.
        return True
    if isinstance(module, AttentionLayerBase):
        return isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
    return not (parameter.is_floating_point() or hasattr(parameter, "weight_loader"))


class Load:
    """Stands in for a new model's `load_weights`, and traces the first call."""

    def __init__(self, model: Any, *, is_drafter: bool) -> None:
        self.model, self._load_weights = model, model.load_weights
        self.is_drafter, self.is_due = is_drafter, True
        self.reading: Reading | None = None
        self.gaps: list[tuple[nn.Module, Iterator[str]]] = []  # a drafter's may be filled later

    def __call__(self, weights: Iterable[tuple[str, torch.Tensor]], **options: Any) -> Any:
        if not self.is_due:
            return self._load_weights(weights, **options)
        self.is_due, trace = False, LoadTrace(self.model)
        filled = (each for each in weights if each[1].numel())  # not those of zero shared experts
        try:
            with trace:
                loaded = self._load_weights(trace.follow(filled), **options)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
            if isinstance(error, UnsupportedError) or trace.current is None:
                raise
            shape, cause = list(trace.shapes[trace.current]), repr(error)[:300]
            _stop([f"{trace.current}, of the shape {shape}, cannot be loaded: {cause}"])
        loaded = loaded and {*loaded, *unread_parameters(self.model)}
        self.reading = Reading.of(trace)
        if unpaired := _first_lines([unpaired_cache_scales(self.reading)]):
            _stop(unpaired)
        parts = getattr(self.model, "packed_modules_mapping", {})
        for name, parameter in self.model.named_parameters():
            found = (
                None if parameter.is_meta else trace.destinations.get(parameter.untyped_storage())
            )
            if found is None or found.is_full or _is_optional(found, parameter):
                continue
            if found.regions or name not in (loaded or ()):  # or the loader vouches for a default
                self.gaps.append((found.module, missing(trace, found, parts)))
        if self.gaps and not self.is_drafter:
            _stop(_first_lines(lines for _, lines in self.gaps))
        return loaded

    def end(self) -> None:
        self.is_due = False
        if self.model.load_weights is self:
            self.model.load_weights = self._load_weights


def _skip_further_layers(model: Any, depth: int) -> None:
    """Let a config have fewer layers than its checkpoint, which vLLM's loaders reject."""
    load_weights = model.load_weights

    def is_kept(name: str) -> bool:
        return not (layer := _LAYER.match(name)) or int(layer[2]) < depth

    model.load_weights = lambda weights: load_weights(w for w in weights if is_kept(w[0]))


@contextlib.contextmanager
def watching_checkpoints(config: VllmConfig) -> Iterator[list[Load]]:
    """Trace each model's load, unless the user has turned off vLLM's own, weaker check."""
    loads: list[Load] = []
    is_off = config.load_config.model_loader_extra_config.get("enable_weights_track") is False

    def watch(model: Any) -> None:
        if not is_off:
            loads.append(Load(model, is_drafter=bool(loads)))
            model.load_weights = loads[-1]
        elif config.speculative_config is None:  # A drafter may be stored as a further layer.
            _skip_further_layers(model, config.model_config.get_total_num_hidden_layers())

    try:
        with on_each_model(watch):
            yield loads
    finally:
        for load in loads:
            load.end()


def _add_unlisted_file(reading: Reading, folder: Path) -> None:
    """Note the tensors of a whole file beside shards. vLLM reads those, and Transformers this."""
    whole = folder / "model.safetensors"
    if whole.is_file() and (folder / "model.safetensors.index.json").is_file():
        for name, tensor in safetensors.torch.load_file(whole).items():
            if name in reading.fingerprints:
                reading.fingerprints[name].add(fingerprint(name, tensor))


def check_checkpoints(
    loads: Sequence[Load], models: Sequence[nn.Module], config: ModelConfig
) -> None:
    """Raise on every rank what any has found. The model that `config` describes was loaded first.

    A drafter has by now swapped some of its layers for the model's own.
    """
    readings = [load.reading for load in loads if load.reading is not None]
    if readings:
        _add_unlisted_file(readings[0], Path(config.model))
    in_use = {module for model in models for module in model.modules()}
    gaps = (lines for load in loads for module, lines in load.gaps if module in in_use)
    own = readings, _first_lines(gaps)
    world = get_world_group()
    ranks: list[Any] = [own] * world.world_size
    if world.world_size > 1:
        dist.all_gather_object(ranks, own, group=world.cpu_group)
    problems = [line for _, lines in ranks for line in lines]
    depth, generates = config.get_total_num_hidden_layers(), config.runner_type == "generate"
    layers = Layers(depth, not config.is_multimodal_model, generates)
    for index, each in enumerate(itertools.zip_longest(*(readings for readings, _ in ranks))):
        problems += excess(list(filter(None, each)), None if index else layers)
    if problems:
        _stop(list(dict.fromkeys(problems)))
