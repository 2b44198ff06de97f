"""What the layer hooks that are registered with the platform leave to be done for a model."""

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import MLAAttention

from vllm_plugin.compat.reloads import reload_by_layer
from vllm_plugin.compat.state_space import choose_scan_tiles
from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.layers.experts import replace_routers
from vllm_plugin.layers.latent import TritonLatentAttention
from vllm_plugin.layers.linear import replace_linear_methods
from vllm_plugin.layers.lora import correct_lora_layers


def register_recurrent_layers(model: ModelConfig) -> None:
    """Register the gated delta net before a model that may have it is built."""
    if model.is_hybrid:
        import vllm_plugin.attention.recurrent.layer  # noqa: F401


def adopt(model: nn.Module) -> None:
    """Put routers and linear layers on our kernels, or refuse a model that needs compiled ones."""
    choose_scan_tiles(model)
    replace_routers(model)
    replace_linear_methods(model)
    correct_lora_layers(model)
    if any("quantised" in vars(layer) for layer in model.modules()):
        reload_by_layer(model)
    for parent in model.modules():
        has_latents = any(isinstance(child, MLAAttention) for child in parent.children())
        if has_latents and not isinstance(parent, TritonLatentAttention):
            raise UnsupportedError(
                f"vllm-triton-platform does not support MLA as {type(parent).__name__} runs it. "
                f"Set VLLM_MLA_DISABLE=1 to cache whole keys and values, or {USE_STOCK}."
            )
