"""Calls that reach every kernel which a model will launch, made on its own modules.

They are for `record_launches`. No kernel runs, so no value here means anything.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.lora.layers import LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, pad_vocab_size
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from vllm_plugin import ops
from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.attention.mla.chunks import EXPANDED_BLOCK_SIZE
from vllm_plugin.attention.mla.layer import MLAImpl
from vllm_plugin.attention.mla.metadata import ExpandedChunk, MLAMetadata
from vllm_plugin.compat.batch import Batch
from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.compat.multimodal import position_axes
from vllm_plugin.fusions.layer import FusedLayer, LayerInputs
from vllm_plugin.layers.linear import TritonHeadMethod, TritonLinearMethod
from vllm_plugin.layers.quantised.methods import QuantisedLinearMethod
from vllm_plugin.ops.matmul.hopper.tiles import MAX_M_BUCKET, PERSISTENT_M_BUCKETS
from vllm_plugin.ops.shapes import BLOCK_SIZE_MULTIPLE, M_BUCKETS, powers_of_2
from vllm_plugin.worker.dummy_adapters import adapter_selected, lora_layers
from vllm_plugin.worker.scratch import attention_layers, scratch_step

_PROMPT = 300  # tokens, which attention takes in its pass for prompts
_MOST_LOGPROBS = 1024  # With more, vLLM's kernel for them has no new variants.
_MOST_LOGITS = 1024  # rows, in which vLLM computes a prompt's log-probabilities


def _kind(module: nn.Module) -> str:
    """Return a key that is equal for modules which launch the same kernels."""
    tensors = [(name, each.shape, each.dtype) for name, each in module.named_parameters()]
    layers = [(each.impl.shape_of(each), each.kv_cache_dtype) for each in attention_layers(module)]
    return repr((tensors, layers))


def one_of_each_kind(layers: Iterable[FusedLayer]) -> list[FusedLayer]:
    return list({_kind(layer.module): layer for layer in layers}.values())


def has_tiles_for_large_batches(config: VllmConfig) -> bool:
    """Experts, and quantised or invariant matmuls, have tiles for batches of every size."""
    is_quantised = config.quant_config is not None
    return bool(config.model_config.is_moe or is_quantised or envs.VLLM_BATCH_INVARIANT)


def token_counts(config: VllmConfig) -> list[int]:
    """List a batch size for each tile."""
    most = config.scheduler_config.max_num_batched_tokens
    if not has_tiles_for_large_batches(config):
        most = min(most, MAX_M_BUCKET)
    return sorted({min(tokens, most) for tokens in (*powers_of_2(1, most), *PERSISTENT_M_BUCKETS)})


def _steps(layer: Any, config: VllmConfig, device: torch.device) -> Iterator[tuple[int, Any]]:
    """Yield the tokens and metadata of steps that together take every pass of its attention."""
    make = layer.get_attn_backend().get_builder_cls()
    builder = make(config.cache_config, [layer.layer_name], config, device)
    most = config.scheduler_config.max_num_batched_tokens
    for tokens, cascade in itertools.product((M_BUCKETS[-1], _PROMPT), (False, True)):
        if (tokens := min(tokens, most)) == 1:
            return
        sizes = (3,), (2,), (2, 16)
        starts, lengths, table = (torch.zeros(n, dtype=torch.int32, device=device) for n in sizes)
        batch = Batch(starts, lengths, table, tokens, 0, 0, cascade=cascade).unbounded()
        yield tokens, (metadata := builder.plan(batch))
        if isinstance(metadata, MLAMetadata) and not cascade:  # in one chunk, and in several
            blocks = lengths.new_zeros(EXPANDED_BLOCK_SIZE // BLOCK_SIZE_MULTIPLE)
            chunk = ExpandedChunk(1, blocks, replace(batch, num_tokens=tokens - 1))
            for chunks in (chunk,), (chunk, chunk):
                yield tokens, replace(metadata, expanded_chunks=chunks, workspace=builder.expanded)


def _zeros(config: VllmConfig, device: torch.device, *shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=config.model_config.dtype, device=device)


def exercise_attention(model: nn.Module, config: VllmConfig, device: torch.device) -> None:
    """Run each kind of paged attention, which needs no weights and takes longest to compile."""
    paged = (each for each in attention_layers(model) if type(each.impl) is PagedAttentionImpl)
    for layer in {_kind(layer): layer for layer in paged}.values():
        for tokens, metadata in _steps(layer, config, device):
            slots = torch.zeros(tokens, dtype=torch.int64, device=device)
            with scratch_step([layer], config, slots, metadata):
                layer(_zeros(config, device, tokens, layer.num_heads, layer.head_size), None, None)


def exercise_layers(layers: Sequence[FusedLayer], config: VllmConfig, device: torch.device) -> None:
    """Run each kind of fused layer at each batch size."""
    model, axes = config.model_config, position_axes(config.model_config)
    embedding_size = vars(model.hf_text_config).get("hidden_size_per_layer_input") or 0
    for layer in one_of_each_kind(layers):
        attention = attention_layers(layer.module)  # A delta net's layer has none.
        with_attention = (step for each in attention for step in _steps(each, config, device))
        without_attention = ((tokens, None) for tokens in token_counts(config))
        for tokens, metadata in itertools.chain(with_attention, without_attention):
            index = torch.zeros(tokens, dtype=torch.int64, device=device)
            positions = index.expand(axes, -1) if axes else index
            inputs = LayerInputs(positions, _zeros(config, device, tokens, embedding_size))
            with scratch_step(attention, config, index, metadata):
                layer(_zeros(config, device, tokens, model.get_hidden_size()), inputs)
        for each in attention:
            if isinstance(each.impl, MLAImpl) and config.quant_config is not None:
                each.impl.warm_up(each)


def exercise_delta_nets(model: nn.Module, config: VllmConfig, device: torch.device) -> None:
    """Run each kind of gated delta net on a prompt. Its kernels need no weights."""
    tokens = min(_PROMPT, config.scheduler_config.max_num_batched_tokens)
    nets: Any = {module.shape: module for module in model.modules() if is_delta_net(module)}
    for shape, layer in nets.items():
        sizes = {"max_tokens": tokens, "max_requests": 1, "drafts": layer.num_spec}
        workspace = ops.DeltaNetWorkspace(shape, config.model_config.dtype, device, **sizes)
        blocks = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        cache = [torch.zeros(2, *size, dtype=dtype, device=device) for size, dtype in blocks]
        widths = shape.channels + shape.heads * shape.value_size, 2 * shape.heads
        projections = (_zeros(config, device, tokens, width) for width in widths)
        layer.run_plan(*projections, cache, ops.DeltaNetPlan(workspace, 1, tokens), None)


def _is_matmul(layer: Any) -> bool:
    """vLLM also keeps the weight of a recurrent layer's convolution in a linear layer."""
    return "quantised" in vars(layer) or layer.weight.ndim == 2


def exercise_linears(
    model: nn.Module, fused: Sequence[FusedLayer], config: VllmConfig, device: torch.device
) -> None:
    """Run each kind of linear layer that is not within a fused layer, and the head."""
    within = {module for layer in fused for module in layer.module.modules()}
    has_head = any(isinstance(module, ParallelLMHead) for module in model.modules())
    is_tied = config.model_config.runner_type == "generate" and not has_head
    kinds: dict[str, Any] = {}
    for module in model.modules():
        method = type(vars(module).get("quant_method"))
        is_head = method is TritonHeadMethod and (is_tied or isinstance(module, ParallelLMHead))
        is_linear = method in (TritonLinearMethod, QuantisedLinearMethod) and module not in within
        if is_head or (is_linear and _is_matmul(module)):
            kinds[_kind(module)] = module
    for layer in kinds.values():
        weight = vars(layer).get("quantised")
        for tokens in token_counts(config):
            if weight is not None:
                if isinstance(layer, ParallelLMHead) and tokens > _MOST_LOGITS:
                    break
                x = _zeros(config, device, tokens, weight.k)
            elif tokens <= (_MOST_LOGITS if envs.VLLM_BATCH_INVARIANT else M_BUCKETS[-1]):
                x = layer.weight.new_zeros(tokens, layer.weight.shape[-1])
            else:
                break
            layer.quant_method.apply(layer, x, getattr(layer, "bias", None))


def exercise_adapters(
    model: nn.Module, fused: Sequence[FusedLayer], config: VllmConfig, device: torch.device
) -> None:
    """Run the fused layers with an adapter, and each kind of LoRA layer that is not within them."""
    within = {module for layer in fused for module in layer.module.modules()}
    others = {(type(each), _kind(each)): each for each in lora_layers(model) if each not in within}
    with adapter_selected(model, 1, 0):
        exercise_layers(fused, config, device)
        for layer, tokens in itertools.product(others.values(), token_counts(config)):
            if type(layer) is VocabParallelEmbeddingWithLoRA:
                layer(torch.zeros(tokens, dtype=torch.int32, device=device))
            elif type(layer) is LogitsProcessorWithLoRA and tokens <= 2 * M_BUCKETS[-1]:
                x = _zeros(config, device, tokens, layer.hidden_size)
                shape = tokens, pad_vocab_size(layer.vocab_size)
                logits = x.new_empty(shape, dtype=config.model_config.head_dtype)
                stacks = layer.lora_a_stacked, layer.lora_b_stacked
                layer.punica_wrapper.add_lora_logits(logits, x, *stacks, 1.0)
            elif isinstance(layer, BaseLinearLayerWithLoRA) and _is_matmul(layer.base_layer):
                layer.apply(_zeros(config, device, tokens, layer.input_size))


def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def exercise_sampling(config: VllmConfig) -> None:
    """Run the sampler's ops, on meta tensors."""
    model = config.model_config
    vocabulary = model.get_vocab_size()
    logits = _meta(model.head_dtype, 2, pad_vocab_size(vocabulary))[:, :vocabulary]
    floats, index = _meta(torch.float32, 2), _meta(torch.int64, 2)
    for values in logits, _meta(torch.float32, 2, vocabulary):  # the second is after penalties
        settings = floats, _meta(torch.int32, 2), floats, index
        ops.sample(values, *settings, index, min_p=floats, slots=index)
    ops.log_probabilities(logits, index[:, None])
    # vLLM's kernel for prompt log-probabilities has variants by their number, and warms up one.
    most = vocabulary if model.max_logprobs < 0 else min(model.max_logprobs, vocabulary)
    for count in range(min(most, _MOST_LOGPROBS) + 1):
        compute_topk_scores(logits, count, index)
