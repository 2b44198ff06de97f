"""The optimisations that have a path of vLLM's to fall back to, and the code that each bypasses.

On an untested vLLM, a change in that code turns the optimisation off. `check-upstream` reads this
table from the source, and follows each function or class into the helpers that it calls.
"""

FAST_STEP = "the fast step"
PINNED_BLOCK_TABLES = "pinned block tables"
SAMPLER = "the plugin's sampler"
VERIFICATION = "the plugin's verification of drafts"
DRAFTING = "drafts on the fast step"
PROMPT_GRAPHS = "one-graph prompt steps"
UNCOPIED_STATES = "recurrent states that move without a copy"

_GPU = "vllm.v1.worker.gpu"
_RUNNER = f"{_GPU}.model_runner.GPUModelRunner"
_DRAFTERS = f"{_GPU}.spec_decode"
_MODEL_STATE = f"{_GPU}.model_states.default.DefaultModelState"
_HYBRID_STATE = f"{_GPU}.model_states.mamba_hybrid.MambaHybridModelState"

BYPASSED = {
    FAST_STEP: (
        f"{_RUNNER}.execute_model",
        f"{_RUNNER}.sample_tokens",
        f"{_MODEL_STATE}.preprocess_state",
        f"{_MODEL_STATE}.prepare_inputs",
        f"{_MODEL_STATE}.prepare_attn",
        f"{_MODEL_STATE}.compute_sample_logits",
        f"{_MODEL_STATE}.postprocess_state",
        f"{_GPU}.attn_utils.build_attn_metadata",
        f"{_MODEL_STATE}.prepare_inputs_embeds",
        f"{_GPU}.mm.rope.RopeState",
        f"{_GPU}.states.RequestState",
        f"{_GPU}.async_utils.AsyncOutput",
        "vllm.distributed.aux_output_connector.worker.AuxOutputWorkerConnector.prepare_output",
        f"{_GPU}.cudagraph_utils.ModelCudaGraphManager.dispatch",
        f"{_GPU}.cudagraph_utils.ModelCudaGraphManager.run_fullgraph",
        f"{_GPU}.cudagraph_utils.ModelCudaGraphManager.capture",
        f"{_GPU}.block_table.BlockTables",
        f"{_GPU}.sample.sampler.Sampler",
        f"{_GPU}.sample.states.SamplingStates",
        f"{_GPU}.sample.logit_bias.LogitBiasState",
        f"{_GPU}.sample.penalties.PenaltiesState",
        f"{_GPU}.sample.bad_words.BadWordsState",
        f"{_GPU}.sample.thinking_budget.ThinkingBudgetState",
        f"{_GPU}.sample.prompt_logprob.PromptLogprobsWorker",
        f"{_GPU}.structured_outputs.StructuredOutputsWorker",
        f"{_GPU}.lora_utils.LoraState",
        "vllm.lora.model_manager.LoRAModelManager.set_adapter_mapping",
    ),
    PINNED_BLOCK_TABLES: (
        f"{_RUNNER}.prepare_attn",
        f"{_GPU}.block_table.BlockTables",
    ),
    UNCOPIED_STATES: (
        f"{_HYBRID_STATE}.add_request",
        f"{_HYBRID_STATE}.preprocess_state",
        f"{_HYBRID_STATE}.prepare_attn",
        f"{_HYBRID_STATE}.postprocess_state",
    ),
    SAMPLER: (
        f"{_GPU}.sample.sampler.Sampler",
        f"{_GPU}.sample.states.SamplingStates",
    ),
    DRAFTING: (
        f"{_DRAFTERS}.ngram.speculator.NgramGPUSpeculator.propose",
        f"{_DRAFTERS}.target_dependent_ar.speculator.TargetDependentARSpeculator.propose",
        f"{_DRAFTERS}.target_dependent_ar.speculator.TargetDependentARSpeculator._prefill",
        f"{_DRAFTERS}.target_dependent_ar.speculator.TargetDependentARSpeculator._decode",
        f"{_DRAFTERS}.mtp.speculator.MTPSpeculator",
        "vllm.model_executor.models.llama_eagle3.Eagle3LlamaForCausalLM.compute_logits",
        f"{_DRAFTERS}.standalone_ar.speculator.StandaloneARSpeculator.propose",
        f"{_DRAFTERS}.dflash.speculator.DFlashSpeculator.propose",
        f"{_DRAFTERS}.utils.DraftTokensHandler",
        f"{_HYBRID_STATE}.preprocess_state",
        f"{_HYBRID_STATE}.prepare_attn",
        f"{_HYBRID_STATE}.postprocess_state",
        f"{_GPU}.block_table.BlockTables",
    ),
    VERIFICATION: (
        f"{_DRAFTERS}.rejection_sampler.RejectionSampler",
        f"{_GPU}.sample.sampler.Sampler",
        f"{_GPU}.sample.states.SamplingStates",
    ),
    PROMPT_GRAPHS: (
        f"{_MODEL_STATE}.prepare_attn",
        f"{_GPU}.attn_utils.build_attn_metadata",
        f"{_GPU}.cudagraph_utils.ModelCudaGraphManager.init_breakable_cg_runner",
        f"{_GPU}.cudagraph_utils.ModelCudaGraphManager.run_pw_graph",
        f"{_GPU}.cudagraph_utils.ModelCudaGraphManager.capture",
        "vllm.compilation.breakable_cudagraph.BreakableCUDAGraphWrapper",
        "vllm.compilation.breakable_cudagraph.eager_break_during_capture",
    ),
}
