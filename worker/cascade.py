"""Whether a step should use cascade attention, which reads shared prefixes once.

The device finds the groups. The host only guesses whether there are enough to pay for that, from
its side of the block tables, so a wrong guess costs time and never an answer.

The guess picks a CUDA graph, and so the batch's padding. Tensor-parallel ranks must therefore guess
alike, whatever their cards and tile tables, or their collectives would not match.
"""

from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.worker.agreement import most_of_any_rank
from vllm_plugin.worker.block_tables import TritonBlockTables

# Keys of one head, for each multiprocessor, that cascading must spare. With heads of 128 that is
# 35 MB on an H200, or about 8 us, which is an estimate of the extra pass and its merge.
_LEAST_SPARED = 512


class CascadePolicy:
    def __init__(self, runner: Any) -> None:
        self._tables = runner.block_tables
        self._builders = [
            (index, builder)
            for index, groups in enumerate(runner.attn_groups)
            for builder in (group.metadata_builders[0] for group in groups)
            # vLLM's subclasses rebuild the batch.
            if type(builder) is PagedMetadataBuilder and builder.cascade_kv_heads
        ]
        can = bool(self._builders) and isinstance(self._tables, TritonBlockTables)
        group, builder = self._builders[0] if can else (0, None)
        limits = runtime_for("device", torch.empty(0, device=runner.device)).limits
        cannot, multiprocessors, self._group, self._kv_heads = most_of_any_rank(
            not can, limits.multiprocessors, group, builder.cascade_kv_heads if builder else 0
        )
        self.is_possible = not cannot
        self._least_spared = _LEAST_SPARED * multiprocessors

    def pays_for(self, requests: np.ndarray) -> bool:
        """Guess whether it pays for these decoding requests, by the first KV-cache group."""
        if not self.is_possible or len(requests) < 2:
            return False
        spared = self._tables.pinned.estimate_shared_keys(requests, self._group) * self._kv_heads
        return bool(spared >= self._least_spared)

    def pays_beside_prompts(self, batch: InputBatch) -> bool:
        """Guess it for the decodes of a step with prompts. Any other takes a graph without it."""
        decodes = batch.num_scheduled_tokens == 1
        return not decodes.all() and self.pays_for(batch.idx_mapping_np[decodes])

    def tell_builders(self, batch: InputBatch) -> None:
        """Pass the guess on before a step on vLLM's path."""
        pays = self.pays_beside_prompts(batch)
        for _, builder in self._builders:
            builder.cascade_enabled = pays
