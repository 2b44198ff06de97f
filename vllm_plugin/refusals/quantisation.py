"""Settings that the plugin cannot serve with quantised or sharded weights."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import VllmConfig


def unsupported_in_quantisation(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model, speculation = config.model_config, config.speculative_config
    is_stored = model.model_arch_config.quantization_config is not None
    draft = speculation.draft_model_config if speculation else None
    if draft is not None and draft is not model and draft.quantization and not is_stored:
        yield "a quantised drafter for an unquantised checkpoint", "Serve a quantised checkpoint"
    if model.quantization is not None and envs.VLLM_RELOAD_MODE == "direct":
        yield "VLLM_RELOAD_MODE=direct with quantised weights", "Unset it to reload layer by layer"
    is_sharded = config.load_config.load_format == "sharded_state"
    if (
        is_sharded
        and draft is not None
        and draft is not model
        and not speculation.draft_load_config
    ):
        yield "--load-format sharded_state with a drafter's weights", "Serve the checkpoint itself"
    if is_sharded and model.quantization is not None:
        # Such a state has the layout of the saving engine's kernels, and does not say which.
        yield "--load-format sharded_state with quantised weights", "Serve the checkpoint itself"
