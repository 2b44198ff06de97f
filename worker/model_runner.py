"""vLLM's Model Runner V2 with our sampler, block tables and fast step."""

from typing import Any

import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.layer import MLAImpl
from vllm_plugin.attention.recurrent.metadata import RecurrentMetadataBuilder
from vllm_plugin.compat import optimisations
from vllm_plugin.compat.runner import (
    copies_states_in_vain,
    forget_image_features,
    full_graph_sizes,
    has_graphs_of_both_kinds,
    metadata_builders,
    reads_blocks_past_the_length,
    warm_up_one_graph_only,
)
from vllm_plugin.compat.untested import turned_off
from vllm_plugin.log import logger
from vllm_plugin.worker.adoption import adopt
from vllm_plugin.worker.block_tables import TritonBlockTables
from vllm_plugin.worker.cascade import CascadePolicy
from vllm_plugin.worker.exercise import has_tiles_for_large_batches, token_counts
from vllm_plugin.worker.invariance import check_invariance
from vllm_plugin.worker.mixed_graphs import MixedGraphs
from vllm_plugin.worker.sampler import TritonSampler
from vllm_plugin.worker.step.fast_step import FastStep, PendingTokens
from vllm_plugin.worker.step.stages import unclaimed_work
from vllm_plugin.worker.token_types import FixedTokenTypes
from vllm_plugin.worker.verification import TritonRejectionSampler


class TritonModelRunner(GPUModelRunner):
    sampler: Any
    rejection_sampler: Any
    block_tables: Any
    model_state: Any
    has_fused_layers = False  # The worker sets it.
    fast_step: FastStep | None = None
    _pending: PendingTokens | None = None  # a fast step's, until `sample_tokens` hands them over

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        check_invariance(self.model_config.dtype, self.device)
        super().load_model(*args, **kwargs)
        for model in self.model, getattr(self.speculator, "model", None):
            if isinstance(model, torch.nn.Module):
                adopt(model)
        if FixedTokenTypes.can_replace(self.model_state):
            self.model_state = FixedTokenTypes(self.model_state)
        if optimisations.UNCOPIED_STATES not in turned_off() and copies_states_in_vain(self):
            arguments = self.vllm_config, self.model, self.encoder_cache, self.device
            self.model_state = DefaultModelState(*arguments)
        shared = self.rejection_sampler is not None or self.batch_sharder is not None
        is_on = optimisations.SAMPLER not in turned_off()
        if is_on and not shared and TritonSampler.can_replace(self.sampler):
            self.sampler = TritonSampler(self.sampler, self.device)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        tables, plain = self.block_tables, not reads_blocks_past_the_length(self)
        is_on = optimisations.PINNED_BLOCK_TABLES not in turned_off()
        cache: KVCacheConfig = self.kv_cache_config
        groups = self.kernel_block_sizes, cache.kv_cache_groups
        if is_on and plain and TritonBlockTables.can_replace(tables, *groups):
            self.block_tables = TritonBlockTables(tables, self.vllm_config.max_concurrent_batches)
        self.cascade = CascadePolicy(self)
        is_on = optimisations.PROMPT_GRAPHS not in turned_off()
        if is_on and MixedGraphs.can_hold(self) and has_graphs_of_both_kinds(self):
            self.cudagraph_manager.breakable_cg_runner = MixedGraphs(self)
        self.fast_step = None
        if self.is_pooling_model:
            return
        if work := unclaimed_work(self):
            logger.info_once("Decode steps take vLLM's slower path, because of %s", work)
        else:
            self.fast_step = FastStep(self)

    def prepare_attn(self, input_batch: InputBatch) -> tuple[tuple[torch.Tensor, ...], Any]:
        if isinstance(self.block_tables, TritonBlockTables):
            self.cascade.tell_builders(input_batch)
            return self.block_tables.prepare(input_batch)
        return super().prepare_attn(input_batch)

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if self.fast_step is not None:
            self._pending = self.fast_step.try_step(scheduler_output)
            if self._pending is not None:
                return None
        output = super().execute_model(scheduler_output, *args, **kwargs)
        if self.supports_mm_inputs:
            forget_image_features(self)
        return output

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        pending, self._pending = self._pending, None
        if pending is None:
            return super().sample_tokens(grammar_output)
        if grammar_output is not None:
            raise RuntimeError("a grammar mask came for a step that was announced without one")
        return pending

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        used: int = super().capture_model(profile_only=profile_only)
        if self.fast_step is not None and (sizes := full_graph_sizes(self)):
            free = torch.cuda.mem_get_info()[0]
            self.fast_step.graphs.capture(sizes, self.cudagraph_manager.pool)
            torch.cuda.empty_cache()
            used += max(free - torch.cuda.mem_get_info()[0], 0)
        if profile_only:
            self.fast_step = None  # Its graphs point into a cache that is about to be freed.
        return used

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the kernels that vLLM's dummy steps miss: long prompts, split keys, the fast step."""
        ours = PagedMetadataBuilder, RecurrentMetadataBuilder
        builders = [each for each in metadata_builders(self) if isinstance(each, ours)]
        for builder in builders:
            builder.warming_up = True
        try:
            self._dummy_run(min(self.max_num_tokens, 128), skip_eplb=True)
        finally:
            for builder in builders:
                builder.warming_up = False
        if has_tiles_for_large_batches(self.vllm_config):
            for tokens in token_counts(self.vllm_config):
                self._dummy_run(tokens, skip_eplb=True)
        quantised = self.vllm_config.quant_config is not None
        for layer in self.compilation_config.static_forward_context.values() if quantised else ():
            if isinstance(getattr(layer, "impl", None), MLAImpl):
                layer.impl.warm_up(layer)
        if self.fast_step is not None:
            self.fast_step.graphs.warm_up()
            if self.has_fused_layers:  # All of the model has now run.
                warm_up_one_graph_only(self)

    def shorten_verification(self) -> None:
        """Install our check of greedy drafts, once vLLM's greedy warm-up has compiled its own."""
        if optimisations.SHORT_VERIFICATION in turned_off():
            return
        replaced, speculation = self.rejection_sampler, self.vllm_config.speculative_config
        if self.batch_sharder is None and TritonRejectionSampler.can_replace(replaced, speculation):
            self.rejection_sampler = TritonRejectionSampler(replaced)

    def shutdown(self) -> None:
        self.fast_step = None
        super().shutdown()
