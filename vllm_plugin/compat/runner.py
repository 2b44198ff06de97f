"""What the plugin needs to know of vLLM's runner, in private names or where releases differ."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.platform_utils import is_uva_available
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled
from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator as standalone
from vllm.v1.worker.workspace import use_workspace_lane

from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.targets.accelerator import accelerator_of

_IS_BEFORE_0_35 = is_older_than("0.35.0")
_IS_BEFORE_0_36 = is_older_than("0.36.0")


def rule_out_masked_tokens(runner: GPUModelRunner, logits: torch.Tensor) -> None:
    """Mask the tokens that a model says are never sampled, as it can from vLLM 0.35 on."""
    if not _IS_BEFORE_0_35 and runner.masked_token_ids is not None:
        logits.index_fill_(1, runner.masked_token_ids, -torch.inf)


def forget_image_features(runner: GPUModelRunner) -> None:
    """Zero the buffer of image features that Qwen3-VL adds to its first layers' states.

    The model zeroes it only if Python finds it filled. A CUDA graph is captured while it is empty,
    and would add it to every later step.
    """
    model = runner.get_model()
    if filled := getattr(model, "deepstack_input_embeds_num_tokens", 0):
        model._clear_deepstack_input_embeds(filled)


def sample_dummy_rows(runner: GPUModelRunner) -> None:
    """Run the head and the sampler with every setting on, and then turn those off again.

    While launches are only recorded, the settings' tables are never filled. A later dummy step
    would take an index from outside the table of bad words, and write wherever that points.
    """
    model, rows = runner.model_config, min(2, runner.max_num_reqs, runner.max_num_tokens)
    states = torch.zeros(rows, model.get_hidden_size(), dtype=model.dtype, device=runner.device)
    # vLLM's kernel for `min_tokens` has a variant for grammars, which its own warm-up misses.
    grammar = StructuredOutputsParams(json_object=True)
    with_both = SamplingParams(min_tokens=1, stop_token_ids=[0], structured_outputs=grammar)
    try:
        runner._dummy_sampler_run(states)
        runner.sampler.add_request(0, with_both)
        runner.sampler.apply_staged_writes()
        batch = InputBatch.make_dummy(rows, rows, runner.input_buffers)
        runner.sampler(runner.model.compute_logits(states), batch)
    finally:
        for request in range(rows):
            runner.sampler.add_request(request, SamplingParams(temperature=0))
        runner.sampler.apply_staged_writes()


def prepare_dummy_draft_prompts(runner: GPUModelRunner) -> None:
    """Launch vLLM's kernel for a draft model's inputs, which has variants by the longest prompt."""
    drafter = runner.speculator
    if type(drafter) is not standalone.StandaloneARSpeculator:
        return
    none_rejected = torch.zeros(1, dtype=torch.int32, device=runner.device)
    for tokens in (1 << power for power in range(9)):  # Its blocks end at 512 tokens.
        batch = InputBatch.make_dummy(1, min(tokens, runner.max_num_tokens), runner.input_buffers)
        standalone.prepare_prefill_inputs(
            drafter.input_buffers, batch, runner.req_states.last_sampled_tokens, none_rejected,
            drafter.expanded_input_ids, drafter.expanded_positions, drafter.last_token_indices,
            drafter.max_num_reqs, drafter.max_model_len,
        )  # fmt: skip


def gather_dummy_drafts(runner: GPUModelRunner) -> None:
    """Launch vLLM's kernel that gathers drafts, which has variants by their count before 0.36."""
    if not (_IS_BEFORE_0_36 and runner.speculative_config):
        return
    for rows in 1, 2, 16:
        wide = torch.zeros(rows, dtype=torch.int64, device=runner.device)
        gather_draft_sampled(wide.int(), wide, wide, wide, wide.int(), wide.int())


def copies_states_in_vain(runner: GPUModelRunner) -> bool:
    """Tell whether its model state only copies each recurrent state to its next block.

    Without drafts, our delta net reads one block and writes the next by itself.
    """
    layers = (each for each in runner.get_model().modules() if isinstance(each, MambaBase))
    is_plain = type(runner.model_state) is MambaHybridModelState and not runner.speculative_config
    return is_plain and all(map(is_delta_net, layers))


def reads_only_sampled_rows(runner: GPUModelRunner, batch: InputBatch) -> bool:
    """Tell whether a step needs nothing of the last layer but the rows that get logits."""
    if runner.speculator is not None or runner.lora_config is not None:  # Both go by token.
        return False
    if runner.vllm_config.aux_output_config.enabled:  # It returns every token's experts.
        return False
    prompts = runner.prompt_logprobs_worker  # It serves two of a request's parameters.
    scores_given_ids = not prompts.token_id_scores.keys().isdisjoint(batch.req_ids)
    return not (scores_given_ids or prompts.uses_prompt_logprobs[batch.idx_mapping_np].any())


def full_graph_sizes(runner: GPUModelRunner) -> list[int]:
    """Return the batch sizes for which vLLM captures full CUDA graphs."""
    planned = runner.cudagraph_manager._capture_descs.get(CUDAGraphMode.FULL, [])
    return [graph.num_tokens for graph in planned]


def has_graphs_of_both_kinds(runner: GPUModelRunner) -> bool:
    """Tell whether vLLM has piecewise graphs, and full ones too, so the model needs no break."""
    graphs = runner.cudagraph_manager
    both = graphs.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE and graphs.use_breakable_cg
    return bool(both) and type(runner.model_state) in (DefaultModelState, MambaHybridModelState)


def warm_up_one_graph_only(runner: GPUModelRunner) -> None:
    """Skip vLLM's trial run before each capture but the first, which is possible from 0.35 on."""
    if _IS_BEFORE_0_35:
        return
    graphs = runner.cudagraph_manager
    warm_up = graphs._warmup_for_capture

    def once(forward: Any) -> None:
        warm_up(forward)  # cuBLAS takes its workspace for the capturing stream.
        graphs._warmup_for_capture = lambda forward: None

    graphs._warmup_for_capture = once


def _holds_only_states(group: Any) -> bool:
    """Tell whether a KV-cache group has only recurrent layers on this rank, or none at all."""
    specs = [group.kv_cache_spec] if _IS_BEFORE_0_36 else group.kv_cache_specs.values()
    return all(isinstance(spec, MambaSpec) for spec in specs)


def has_plain_block_tables(runner: GPUModelRunner) -> bool:
    """Tell whether each of vLLM's tables has the kernels' blocks, as many as a length fills."""
    cache: KVCacheConfig = runner.kv_cache_config
    tables, groups = runner.block_tables, cache.kv_cache_groups
    has_slots = zip(tables._slot_mapping_enabled, groups, strict=True)
    return (
        (is_uva_available() or not accelerator_of(tables.device).has_pinned_views)
        and tables.num_kv_cache_groups > 0
        and tables.cp_size == 1
        and all(has or _holds_only_states(group) for has, group in has_slots)
        and list(tables.block_sizes) == list(runner.kernel_block_sizes)
    )


def reads_blocks_past_the_length(runner: GPUModelRunner) -> bool:
    """Tell whether it has a drafter or a model state, such as cross-attention's, that may."""
    return runner.speculator is not None or type(runner.model_state) is not DefaultModelState


def drafting(runner: GPUModelRunner) -> AbstractContextManager[Any]:
    """Return the context in which a runner without pipeline stages calls its drafter."""
    return use_workspace_lane(runner._draft_workspace_lane)


def mark_table_rows_written(runner: GPUModelRunner, rows: int) -> None:
    """Have vLLM clear these rows of the batch's block tables before it next pads a batch."""
    tables = runner.block_tables
    tables._num_dirty_rows = max(tables._num_dirty_rows, rows)


def draft_model_builders(runner: GPUModelRunner) -> Iterator[Any]:
    """Yield a draft model's builders. It plans its own prompts, where others take the model's."""
    if runner.speculator is not None and runner.speculative_config.method == "draft_model":
        for groups in runner.speculator.attn_groups:
            for group in groups:
                yield from group.metadata_builders


def metadata_builders(runner: GPUModelRunner) -> Iterator[Any]:
    """Yield the attention metadata builders of the decoder's layers, then an encoder's."""
    for groups in *runner.attn_groups, getattr(runner.model_state, "encoder_attn_groups", ()):
        for group in groups:
            yield from group.metadata_builders
