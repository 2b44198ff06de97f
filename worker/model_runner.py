"""vLLM's Model Runner V2 with our sampler, block tables and fast step."""

from typing import Any

import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.attention.mla.layer import MLAImpl
from vllm_plugin.attention.recurrent.metadata import RecurrentMetadataBuilder
from vllm_plugin.compat import optimisations
from vllm_plugin.compat.padded_prompts import score_no_placeholders, verify_padded_prompts
from vllm_plugin.compat.runner import (
    copies_states_in_vain,
    draft_model_builders,
    forget_image_features,
    full_graph_sizes,
    has_graphs_of_both_kinds,
    has_plain_block_tables,
    metadata_builders,
    reads_blocks_past_the_length,
    reads_only_sampled_rows,
    warm_up_one_graph_only,
)
from vllm_plugin.compat.untested import turned_off
from vllm_plugin.fusions.last_layer import LastLayer
from vllm_plugin.log import logger
from vllm_plugin.metrics import graph_stats, with_path
from vllm_plugin.worker.adoption import adopt
from vllm_plugin.worker.block_tables import TritonBlockTables
from vllm_plugin.worker.cascade import CascadePolicy
from vllm_plugin.worker.exercise import has_tiles_for_large_batches, token_counts
from vllm_plugin.worker.invariance import check_invariance
from vllm_plugin.worker.mixed_graphs import MixedGraphs
from vllm_plugin.worker.quantised_drafter import QuantisedDrafter
from vllm_plugin.worker.sampler import TritonSampler
from vllm_plugin.worker.step.fast_step import FastStep
from vllm_plugin.worker.step.stages import unclaimed_work
from vllm_plugin.worker.token_types import FixedTokenTypes
from vllm_plugin.worker.verification import TritonRejectionSampler

_FEW_TOKENS = 64  # Their MLP takes no longer than reading its weights.


class TritonModelRunner(GPUModelRunner):
    sampler: Any
    rejection_sampler: Any
    block_tables: Any
    model_state: Any
    model_memory_usage: int
    last_layer: LastLayer | None = None  # The worker sets it, if the layers are fused.
    fast_step: FastStep | None = None
    is_warm = False  # Until the worker sets it, steps are vLLM's, which warm up its own path.
    _engine_cause = "the warm-up"  # why no step is a fast one
    _step_cause: str | None = None  # why the present step takes vLLM's path
    _step_tokens = 0

    @property
    def has_fused_layers(self) -> bool:
        return self.last_layer is not None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        check_invariance(self.model_config.dtype, self.device)
        super().load_model(*args, **kwargs)
        for model in self.model, getattr(self.speculator, "model", None):
            if isinstance(model, torch.nn.Module):
                adopt(model)
        self.quantised_drafter = QuantisedDrafter(self.speculator, self.vllm_config)
        self.model_memory_usage += self.quantised_drafter.nbytes
        if self.speculative_config is not None and self.prompt_logprobs_worker is not None:
            score_no_placeholders(self.prompt_logprobs_worker)
        if FixedTokenTypes.can_replace(self.model_state):
            self.model_state = FixedTokenTypes(self.model_state)
        if optimisations.UNCOPIED_STATES not in turned_off() and copies_states_in_vain(self):
            arguments = self.vllm_config, self.model, self.encoder_cache, self.device
            self.model_state = DefaultModelState(*arguments)
        self._replace_samplers()

    def _replace_samplers(self) -> None:
        """Put in ours for both or neither, since vLLM's rejection sampler filters logits itself."""
        if optimisations.SAMPLER in turned_off() or self.batch_sharder is not None:
            return
        verifier = self.rejection_sampler
        can_verify = optimisations.VERIFICATION not in turned_off() and (
            TritonRejectionSampler.can_replace(verifier, self.speculative_config)
        )
        if TritonSampler.can_replace(self.sampler) and (verifier is None or can_verify):
            self.sampler = TritonSampler(self.sampler, self.device)
            if can_verify:
                self.rejection_sampler = TritonRejectionSampler(verifier, self.sampler)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        is_on = optimisations.PINNED_BLOCK_TABLES not in turned_off()
        if is_on and not reads_blocks_past_the_length(self) and has_plain_block_tables(self):
            in_flight = self.vllm_config.max_concurrent_batches
            self.block_tables = TritonBlockTables(self.block_tables, in_flight)
        self.cascade = CascadePolicy(self)
        is_on = optimisations.PROMPT_GRAPHS not in turned_off()
        if is_on and MixedGraphs.can_hold(self) and has_graphs_of_both_kinds(self):
            self.cudagraph_manager.breakable_cg_runner = MixedGraphs(self)
        self.fast_step = None
        if self.is_pooling_model:
            self._engine_cause = "a pooling model"
        elif work := unclaimed_work(self):
            logger.info_once("Steps take vLLM's slower path, because of %s", work)
            self._engine_cause = work
        else:
            self.fast_step = FastStep(self)

    def leave_out_unsampled_rows(self, batch: InputBatch) -> None:
        """Give this step's last MLP only the tokens that are sampled, if it may and that pays.

        With a fast step, all of the runner's per-step work is known. A graph would keep the rows.
        """
        if self.last_layer is None or self.fast_step is None:
            return
        in_graphs = self.compilation_config.max_cudagraph_capture_size or 0
        is_long = batch.num_tokens > max(in_graphs, _FEW_TOKENS, 2 * batch.num_reqs)
        if is_long and reads_only_sampled_rows(self, batch):
            self.last_layer.rows = batch.logits_indices

    def prepare_attn(self, input_batch: InputBatch) -> tuple[tuple[torch.Tensor, ...], Any]:
        verify_padded_prompts(input_batch)
        self.leave_out_unsampled_rows(input_batch)
        if isinstance(self.block_tables, TritonBlockTables):
            self.cascade.tell_builders(input_batch)
            return self.block_tables.prepare(input_batch)
        return super().prepare_attn(input_batch)

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._execute(scheduler_output, *args, **kwargs)
        finally:
            if self.last_layer is not None:
                self.last_layer.rows = None

    def _execute(self, step: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._step_cause = self._engine_cause
        self._step_tokens = step.total_num_scheduled_tokens
        if self.fast_step is not None and self.is_warm and not kwargs.get("dummy_run"):
            cause = self.fast_step.obstacle(step)
            if cause is None:
                self.fast_step.start(step)
            self._step_cause = cause  # After a failure, vLLM's `sample_tokens` lets its error show.
            if cause is None:
                return None
        output = super().execute_model(step, *args, **kwargs)
        if self.supports_mm_inputs:
            forget_image_features(self)
        return output

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        if self.fast_step is not None and self._step_cause is None:
            return self.fast_step.finish(grammar_output)
        return self._labelled(super().sample_tokens(grammar_output))

    def pool(self) -> Any:
        return self._labelled(super().pool())

    def _labelled(self, output: Any) -> Any:
        """Say in the output of a step on vLLM's path why it went there."""
        is_pending = isinstance(output, AsyncModelRunnerOutput)
        result = output.model_runner_output if is_pending else output
        if result is not None and result.req_ids:  # vLLM shares the one without requests.
            stats = result.cudagraph_stats or graph_stats(self._step_tokens)
            result.cudagraph_stats = with_path(stats, self._step_cause)
        return output

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        used: int = super().capture_model(profile_only=profile_only)
        if self.fast_step is not None and (sizes := full_graph_sizes(self)):
            free = torch.accelerator.get_memory_info()[0]
            self.fast_step.graphs.capture(sizes, self.cudagraph_manager.pool)
            torch.accelerator.empty_cache()
            used += max(free - torch.accelerator.get_memory_info()[0], 0)
        if profile_only:
            self.fast_step = None  # Its graphs point into a cache that is about to be freed.
        return used

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run the kernels that vLLM's dummy steps miss: long prompts, split keys, the fast step."""
        ours = PagedMetadataBuilder, RecurrentMetadataBuilder
        every = *metadata_builders(self), *draft_model_builders(self)
        builders = [each for each in every if isinstance(each, ours)]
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
            # All of the model has now run, but with LoRA not its kernels for no adapter.
            if self.has_fused_layers and self.lora_config is None:
                warm_up_one_graph_only(self)

    def shutdown(self) -> None:
        self.fast_step = None
        super().shutdown()
