"""A fast step as vLLM's drafters and model states take it."""

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin.worker.step.stage import Step


def as_input_batch(step: Step, requests: torch.Tensor, max_length: int) -> InputBatch:
    """Describe a step so that the host's part holds for every replay: lengths are at their bound.

    What no claimed component reads is None, so that a new reader fails at start-up.
    """
    rows, tokens, width = len(requests), len(step.tokens), step.state.width
    unread = dict.fromkeys(
        (
            "req_ids", "idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos",
            "num_draft_tokens_per_req", "dcp_local_seq_lens", "num_computed_tokens_np",
            "prefill_len_np", "num_computed_prefill_tokens_np", "is_prefilling_np", "is_padding",
            "logits_indices", "cu_num_logits", "cu_num_logits_np", "has_structured_output_reqs",
            "prompt_lens",
        )
    )  # fmt: skip
    return InputBatch(
        num_reqs=rows,
        num_reqs_after_padding=rows,
        idx_mapping=requests,
        num_scheduled_tokens=np.full(rows, width, np.int32),
        num_tokens=tokens,
        num_tokens_after_padding=tokens,
        num_draft_tokens=tokens - rows,
        query_start_loc=step.query_starts,
        query_start_loc_np=np.arange(rows + 1, dtype=np.int32) * width,
        seq_lens=step.seq_lens,
        seq_lens_cpu_upper_bound=torch.from_numpy(np.full(rows, max_length, np.int32)),
        has_prefill=False,
        decode_graph_eligible=True,
        input_ids=step.tokens,
        positions=step.positions,
        **unread,
    )
