"""KV connectors. Those that are served move whole blocks between steps, and never within a layer."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch
from vllm.config import KVTransferConfig, VllmConfig

from vllm_plugin.compat.kv_transfer import LMCACHE, NIXL, OFFLOADING, connector_of
from vllm_plugin.refusals.recurrent import KIMI_LINEAR, MAMBA2_MODELS

_Refusals = Iterator[tuple[str, str]]
_LIBRARIES = {OFFLOADING: None, LMCACHE: "lmcache", **dict.fromkeys(NIXL, "nixl")}
# Keys of kv_connector_extra_config, each with the one value that is served.
_FIXED_SETTINGS = {
    "spec_name": "CPUOffloadingSpec",
    "lmcache.mp.transfer_intermediate_tensors": False,
    "lmcache.mp.use_vmm_api": False,
}
_FLAG = "--kv-transfer-config"


def _unsupported_in_settings(transfer: KVTransferConfig, device: str) -> _Refusals:
    if transfer.kv_connector_module_path:
        yield f"kv_connector_module_path in {_FLAG}", "Drop it"
    if transfer.kv_connector in NIXL and transfer.kv_buffer_device != device:
        yield f"the kv_buffer_device {transfer.kv_buffer_device} in {_FLAG}", "Drop it"
    for key, served in _FIXED_SETTINGS.items():
        if (value := transfer.get_from_extra_config(key, served)) != served:
            yield f"{key}={value} in {_FLAG}", "Drop it"


def _unsupported_beside(name: str, config: VllmConfig) -> Iterator[str]:
    """Name the features that have never been shown to give right answers with this connector."""
    model = config.model_config
    features = {
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "Mamba2's or Kimi Linear's layers": model.architecture in (*MAMBA2_MODELS, KIMI_LINEAR),
        "a pooling model": model.runner_type == "pooling",
        "cross-attention": model.is_encoder_decoder,
        "--enable-sleep-mode": model.enable_sleep_mode and name != OFFLOADING,
        "--enable-extensible-kv-cache": (
            config.cache_config.enable_extensible_kv_cache and name != OFFLOADING
        ),
    }
    return (feature for feature, is_on in features.items() if is_on)


def unsupported_in_connector(config: VllmConfig) -> _Refusals:
    if (name := connector_of(config)) is None:
        return
    if name not in _LIBRARIES:
        if config.cache_config.kv_offloading_size is not None:
            yield "VLLM_USE_SIMPLE_KV_OFFLOAD=1", "Unset it"
        else:
            yield f"{name} in {_FLAG}", f"Pass {OFFLOADING}, {NIXL[0]} or {LMCACHE}"
        return
    device = config.device_config.device_type
    if device not in ("cuda", "cpu") or (device == "cuda" and torch.version.hip):
        yield f"{name} on other than NVIDIA's GPUs", "Drop the connector"
    if (library := _LIBRARIES[name]) and find_spec(library) is None:
        yield f"{name} without its library", f"Install vllm-triton-platform[{library}]"
    if config.kv_transfer_config is not None:
        yield from _unsupported_in_settings(config.kv_transfer_config, device)
    for feature in _unsupported_beside(name, config):
        yield f"{name} with {feature}", "Drop one of them"
