"""Engine features that the plugin cannot serve."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_plugin.compat import dflash
from vllm_plugin.refusals.adapters import unsupported_with_adapted_experts

_DRAFTERS = ("ngram", "ngram_gpu", "eagle3", "mtp", "dflash", "draft_model")
_OTHER_DRAFTER = "Pass another drafter"


def unsupported_in_lora(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model = config.model_config
    if config.lora_config is None:
        return
    if model.use_mla:
        yield "--enable-lora on a model with MLA", "Merge the adapter into the weights"
    elif model.is_moe and config.lora_config.target_modules is None:  # The worker sees the rest.
        yield from unsupported_with_adapted_experts(config, are_quantised=bool(model.quantization))


def unsupported_in_speculation(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if not (speculation := config.speculative_config):
        return
    method, drafter = speculation.method, speculation.draft_model_config
    if method not in _DRAFTERS:
        yield f"speculation by {method}", f"Pass one of {', '.join(_DRAFTERS)}"
    elif method == "dflash":
        yield from _unsupported_in_dflash(config)
    elif method == "draft_model":
        obstacles = {
            "linear attention or state-space layers": drafter.is_hybrid
            or drafter.is_attention_free,
            "experts, beside a model without": drafter.is_moe and not config.model_config.is_moe,
            "a config that vLLM takes for an MTP drafter's": "MTP" in drafter.architecture,
        }
        for what in (what for what, is_there in obstacles.items() if is_there):
            yield f"a draft model with {what}", _OTHER_DRAFTER


def _unsupported_in_dflash(config: VllmConfig) -> Iterator[tuple[str, str]]:
    speculation = config.speculative_config
    if (name := speculation.draft_model_config.architecture) != dflash.ARCHITECTURE:
        yield f"the drafter {name}", f"Pass a {dflash.ARCHITECTURE}"
        return
    kinds = dflash.kinds_of_attention(speculation)
    if (True, False) in kinds:
        yield "a DFlash drafter with a sliding window that is not causal", _OTHER_DRAFTER
    if len({causal for _, causal in kinds}) == 1:
        return
    # vLLM gives a KV-cache group one kind of attention, and both of these make one group of all.
    mixed = "a DFlash drafter of which only some layers are causal"
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        yield f"{mixed}, with --disable-hybrid-kv-cache-manager", "Drop the flag"
    elif config.model_config.attention_chunk_size:
        yield f"{mixed}, beside chunked local attention", _OTHER_DRAFTER
