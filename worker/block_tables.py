"""Our pinned block tables, behind the interface of vLLM's."""

from functools import partial

import torch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin.compat.views import is_staged, shared_integers
from vllm_plugin.ops.step.block_tables import PinnedBlockTables


class TritonBlockTables(BlockTables):
    """Replaces the base's two kernels with `prepare`, and inherits its tables for dummy steps."""

    cp_size, cp_rank, cp_interleave = 1, 0, 1

    def __init__(self, replaced: BlockTables, steps_in_flight: int) -> None:
        self.block_sizes, self.device = replaced.block_sizes, replaced.device
        self.num_kv_cache_groups = replaced.num_kv_cache_groups
        self.pinned = PinnedBlockTables(
            self.block_sizes,
            [table.shape[1] for table in replaced.input_block_tables],
            max_requests=replaced.max_num_reqs,
            max_tokens=replaced.max_num_batched_tokens,
            steps_in_flight=steps_in_flight,
            pin=partial(shared_integers, device=self.device),
            staged=is_staged(self.device),
        )
        self.input_block_tables = list(self.pinned.batch_tables)
        self.slot_mappings = self.pinned.slot_mappings
        self._num_dirty_rows = 0

    def append_block_ids(
        self, req_index: int, new_block_ids: tuple[list[int], ...], overwrite: bool
    ) -> None:
        if self.redirect_writes_to_null_block:  # in warm-up, when no other block has memory yet
            new_block_ids = tuple([0] * len(ids) for ids in new_block_ids)
        if overwrite:
            self.pinned.assign(req_index)
        self.pinned.append(req_index, new_block_ids)

    def apply_staged_writes(self) -> None:
        self.pinned.publish_generations()

    def prepare(self, batch: InputBatch) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        requests, tokens = batch.num_reqs_after_padding, batch.num_tokens_after_padding
        self.pinned.gather(batch.idx_mapping, batch.query_start_loc, batch.seq_lens, tokens)
        tables = tuple(table[:requests] for table in self.input_block_tables)
        return tables, self.slot_mappings[:, :tokens]
