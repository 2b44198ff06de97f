"""Whether a step should use cascade attention, which reads shared prefixes once.

The device finds the groups. The host only guesses whether there are enough to pay for that, from
its side of the block tables, so a wrong guess costs time and never an answer.
"""

from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.ops.runtime import runtime_for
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
        self.is_possible = bool(self._builders) and isinstance(self._tables, TritonBlockTables)
        limits = runtime_for("device", torch.empty(0, device=runner.device)).limits
        self._least_spared = _LEAST_SPARED * limits.multiprocessors

    def pays_for(self, requests: np.ndarray) -> bool:
        """Guess whether it pays for these decoding requests, by the first KV-cache group."""
        if not self.is_possible or len(requests) < 2:
            return False
        group, builder = self._builders[0]
        spared = (
            self._tables.pinned.estimate_shared_keys(requests, group) * builder.cascade_kv_heads
        )
        return bool(spared >= self._least_spared)

    def tell_builders(self, batch: InputBatch) -> None:
        """Pass the guess on before a step on vLLM's path, whose decode graphs never cascade."""
        decodes = batch.num_scheduled_tokens == 1
        pay = not decodes.all() and self.pays_for(batch.idx_mapping_np[decodes])
        for _, builder in self._builders:
            builder.cascade_enabled = pay
