"""What the fast step needs to know of vLLM's runner, where releases differ."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.compat.releases import is_older_than

_IS_BEFORE_0_35 = is_older_than("0.35.0")


def rule_out_masked_tokens(runner: GPUModelRunner, logits: torch.Tensor) -> None:
    """From vLLM 0.35 on, a model can name tokens that are never sampled."""
    if not _IS_BEFORE_0_35 and runner.masked_token_ids is not None:
        logits.index_fill_(1, runner.masked_token_ids, -torch.inf)


def forget_image_features(runner: GPUModelRunner) -> None:
    """Qwen3-VL adds a buffer of them to its first layers' states, and zeroes it only if Python
    finds it filled. A graph is captured while it is empty, and would add it to every later step."""
    model = runner.get_model()
    if filled := getattr(model, "deepstack_input_embeds_num_tokens", 0):
        model._clear_deepstack_input_embeds(filled)


def full_graph_sizes(runner: GPUModelRunner) -> list[int]:
    """The batch sizes for which vLLM captures the model whole."""
    planned = runner.cudagraph_manager._capture_descs.get(CUDAGraphMode.FULL, [])
    return [graph.num_tokens for graph in planned]


def has_graphs_of_both_kinds(runner: GPUModelRunner) -> bool:
    """Whole ones for decodes, which show that the model needs no pause, and ones that pause."""
    graphs = runner.cudagraph_manager
    both = graphs.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE and graphs.use_breakable_cg
    return bool(both) and type(runner.model_state) is DefaultModelState


def rehearse_one_graph_only(runner: GPUModelRunner) -> None:
    """vLLM runs each size before it captures it. From 0.35 on, that can be left out."""
    if _IS_BEFORE_0_35:
        return
    graphs = runner.cudagraph_manager
    rehearse = graphs._warmup_for_capture

    def once(forward: Any) -> None:
        rehearse(forward)  # cuBLAS takes its workspace for the capturing stream.
        graphs._warmup_for_capture = lambda forward: None

    graphs._warmup_for_capture = once


def reads_blocks_past_the_length(runner: GPUModelRunner) -> bool:
    """A drafter does, and so may a model with state of its own, such as cross-attention's."""
    return runner.speculator is not None or type(runner.model_state) is not DefaultModelState


def host_work_in_each_step(runner: GPUModelRunner) -> str | None:
    """What this engine's runner does in a decode step beyond tokens in and tokens out, if any."""
    config, state = runner.vllm_config, runner.model_state
    if type(state) is not DefaultModelState:
        return "a model with state of its own"
    features = {
        "embeddings as input": runner.uses_inputs_embeds,
        "positions of several dimensions": state.rope_state is not None,
        "speculative decoding": config.speculative_config is not None,
        "LoRA": config.lora_config is not None,
        "pipeline parallelism": runner.use_pp,
        "data parallelism": config.parallel_config.data_parallel_size > 1,
        "a cache connector": (config.kv_transfer_config or config.ec_transfer_config) is not None,
        "auxiliary outputs": config.aux_output_config.enabled,
        "--cudagraph-metrics": config.observability_config.cudagraph_metrics,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "counting NaN in logits": runner.sampler is not None and runner.sampler.compute_nans,
    }
    return next((feature for feature, is_on in features.items() if is_on), None)
