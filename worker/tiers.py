"""The tiers that a start would give a model, from the worker's own checks on meta tensors."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from vllm.config import CUDAGraphMode, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.compat.step_limits import config_limits
from vllm_plugin.explanation import Obstacle, Tier
from vllm_plugin.fusions.parts import UnrecognisedError
from vllm_plugin.fusions.switch import SWITCH
from vllm_plugin.log import logger
from vllm_plugin.ops.precompile import record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.targets.accelerator import accelerator_of
from vllm_plugin.variables import TORCH_OPS_VARIABLE
from vllm_plugin.worker import fusion_check
from vllm_plugin.worker.fusing import Fusion, step_down
from vllm_plugin.worker.meta_model import META, build_on_meta, cover_positions_on_meta
from vllm_plugin.worker.step.stages import FORWARD_STAGES, SAMPLING_STAGES

# By the cause that the fusions give
_WAYS_TO_FUSED_LAYERS = {
    "--additional-config": f"Drop {SWITCH} from it",
    "sequence-parallel experts": "Pass only one of --tensor-parallel-size and --data-parallel-size",
    "routed_scaling_factor in float16": "Pass --dtype bfloat16",
    "pooling": None,
    "the model's other modalities": None,
}
_WRITE_A_FUSION = "No flag changes that; docs/adding-a-model.md shows how to write a fusion"


def _check_code(fusion: Fusion) -> None:
    """Run the start-up check on one layer of each kind, for what it finds without values."""
    layers = [layer.module for layer in fusion.stack.layers]
    kinds = {tuple(map(type, layer.modules())): layer for layer in reversed(layers)}
    forwards = {layer: layer.forward for layer in kinds.values()}
    try:
        with mock.patch.object(fusion_check, "relative_error", return_value=0.0):
            differences = fusion.check.compare_layers(forwards)
    except Exception:  # Some of vLLM's code reads values. The real check is still to come.
        logger.debug("The layers do not run on meta tensors", exc_info=True)
        return
    if differences:
        raise UnrecognisedError(differences[0])


def _tier_of_layers(model: nn.Module, config: VllmConfig) -> Tier:
    try:
        _check_code(Fusion(model, config, META))
    except UnrecognisedError as reason:
        step_down(reason)
        remedy = _WAYS_TO_FUSED_LAYERS.get(str(reason), _WRITE_A_FUSION)
        return Tier("ops", [Obstacle(str(reason), remedy)])
    return Tier("fused")


def _is_claimed(kind: Any, **attributes: Any) -> bool:
    """Ask the stages about a component that was never set up. They claim by class."""
    component = object.__new__(kind)
    vars(component).update(attributes)
    return any(stage.claims(component) for stage in FORWARD_STAGES + SAMPLING_STAGES)


def _is_drafter_claimed(speculation: SpeculativeConfig) -> bool:
    if (name := speculation.speculator_config.speculator_class) is None:
        raise ValueError(f"its runner has no drafter for {speculation.method}")
    kind = resolve_obj_by_qualname(name)
    return _is_claimed(kind, draft_model_config=speculation.draft_model_config)


def _model_limits(model: nn.Module, config: VllmConfig) -> Iterator[Obstacle]:
    """Yield the first piece of per-step work that the model brings and no stage claims."""
    layers: list[Any] = [each for each in model.modules() if isinstance(each, AttentionLayerBase)]
    state = resolve_model_state_cls(config, model)
    recurrent = [layer for layer in layers if isinstance(layer, MambaBase)]
    is_hybrid = state is MambaHybridModelState
    if not (all(map(is_delta_net, recurrent)) if is_hybrid else _is_claimed(state)):
        yield Obstacle("a model with state of its own")
    elif config.speculative_config and not _is_drafter_claimed(config.speculative_config):
        yield Obstacle("the kind of drafter", "Pass another method in --speculative-config")
    elif not all(_is_claimed(layer.get_attn_backend().get_builder_cls()) for layer in layers):
        yield Obstacle("the kind of attention")


def _obstacle_to_graphs(device: torch.device) -> Obstacle:
    if accelerator_of(device).Graph is None:
        return Obstacle("a device without graphs")
    if current_platform.target().torch_ops:
        return Obstacle("ops on their torch references", f"Set {TORCH_OPS_VARIABLE}=-all")
    way_up = "Drop --enforce-eager, -O0 and any cudagraph_mode"
    return Obstacle("CUDA graphs that are turned off", way_up)


def _tier_of_steps(model: nn.Module, config: VllmConfig) -> Tier:
    if config.model_config.runner_type == "pooling":
        return Tier("none")
    limits = [*(Obstacle(*limit) for limit in config_limits(config)), *_model_limits(model, config)]
    if limits:
        return Tier("vllm", limits)
    device = torch.device(config.device_config.device_type)  # Its `device` is now meta.
    if device.type != "cpu" and config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return Tier("eager", [_obstacle_to_graphs(device)])
    return Tier("fast")


def predict_tiers(config: VllmConfig, runtime: Runtime) -> tuple[Tier, Tier]:
    """Return the tiers of the layers and of the steps, or raise what would stop the worker."""
    if config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe:
        config.parallel_config.reconfigure_for_independent_dp_rank()  # as each replica's engine
    get_model_loader(config.load_config)  # It checks the format's name and its options.
    model = build_on_meta(config, runtime)
    cover_positions_on_meta(model, config.model_config.max_model_len)
    with torch.inference_mode(), set_current_vllm_config(config), record_launches(runtime):
        return _tier_of_layers(model, config), _tier_of_steps(model, config)
