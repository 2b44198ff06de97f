"""What the plugin needs to know of vLLM's EAGLE and MTP drafters to call their models itself."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator


def is_eagle_or_mtp(drafter: Any) -> bool:
    return type(drafter) in (EagleSpeculator, MTPSpeculator)


def is_plain_chain(drafter: Any) -> bool:
    """Tell whether each pass only feeds its best token and its states to the next.

    Its layers must also lie in one KV-cache group, and its model read none of vLLM's buffers.
    """
    if not is_eagle_or_mtp(drafter):
        return False
    is_special = (
        drafter.use_local_argmax_reduction
        or drafter.eplb_state is not None
        or not drafter.can_reuse_target_attn_metadata
        or (type(drafter) is MTPSpeculator and drafter.share_mtp_topk_indices)
        or hasattr(getattr(drafter.model, "model", None), "set_prefill_rows")
    )
    return not is_special and sum(map(bool, drafter.attn_groups)) == 1


def draft_logits(model: Any, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a drafter's logits and, if those are by ids of its own, the offsets to the model's.

    vLLM would first spread EAGLE-3's logits over all of the model's vocabulary.
    """
    if type(model).__name__ == "Eagle3LlamaForCausalLM":
        return model.logits_processor(model.lm_head, states), model.draft_id_to_target_id
    return model.compute_logits(states), None
