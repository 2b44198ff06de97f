"""The stage that gathers block tables and plans attention."""

import torch
from vllm.v1.worker.gpu.block_table import BlockTables

from vllm_plugin.attention.images import ImageMetadataBuilder
from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.metadata import MLAMetadataBuilder
from vllm_plugin.compat.batch import Batch
from vllm_plugin.ops.step.rows import gather_rows
from vllm_plugin.worker.block_tables import TritonBlockTables
from vllm_plugin.worker.chunked_attention import ChunkedMetadataBuilder
from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.stage import Stage, Step


class PlanAttention(Stage):
    """Gives each layer its metadata and its slot mapping."""

    @staticmethod
    def claims(component: object) -> bool:
        if type(component).__base__ is ChunkedMetadataBuilder:  # one class for each chunk size
            return True
        builders = PagedMetadataBuilder, ImageMetadataBuilder, MLAMetadataBuilder
        return type(component) in (TritonBlockTables, BlockTables, *builders)

    def _gather(self, step: Step) -> torch.Tensor:
        """Fill the batch's block tables, and return the slot mappings."""
        tables, rows, tokens = self.runner.block_tables, len(step.requests), len(step.tokens)
        if isinstance(tables, TritonBlockTables):
            tables.pinned.gather(step.requests, step.query_starts, step.seq_lens, tokens)
            return tables.slot_mappings[:, :tokens]
        # Drafters read vLLM's tables, whose own gather takes its lengths from rotating buffers.
        for table, batch in zip(tables.block_tables, tables.input_block_tables, strict=True):
            gather_rows(table.gpu, step.requests, batch[:rows])
        return tables.compute_slot_mappings(
            step.requests, step.query_starts, step.positions, tokens
        )

    def _describe_batches(self, step: Step, max_query_len: int, max_seq_len: int) -> None:
        runner, slot_mappings = self.runner, self._gather(step)
        for index, groups in enumerate(runner.attn_groups):
            table = runner.block_tables.input_block_tables[index][: len(step.requests)]
            batch = Batch(
                step.query_starts, step.seq_lens, table, len(step.tokens), max_query_len,
                max_seq_len, cascade=step.cascade,
            )  # fmt: skip
            step.batches.append(batch)
            for group in groups:
                step.slot_mappings |= dict.fromkeys(group.layer_names, slot_mappings[index])

    def run(self, step: Step) -> None:
        self._describe_batches(step, self.width, self.runner.max_model_len)
        self.plan_groups(step, lambda builder, batch: builder.plan(batch))

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        starts, seq_lens = batch.query_start_loc_np, batch.seq_lens_np
        self._describe_batches(step, int(batch.num_scheduled_tokens.max()), int(seq_lens.max()))
        self.plan_groups(step, lambda builder, each: builder.plan_mixed(each, starts, seq_lens))
