"""vLLM's two ways to reload weights: straight into the parameters, or layer by layer."""

from typing import Any

from torch import nn
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info


def reload_by_layer(model: nn.Module) -> None:
    """Makes vLLM reload this model layer by layer, which is the default only in vLLM 0.34.

    Later releases reload directly if the first load left them this record. That takes parameters
    that still have room for the checkpoint's tensors, and converted ones do not.
    """
    vars(model).pop("_ckpt_param_names", None)


def unfinished_layers(model: nn.Module) -> dict[str, Any]:
    """Returns vLLM's record of each layer that a reload by layer has not yet replaced, by name."""
    records = {name: get_layerwise_info(layer) for name, layer in model.named_modules()}
    return {name: record for name, record in records.items() if record.can_load()}


def abandon_reload(model: nn.Module, model_config: Any) -> None:
    """Gives each unfinished layer its old weights back. vLLM would leave it without any."""
    if records := unfinished_layers(model):
        for record in records.values():
            record.load_numel = 0
        finalize_layerwise_reload(model, model_config)


def end_weight_update(worker: Any) -> None:
    """Ends a weight transfer that has failed, so that another can start."""
    if worker._weight_update_active:
        worker._end_weight_update(refresh=False)


def set_cache_scales(layer: Any, k_scale: float, v_scale: float) -> None:
    """Sets the scales that `cache_scales` gives the kernels."""
    layer._k_scale_float, layer._v_scale_float = k_scale, v_scale
