"""Which numbers of tokens get a CUDA graph."""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig, VllmConfig, compilation

from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.compat.weight_costs import estimate_weights
from vllm_plugin.pacing import CARDS

_LARGEST = 2048, 4096, 8192  # the choices for the largest graph
# On an H200's host, Python takes about 1 ms to launch a layer: Qwen3-0.6B's 28 took as long as its
# 8,192-token prompt. The matmuls that are estimated here take at most 3/4 of a layer's time.
_LEAST_LAYER_SECONDS = 0.75e-3
_CARD = CARDS["NVIDIA H200"]  # on any device, since all ranks must choose the same sizes


def prompts_fit_one_graph(model: ModelConfig) -> bool:
    """Tell whether a graph can hold its attention, for a prompt of any length."""
    is_recurrent = model.is_hybrid or model.is_attention_free
    has_delta_net = "linear_num_value_heads" in vars(model.hf_text_config)
    return (has_delta_net or not is_recurrent) and not (model.use_mla or model.attention_chunk_size)


def largest_graph(config: VllmConfig) -> int:
    """Return a size beyond which a step's kernels outlast Python's launches, by estimate.

    A larger graph would only add padding, and time to the start.
    """
    model = config.model_config
    if model is None or model.runner_type != "generate" or not prompts_fit_one_graph(model):
        return _LARGEST[0]
    weights = estimate_weights(model, config.parallel_config.tensor_parallel_size)
    if weights is None:
        return _LARGEST[0]
    launching = _LEAST_LAYER_SECONDS * model.model_arch_config.total_num_hidden_layers
    computing = launching - weights.size / _CARD.bytes_per_second
    tokens = computing * _CARD.flops / weights.flops_per_token
    return next((size for size in _LARGEST if size >= tokens), _LARGEST[-1])


def graph_defaults(config: VllmConfig) -> Any:
    """Return the largest graph sizes, in the form that makes vLLM ask the platform for the rest.

    Releases before 0.35 never ask. `--performance-mode interactivity` keeps vLLM's sizes.
    """
    defaults: Any = getattr(compilation, "CUDAGraphCaptureDefaults", None)
    if config.performance_mode == "interactivity":
        return defaults()
    largest = largest_graph(config)
    return defaults(max_prefill_tokens=largest, max_decode_requests=512, max_decode_tokens=512)


def keep_graph_sizes(update: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Apply a model's own defaults, but for its graph sizes, wherever `graph_defaults` is asked."""
    sizes = config.compilation_config
    given = sizes.prefill_cudagraph_capture_token_sizes, sizes.max_decode_cudagraph_capture_requests
    update(config)
    if not is_older_than("0.35.0"):
        sizes.prefill_cudagraph_capture_token_sizes = given[0]
        sizes.max_decode_cudagraph_capture_requests = given[1]


def graph_sizes(most: int, every_small_one: bool = False) -> list[int]:
    """Choose the token counts to capture: four to each power of two, and eight from 1,024 on.

    Capture is most of a warm start, and below 1,024 rows a matmul's tiles are wider than the gaps.
    """
    sizes = {1, 2, 4, 8, 16, 24, 32, 48, most, *range(32 if every_small_one else 0)}
    for power in range(6, most.bit_length()):
        sizes.update(range(1 << power, 2 << power, 1 << power - (2 if power < 10 else 3)))
    return sorted(size for size in sizes if 0 < size <= most)
