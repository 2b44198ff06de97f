"""Everything that acts in a decode step of vLLM's runner. A stage must claim each piece."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.compat import optimisations
from vllm_plugin.compat.multimodal import has_unknown_modalities
from vllm_plugin.compat.runner import metadata_builders
from vllm_plugin.compat.untested import turned_off


class Work(NamedTuple):
    name: str  # as the start-up line gives it
    component: Any  # the object that does the work, or True where the runner itself does


def _optional_work(runner: GPUModelRunner) -> dict[str, Any]:
    """Map each feature to its component, which is None or False if the feature is off."""
    config, model, state = runner.vllm_config, runner.model_config, runner.model_state
    rope_state = state.rope_state if isinstance(state, DefaultModelState) else None
    return {
        "embeddings as input": runner.uses_inputs_embeds
        and (model.enable_prompt_embeds or has_unknown_modalities(model)),
        "positions of several dimensions": rope_state,
        "speculative decoding": config.speculative_config,
        "LoRA": config.lora_config,
        "pipeline parallelism": runner.use_pp,
        "data parallelism": config.parallel_config.data_parallel_size > 1,
        "a cache connector": config.kv_transfer_config or config.ec_transfer_config,
        "auxiliary outputs": config.aux_output_config.enabled,
        "--cudagraph-metrics": config.observability_config.cudagraph_metrics,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "counting NaN in logits": runner.sampler is not None and runner.sampler.compute_nans,
    }


def per_step_work(runner: GPUModelRunner) -> Iterator[Work]:
    """Yield the work of a runner that generates, causes before their consequences.

    This list is complete for the tested releases. On another, `check-upstream` tells whether vLLM's
    step has changed, and a change is itself work that no stage claims.
    """
    if optimisations.FAST_STEP in turned_off():
        yield Work("changes in this untested vLLM", True)
    yield Work("a model with state of its own", runner.model_state)
    yield from (Work(*each) for each in _optional_work(runner).items() if each[1])
    yield Work("the sampler's settings", runner.sampler)
    for processor in runner.sampler.logits_processors if runner.sampler else ():
        yield Work(f"the logits processor {type(processor).__name__}", processor)
    yield Work("the kind of KV cache", runner.block_tables)
    yield from (Work("the kind of attention", builder) for builder in metadata_builders(runner))
