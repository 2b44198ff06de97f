"""Ending the steps that were launched ahead, before an engine empties its caches.

Such a step would hold blocks for a connector, fail on its routed experts, or lose its tokens. vLLM
ends them only as an engine in a process of its own pauses.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import InprocClient


def _end_steps(client: InprocClient) -> deque[EngineCoreOutputs]:
    """Schedule no more tokens meanwhile, and return the outputs that have any."""
    engine, outputs = client.engine_core, []
    scheduler = engine.scheduler
    state = scheduler.pause_state
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    try:
        while engine.batch_queue or scheduler.finished_req_ids:
            outputs.append(client.get_output())
    finally:
        scheduler.set_pause_state(state)
    return deque(each for each in outputs if each.outputs)


def end_steps_first(
    call: Callable[..., Any], client: InprocClient, *args: Any, **kwargs: Any
) -> Any:
    """The caller's next steps get the outputs of those that end here."""

    def hand_on() -> EngineCoreOutputs:
        if len(held) == 1:
            del client.get_output
        return held.popleft()

    has_held_outputs = "get_output" in vars(client)  # Then no step has run since they ended.
    if not has_held_outputs and (held := _end_steps(client)):
        client.get_output = hand_on
    return call(client, *args, **kwargs)


async def reset_in_a_pause(
    reset: Callable[..., Awaitable[bool]],
    llm: AsyncLLM,
    reset_running_requests: bool = False,
    reset_connector: bool = False,
) -> bool:
    if not reset_running_requests or await llm.is_paused():
        return await reset(llm, reset_running_requests, reset_connector)
    await llm.pause_generation(mode="keep", clear_cache=False)
    try:
        return await reset(llm, reset_running_requests, reset_connector)
    finally:
        await llm.resume_generation()
