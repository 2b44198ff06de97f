"""A model's stack of decoder layers, recognised as a whole or not at all."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_plugin.compat.multimodal import has_unknown_modalities
from vllm_plugin.fusions.blocks.rotary import ModelRotary, RotaryOfModel
from vllm_plugin.fusions.calls import Body, Forward, calls_of
from vllm_plugin.fusions.families import fuse_layer
from vllm_plugin.fusions.last_layer import LastLayer
from vllm_plugin.fusions.layer import FusedLayer
from vllm_plugin.fusions.parts import Parts, UnrecognisedError
from vllm_plugin.fusions.switch import is_switched_off


def _check_engine(config: VllmConfig) -> None:
    model = config.model_config
    obstacles = {
        "--additional-config": is_switched_off(config),
        "pooling": model.runner_type != "generate",
        "the model's other modalities": has_unknown_modalities(model),
        "sequence-parallel experts": model.is_moe
        and config.parallel_config.use_sequence_parallel_moe,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UnrecognisedError(obstacle)


def _find_layers(model: nn.Module) -> tuple[nn.Module, nn.ModuleList]:
    """Return the one list of layers that attend, and the module that holds it.

    Gemma 4 has parts of that list under other names too.
    """
    found = [
        (owner, child)
        for owner in model.modules()
        for child in owner.children()
        if isinstance(child, nn.ModuleList)
        and any(isinstance(each, AttentionLayerBase) for each in child.modules())
    ]
    everything = {layer for _, layers in found for layer in layers}
    for owner, layers in found:
        if everything <= {*layers}:
            return owner, layers
    raise UnrecognisedError(f"how {type(model).__name__} holds them")


def _fuse(layer: nn.Module, rotary: RotaryOfModel) -> FusedLayer:
    parts = Parts(layer)
    try:
        with next(layer.parameters()).device:  # for a fusion's own constants
            branches = fuse_layer(parts, rotary)
    except AttributeError as error:  # A module has a known name, and is something else.
        raise UnrecognisedError(f"their {type(layer).__name__}: {error}") from error
    for name in parts.left_over():
        raise UnrecognisedError(name)
    return FusedLayer(layer, parts.blocks, branches)


class Stack:
    """This rank's layers with their fusions. Raises UnrecognisedError if one has none.

    Making it needs no weights, and changes nothing in the model but where some of those are kept.
    """

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        _check_engine(config)
        model_config, (owner, layers) = config.model_config, _find_layers(model)
        self._rotary = ModelRotary(owner, model_config.max_model_len)
        self.layers = [
            _fuse(layer, self._rotary.of_layer(index))
            for index, layer in enumerate(layers)
            if not isinstance(layer, PPMissingLayer)
        ]
        self.calls = calls_of(layer.module for layer in self.layers)
        self.last_layer = LastLayer(self.layers[-1])
        # The runner's own buffers must not be overwritten, nor sent on while it fills them again.
        has_embeddings = model_config.enable_prompt_embeds or model_config.is_multimodal_model
        self._is_input_lent = has_embeddings or not get_pp_group().is_first_rank

    def forwards(self, bodies: Sequence[Body], *, copies_inputs: bool) -> dict[nn.Module, Forward]:
        """Return the forward to give each module, with one of `bodies` for each layer."""
        forwards: dict[Any, Forward] = self._rotary.idle_forwards()
        for index, (layer, body) in enumerate(zip(self.layers, bodies, strict=True)):
            copies = copies_inputs or (index == 0 and self._is_input_lent)
            forwards[layer.module] = self.calls.forward(body, copies_input=copies)
        return forwards

    def install(self, *, copies_inputs: bool) -> None:
        bodies: list[Body] = [*self.layers[:-1], self.last_layer]
        for module, forward in self.forwards(bodies, copies_inputs=copies_inputs).items():
            module.forward = forward
