"""The stage that gathers block tables and plans attention."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.attention.images import ImageMetadataBuilder
from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.metadata import MLAMetadataBuilder
from vllm_plugin.compat.batch import Batch
from vllm_plugin.worker.block_tables import TritonBlockTables
from vllm_plugin.worker.chunked_attention import ChunkedMetadataBuilder
from vllm_plugin.worker.step.stage import Stage, Step


class PlanAttention(Stage):
    """Gives each layer its metadata and its slot mapping."""

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._query_starts = torch.arange(
            runner.max_num_reqs + 1, dtype=torch.int32, device=runner.device
        )

    @staticmethod
    def claims(component: object) -> bool:
        if type(component).__base__ is ChunkedMetadataBuilder:  # one class for each chunk size
            return True
        builders = PagedMetadataBuilder, ImageMetadataBuilder, MLAMetadataBuilder
        return type(component) in (TritonBlockTables, *builders)

    def run(self, step: Step) -> None:
        runner, tables, rows = self.runner, self.runner.block_tables.pinned, len(step.requests)
        lengths = self._query_starts[: rows + 1], step.seq_lens
        tables.gather(step.requests, *lengths, rows)
        for index, groups in enumerate(runner.attn_groups):
            table, slots = tables.batch_tables[index][:rows], tables.slot_mappings[index, :rows]
            batch = Batch(*lengths, table, rows, 1, runner.max_model_len, cascade=step.cascade)
            step.batches.append(batch)
            for group in groups:
                step.slot_mappings |= dict.fromkeys(group.layer_names, slots)
        self.plan_groups(step)
