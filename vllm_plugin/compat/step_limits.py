"""What keeps a whole engine off the fast step, as far as its config alone tells."""

from typing import NamedTuple

from vllm import envs
from vllm.config import CUDAGraphMode, SpeculativeConfig, VllmConfig

from vllm_plugin.compat import optimisations
from vllm_plugin.compat.multimodal import has_unknown_modalities
from vllm_plugin.compat.untested import turned_off


class Limit(NamedTuple):
    cause: str  # as the start-up line and the metrics give it
    way_up: str


def has_plain_verification(speculation: SpeculativeConfig) -> bool:
    """Tell whether the drafter takes its best tokens, and all of them get rejection sampling."""
    return (
        speculation.rejection_sample_method == "standard"
        and speculation.draft_sample_method == "greedy"
        and not speculation.enable_adaptive_verification
    )


def config_limits(config: VllmConfig) -> list[Limit]:
    """List the per-step work that this config turns on and no stage does."""
    model, parallel = config.model_config, config.parallel_config
    speculation = config.speculative_config
    has_replicas = parallel.data_parallel_size > 1 and model.is_moe
    limits = {
        Limit("changes in this untested vLLM", "Install a tested release of vLLM"): (
            optimisations.FAST_STEP in turned_off()
        ),
        Limit("embeddings as input", "Drop --enable-prompt-embeds"): model.enable_prompt_embeds,
        Limit("images or audio in this model", "Pass --language-model-only"): (
            model.supports_multimodal_inputs
            and has_unknown_modalities(model)
            and not model.is_encoder_decoder  # Its model state is the cause, and no flag helps.
        ),
        Limit("changes in this untested vLLM's drafters", "Install a tested release of vLLM"): (
            speculation and {optimisations.VERIFICATION, optimisations.DRAFTING} & turned_off()
        ),
        Limit(
            "the way that drafts are verified",
            "Keep the defaults for sampling and verifying drafts in --speculative-config",
        ): speculation and not has_plain_verification(speculation),
        Limit("drafts that are not verified", "Drop prefill_skip_draft_verification"): (
            getattr(speculation, "prefill_skip_draft_verification", False)  # from vLLM 0.36 on
        ),
        Limit("pipeline parallelism", "Use --tensor-parallel-size"): (
            parallel.pipeline_parallel_size > 1
        ),
        Limit("data parallelism", "Use --tensor-parallel-size"): has_replicas,
        Limit("an encoder cache's connector", "Drop it"): config.ec_transfer_config,
        Limit("--kv-sharing-fast-prefill", "Drop it"): config.cache_config.kv_sharing_fast_prefill,
        Limit("counting NaN in logits", "Unset VLLM_COMPUTE_NANS_IN_LOGITS"): (
            envs.VLLM_COMPUTE_NANS_IN_LOGITS
        ),
        Limit("processed log-probabilities", "Drop --logprobs-mode"): (
            model.logprobs_mode != "raw_logprobs"
        ),
        Limit("--use-fp64-gumbel", "Drop it"): model.use_fp64_gumbel,
        Limit("--return-sampling-mask", "Drop it"): model.return_sampling_mask,
        Limit("--enable-trace-replay", "Drop it"): model.enable_trace_replay,
        Limit("--watermark-config", "Drop it"): config.watermark_config,
        Limit("CUDA graphs that are only piecewise", "Drop -O1 and any cudagraph_mode"): (
            config.compilation_config.cudagraph_mode == CUDAGraphMode.PIECEWISE
        ),
    }
    return [limit for limit, applies in limits.items() if applies]
