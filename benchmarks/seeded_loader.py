"""A vLLM loader that generates a checkpoint's tensors on the device, seeded by their names.

Each engine then quantises and repacks the same values by its own code. Importing this registers it.
"""

import zlib
from collections.abc import Iterator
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
from benchmarks.seeded_checkpoint import EMBEDDING_STD, LINEAR_SCALE, checkpoint_tensors
from benchmarks.variants import INT4_GROUP, INT4_METHOD, SEEDED_FORMAT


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


def seeded_tensors(config: Config, int4: bool, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    for module, shape in module_shapes(config).items():
        weight = _random_weight(module, shape, config["hidden_size"], device)
        stored = pack_int4(weight) if int4 and module.endswith("_proj") else {"weight": weight}
        yield from ((f"{module}.{suffix}", tensor) for suffix, tensor in stored.items())


def takes_images(model_config: Any) -> bool:
    media = model_config.multimodal_config
    return media is not None and not media.language_model_only


@register_model_loader(SEEDED_FORMAT)
class SeededLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """Download nothing: only config.json is read."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        config, device = load_config(model_config.model), current_platform.device_type
        if config["model_type"] in PUBLISHED_FAMILIES:
            tensors = checkpoint_tensors(config, takes_images(model_config), device)
        else:
            int4 = model_config.quantization == INT4_METHOD
            tensors = seeded_tensors(read_config(model_config.model), int4, device)
        model.load_weights(tensors)
