"""Flags that are accepted and do nothing here, so that the start can say so."""

import dataclasses
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

# They only adjust a feature or a kind of model that is refused.
OF_WHAT_IS_REFUSED = """
    sleep-mode-offload-cudagraph
    offload-num-in-group offload-prefetch-step offload-params dcp-comm-backend dcp-q-replicate
    dcp-kv-cache-interleave-size cp-kv-cache-interleave-size elastic-ep-max-dp-size eplb-config
    dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule fault-tolerance-config
    all2all-timeout-seconds replayssm-buffer-len
    mamba-cache-philox-rounds sparse-indexer-topk-backend swa-bounded-replay
    enable-hc-sp mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path
    mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-every-wrap lora-split-k-reduction
    disable-cascade-attn
""".split()  # noqa: SIM905
_OF_DEVICE_MEMORY = ("gpu-memory-utilization", "cpu-offload-gb", "cpu-offload-params")
_OF_GRAPHS = ("cudagraph-capture-sizes", "max-cudagraph-capture-size")

# The keys of these flags that are heeded, refused or dropped. Others tune a compiler or a backend.
_HEEDED_KEYS = {
    "attention_config": (
        *("backend", "backend_per_kind", "mla_prefill_backend", "hisparse_config"),
        "use_non_causal",
    ),
    "compilation_config": ("mode", "custom_ops"),
    "kernel_config": (
        *("ir_op_priority", "moe_backend", "linear_backend", "enable_jit_warmup"),
        "enable_flashinfer_autotune",
    ),
    "mamba_config": (),
}
_GRAPH_KEYS = (
    *("cudagraph_mode", "use_breakable_cudagraph", "cudagraph_specialize_lora"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    "max_decode_cudagraph_capture_tokens",
)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def defaults_of_changed(arguments: EngineArgs) -> dict[str, Any]:
    """Return the default of each argument that has another value."""
    defaults = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(arguments)
    }
    return {name: value for name, value in defaults.items() if getattr(arguments, name) != value}


def idle_flags(arguments: EngineArgs) -> list[str]:
    """List the given flags that do nothing, and such keys of the flags that take JSON."""
    on_host = current_platform.device_type == "cpu"
    has_graphs, idle = current_platform.support_static_graph_mode(), []
    lacking = *(_OF_DEVICE_MEMORY if on_host else ()), *(() if has_graphs else _OF_GRAPHS)
    idle_here = {f"--{flag}" for flag in (*OF_WHAT_IS_REFUSED, *lacking)}
    for name, default in defaults_of_changed(arguments).items():
        if flag_of(name) in idle_here:
            idle.append(flag_of(name))
        elif name in _HEEDED_KEYS:
            given, heeded = getattr(arguments, name), _HEEDED_KEYS[name] + _GRAPH_KEYS * has_graphs
            keys = [f.name for f in dataclasses.fields(given) if f.init and f.name not in heeded]
            changed = [key for key in keys if getattr(given, key) != getattr(default, key)]
            idle += [f"{key} in {flag_of(name)}" for key in changed]
    return idle


def lifted_limits(arguments: EngineArgs, config: VllmConfig) -> list[str]:
    """List the given limits on a step that the finished config does not keep."""
    return [
        flag_of(name)
        for name in ("long_prefill_token_threshold", "max_num_scheduled_tokens")
        if (given := getattr(arguments, name)) and given != getattr(config.scheduler_config, name)
    ]
