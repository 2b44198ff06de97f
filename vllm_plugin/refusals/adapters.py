"""The experts that cannot take LoRA adapters."""

from collections.abc import Iterator

from vllm.config import VllmConfig

_SPARE_THEM = "Pass --lora-target-modules without the experts, such as qkv_proj o_proj"


def unsupported_with_adapted_experts(
    config: VllmConfig, *, are_quantised: bool
) -> Iterator[tuple[str, str]]:
    parallel = config.parallel_config
    if are_quantised:
        yield "--enable-lora on quantised experts", _SPARE_THEM
    if parallel.data_parallel_size > 1:
        yield "--enable-lora on experts over data-parallel ranks", _SPARE_THEM
    if config.lora_config.fully_sharded_loras and parallel.tensor_parallel_size > 1:
        yield "--fully-sharded-loras on experts", "Drop the flag"
