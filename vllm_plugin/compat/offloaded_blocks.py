"""What vLLM's engine leaves undone for KV blocks that it has offloaded to host memory."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from vllm.v1.engine.core import EngineCore

from vllm_plugin.compat.kv_transfer import OFFLOADING, connector_of

_NEW_WEIGHTS = "reload_weights", "finish_weight_update"  # the workers' methods
# Their device cache may hold blocks from older weights, which a request would offload again.
_updated: WeakSet[EngineCore] = WeakSet()


def forget_after_new_weights(
    call_workers: Callable[..., Any], engine: EngineCore, method: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return call_workers(engine, method, *args, **kwargs)
    finally:  # An update that fails may have changed some layers.
        if method in _NEW_WEIGHTS and connector_of(engine.vllm_config) == OFFLOADING:
            engine.scheduler.reset_connector_cache()
            _updated.add(engine)


def reset_prefix_cache(
    reset: Callable[..., bool],
    engine: EngineCore,
    reset_running_requests: bool = False,
    reset_connector: bool = False,
) -> bool:
    if is_empty := reset(engine, reset_running_requests, reset_connector or engine in _updated):
        _updated.discard(engine)
    return is_empty
