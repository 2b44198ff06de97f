"""The batch of a mixed step, in which some requests run a chunk of their prompt.

Without drafts the host knows every length exactly, so it lays out the batch by itself.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.lora_utils import get_num_active_loras_for_dispatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.ops.shapes import ceil_div


class MixedBatch(NamedTuple):
    """Up to `graph`, the names are those of vLLM's `InputBatch`, for which it stands in."""

    req_ids: list[str]
    num_reqs: int
    num_tokens: int
    num_tokens_after_padding: int
    idx_mapping_np: np.ndarray  # the request indices
    num_scheduled_tokens: np.ndarray
    query_start_loc_np: np.ndarray
    num_computed_tokens_np: np.ndarray  # before the step
    num_computed_prefill_tokens_np: np.ndarray
    prefill_len_np: np.ndarray
    idx_mapping: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    input_ids: torch.Tensor  # with the padding, in the buffer that the model's graphs read
    positions: torch.Tensor  # likewise
    logits_indices: torch.Tensor  # each request's last token

    graph: BatchExecutionDescriptor
    seq_lens_np: np.ndarray
    is_sampled: np.ndarray  # whether the step reaches the end of the request's prompt
    sampled_requests: torch.Tensor  # the request indices, with -1 where it does not
    last_positions: torch.Tensor
    # The device's count once the last token has run, but for the one that sampling adds
    computed_until_sampled: torch.Tensor


def _send(arrays: list[np.ndarray], dtype: type, device: torch.device) -> list[torch.Tensor]:
    """Send arrays in one copy. Each starts on 16 bytes, for which kernels are compiled."""
    *starts, size = itertools.accumulate((4 * ceil_div(len(each), 4) for each in arrays), initial=0)
    parts = [slice(start, start + len(each)) for start, each in zip(starts, arrays, strict=True)]
    packed: np.ndarray = np.zeros(size, dtype)
    for part, array in zip(parts, arrays, strict=True):
        packed[part] = array
    on_device = async_tensor_h2d(packed, device=device)
    return [on_device[part] for part in parts]


def lay_out(step: SchedulerOutput, runner: GPUModelRunner) -> MixedBatch:
    """Describe the step, and fill the runner's buffers of tokens and positions.

    The runner must have taken the step's new requests and lengths.
    """
    states, buffers, scheduled = runner.req_states, runner.input_buffers, step.num_scheduled_tokens
    names = sorted(scheduled, key=scheduled.__getitem__)  # MLA absorbs the short ones, in front.
    indices = np.array([states.req_id_to_index[name] for name in names])
    counts = np.array([scheduled[name] for name in names], np.int32)
    computed, prefill_lens = states.num_computed_tokens_np[indices], states.prefill_len.np[indices]
    starts, seq_lens = np.cumsum([0, *counts.tolist()], dtype=np.int32), computed + counts
    is_sampled, tokens = seq_lens >= prefill_lens, step.total_num_scheduled_tokens

    adapters = get_num_active_loras_for_dispatch(
        runner.lora_config, runner.lora_state, names, False
    )
    graph = runner.cudagraph_manager.dispatch(len(names), tokens, None, adapters)

    # A request's row of the table holds its prompt, and each token that the device has sampled.
    token_ids = states.all_token_ids.gpu
    by_token = np.arange(tokens) + (computed - starts[:-1]).repeat(counts)
    in_table = by_token + (indices * token_ids.shape[1]).repeat(counts)
    wide = indices, np.where(is_sampled, indices, -1), starts[1:] - 1, seq_lens - 1
    requests, sampled_requests, last_tokens, last_positions, positions, places = _send(
        [*wide, by_token, in_table], np.int64, runner.device
    )
    query_starts, lengths, until_sampled = _send(
        [starts, seq_lens, seq_lens - is_sampled], np.int32, runner.device
    )
    buffers.positions[:tokens] = positions
    buffers.is_padding[:tokens].fill_(False)  # A router in a graph may skip the marked rows.
    torch.index_select(token_ids.view(-1), 0, places, out=buffers.input_ids[:tokens])
    return MixedBatch(
        req_ids=names,
        num_reqs=len(names),
        num_tokens=tokens,
        num_tokens_after_padding=graph.num_tokens,
        idx_mapping_np=indices,
        num_scheduled_tokens=counts,
        query_start_loc_np=starts,
        num_computed_tokens_np=computed,
        num_computed_prefill_tokens_np=np.minimum(computed, prefill_lens),
        prefill_len_np=prefill_lens,
        idx_mapping=requests,
        query_start_loc=query_starts,
        seq_lens=lengths,
        input_ids=buffers.input_ids[: graph.num_tokens],
        positions=buffers.positions[: graph.num_tokens],
        logits_indices=last_tokens,
        graph=graph,
        seq_lens_np=seq_lens,
        is_sampled=is_sampled,
        sampled_requests=sampled_requests,
        last_positions=last_positions,
        computed_until_sampled=until_sampled,
    )
