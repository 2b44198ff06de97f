"""A vLLM loader that generates a checkpoint's tensors on the device, seeded by their names.

Each engine then quantises and repacks the same values by its own code. Importing this registers it.
"""

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.platforms import current_platform

from benchmarks.checkpoint_shapes import (
    PUBLISHED_FAMILIES,
    Config,
    load_config,
    module_shapes,
    read_config,
)
from benchmarks.seeded_checkpoint import (
    EMBEDDING_STD,
    LINEAR_SCALE,
    Tensors,
    checkpoint_tensors,
    random_nvfp4,
)
from benchmarks.variants import INT4_GROUP, NVFP4_FORMAT, SEEDED_FORMAT


def _random_weight(module: str, shape: tuple[int, ...], hidden: int, device: str) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(module.encode()))
    values = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
    if len(shape) == 1:
        return values.mul_(0.02).add_(1)
    # All matrices get the same largest value, so fused ones have the same FP8 codes whether each
    # part has a scale, as in the plugin, or they share one, as in stock vLLM.
    values.clamp_(-3, 3)
    return values.mul_(EMBEDDING_STD if "embed" in module else LINEAR_SCALE * hidden**-0.5)


def pack_int4(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Quantise to compressed-tensors' symmetric INT4 layout, and return its tensors by suffix."""
    groups = weight.unflatten(1, (-1, INT4_GROUP))
    scales = groups.abs().amax(2, keepdim=True) / 7
    codes = (groups / scales).round_().add_(8).to(torch.uint8).flatten(1)
    return {
        "weight_packed": (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32),
        "weight_scale": scales.squeeze(2),
        "weight_shape": torch.tensor(weight.shape),
    }


def pack_int8(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Quantise to compressed-tensors' INT8 by channel, and return its tensors by suffix."""
    scales = weight.float().abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scales).round_().to(torch.int8), "weight_scale": scales}


_PACKERS = {"pack-quantized": pack_int4, "int-quantized": pack_int8}


def seeded_tensors(config: Config, stored_as: str, device: str) -> Tensors:
    """Generate a dense model's tensors. `stored_as` is compressed-tensors' format, or empty."""
    hidden = config["hidden_size"]
    for module, shape in module_shapes(config).items():
        is_quantised = stored_as and module.endswith("_proj")
        if is_quantised and stored_as == NVFP4_FORMAT:
            random = torch.Generator(device).manual_seed(zlib.crc32(module.encode()))
            yield from random_nvfp4(f"{module}.weight", shape, LINEAR_SCALE * hidden**-0.5, random)
            continue
        weight = _random_weight(module, shape, hidden, device)
        stored = _PACKERS[stored_as](weight) if is_quantised else {"weight": weight}
        yield from ((f"{module}.{suffix}", tensor) for suffix, tensor in stored.items())


def takes_images(model_config: Any) -> bool:
    media = model_config.multimodal_config
    return media is not None and not media.language_model_only


@register_model_loader(SEEDED_FORMAT)
class SeededLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """Download nothing: only config.json is read."""

    def get_all_weights(self, model_config: Any, model: Any) -> Tensors:
        config, device = load_config(model_config.model), current_platform.device_type
        settings = model_config.model_arch_config.quantization_config or {}  # with the overrides
        if config["model_type"] not in PUBLISHED_FAMILIES:
            stored_as = settings.get("format", "")
            return seeded_tensors(read_config(model_config.model), stored_as, device)
        config = {"quantization_config": settings} | config if settings else config
        is_drafter = model_config.architecture.endswith("MTP")
        return checkpoint_tensors(config, takes_images(model_config), device, is_drafter)

    def load_weights(self, model: Any, model_config: Any) -> None:
        model.load_weights(self.get_all_weights(model_config, model))
