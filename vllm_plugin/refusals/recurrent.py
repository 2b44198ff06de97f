"""Models with recurrent layers, and the settings that Mamba2's and Kimi Linear's cannot have."""

import math
from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from vllm_plugin.compat.releases import is_older_than

MAMBA2_MODELS = (
    "FalconH1ForCausalLM",
    "GraniteMoeHybridForCausalLM",
    "Mamba2ForCausalLM",
    "NemotronHForCausalLM",
)
KIMI_LINEAR = "KimiLinearForCausalLM"
_OTHER_MODEL = "Serve another model"
# Later Kimi models share the class, and turn on other layers with these.
_LATER_KIMI_SETTINGS = (
    *("q_lora_rank", "mla_use_output_gate", "dsa_config", "attn_res_block_size"),
    *("routed_expert_hidden_size", "use_full_rank_gate", "gate_lower_bound"),
)


def _unsupported_in_mamba2(config: VllmConfig) -> Iterator[tuple[str, str]]:
    name, settings = config.model_config.architecture, vars(config.model_config.hf_text_config)
    if tuple(settings.get("time_step_limit") or (0, math.inf)) != (0, math.inf):
        yield f"time_step_limit, which vLLM's {name} ignores", _OTHER_MODEL
    if settings.get("mamba_rms_norm") and settings.get("mamba_norm_before_gate"):
        yield f"mamba_norm_before_gate, which vLLM's {name} ignores", _OTHER_MODEL
    activation = settings.get("mamba_hidden_act", settings.get("hidden_act"))
    if activation not in ("silu", "swish"):
        yield f"Mamba2 layers with the activation {activation}", _OTHER_MODEL
    groups = settings.get("mamba_n_groups", settings.get("n_groups", 1))
    conv_bias = settings.get("mamba_conv_bias", settings.get("use_conv_bias"))
    projection_bias = settings.get("mamba_proj_bias", settings.get("use_bias"))
    # vLLM's loader for a group that ranks share needs the first bias, and cannot shard the second.
    if groups % config.parallel_config.tensor_parallel_size and (projection_bias or not conv_bias):
        yield "Mamba2 layers with these biases on more ranks than groups", "Serve it on one rank"
    for flag, key in ("--mamba-backend", "backend"), ("--mamba-prefill-backend", "prefill_backend"):
        backend = getattr(config.mamba_config, key, None)
        if backend is not None and backend.value != "triton":
            yield f"{flag} {backend.value}", "Drop the flag or pass triton"
    if (dtype := config.cache_config.mamba_ssm_cache_dtype) in ("int8", "fp8"):
        yield f"--mamba-ssm-cache-dtype {dtype}", "Pass float32, float16 or bfloat16"


def _unsupported_in_kimi_linear(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if is_older_than("0.36.0"):
        yield "Kimi Linear before vLLM 0.36", "Upgrade vLLM"
    settings = vars(config.model_config.hf_text_config)
    settings = settings | (settings.get("linear_attn_config") or {})
    for setting in _LATER_KIMI_SETTINGS:
        if settings.get(setting):
            yield f"Kimi Linear with {setting}", _OTHER_MODEL
    if envs.VLLM_MLA_DISABLE:
        yield "VLLM_MLA_DISABLE=1 with Kimi Linear", "Unset it"
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    if (backend := additional.get("kda_prefill_backend", "auto")) not in ("auto", "triton"):
        yield f"--kda-prefill-backend {backend}", "Drop the flag or pass triton"


def has_recurrent_layers(model: ModelConfig) -> bool:
    return bool(model.is_hybrid or model.is_attention_free)


def unsupported_with_mamba2_or_kimi(config: VllmConfig) -> Iterator[tuple[str, str]]:
    name = config.model_config.architecture
    if name == KIMI_LINEAR:
        yield from _unsupported_in_kimi_linear(config)
    elif name in MAMBA2_MODELS:
        yield from _unsupported_in_mamba2(config)
    else:
        return
    if config.model_config.quantization:
        yield f"quantised weights in {name}", "Serve an unquantised checkpoint"
    if config.speculative_config:
        yield f"speculation with {name}", "Drop --speculative-config"
    parallel = config.parallel_config
    for flag, size in (
        ("--data-parallel-size", parallel.data_parallel_size),
        ("--pipeline-parallel-size", parallel.pipeline_parallel_size),
    ):
        if size > 1:
            yield f"{flag} with {name}", "Pass --tensor-parallel-size instead"
