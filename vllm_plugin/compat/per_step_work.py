"""Everything that acts in a step of vLLM's runner. A stage must claim each piece."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.compat.runner import has_plain_block_tables, metadata_builders
from vllm_plugin.compat.step_limits import config_limits


class Work(NamedTuple):
    name: str  # as the start-up line gives it
    component: Any  # the object that does the work, or True where the runner itself does


def per_step_work(runner: GPUModelRunner) -> Iterator[Work]:
    """Yield the work of a runner that generates, causes before their consequences.

    This list is complete for the tested releases. On another, `check-upstream` tells whether vLLM's
    step has changed, and a change is itself work that no stage claims.
    """
    yield from (Work(limit.cause, True) for limit in config_limits(runner.vllm_config))
    yield Work("a model with state of its own", state := runner.model_state)
    if isinstance(state, DefaultModelState) and state.rope_state:
        yield Work("positions of several dimensions", state.rope_state)
    yield Work("the sampler's settings", runner.sampler)
    for processor in runner.sampler.logits_processors if runner.sampler else ():
        yield Work(f"the logits processor {type(processor).__name__}", processor)
    if runner.speculator is not None:
        yield Work("the way that drafts are verified", runner.rejection_sampler)
        yield Work("the kind of drafter", runner.speculator)
    tables = runner.block_tables
    is_odd = type(tables) is BlockTables and not has_plain_block_tables(runner)
    yield Work("the kind of KV cache", is_odd or tables)
    yield from (Work("the kind of attention", builder) for builder in metadata_builders(runner))
