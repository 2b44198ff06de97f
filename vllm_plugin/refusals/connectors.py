"""KV connectors. Those that are served move blocks between steps, and never within a layer."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch
from vllm.config import KVTransferConfig, VllmConfig

from vllm_plugin.compat.kv_transfer import NIXL, OFFLOADING, connector_of
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.refusals.recurrent import KIMI_LINEAR, MAMBA2_MODELS

_Refusals = Iterator[tuple[str, str]]
_FLAG = "--kv-transfer-config"
_HOST_MEMORY = "CPUOffloadingSpec"  # The others add disks and peers.
_WHEN_COMPUTED = "on_compute"
_LMCACHE = "LMCacheConnectorV1", "LMCacheMPConnector"


def _unsupported_in_settings(transfer: KVTransferConfig, device: str) -> _Refusals:
    if transfer.kv_connector_module_path:
        yield f"kv_connector_module_path in {_FLAG}", "Drop it"
    if transfer.kv_connector in NIXL and transfer.kv_buffer_device != device:
        yield f"the kv_buffer_device {transfer.kv_buffer_device} in {_FLAG}", "Drop it"
    if not is_older_than("0.36.0") and transfer.enable_kv_checksum:
        yield f"enable_kv_checksum in {_FLAG}", "Drop it"
    if (spec := transfer.get_from_extra_config("spec_name", _HOST_MEMORY)) != _HOST_MEMORY:
        yield f"spec_name={spec} in {_FLAG}", "Drop it"


def _unsupported_beside(name: str, config: VllmConfig) -> Iterator[str]:
    """Name the features that have never been shown to give right answers with this connector."""
    model, parallel = config.model_config, config.parallel_config
    features = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "experts over data-parallel ranks": parallel.data_parallel_size > 1 and model.is_moe,
        "Mamba2's or Kimi Linear's layers": model.architecture in (*MAMBA2_MODELS, KIMI_LINEAR),
        "a pooling model": model.runner_type == "pooling",
        "cross-attention": model.is_encoder_decoder,
    }
    if name in NIXL:
        features |= {
            "images or audio, which --language-model-only drops": model.supports_multimodal_inputs,
            "--enable-sleep-mode": model.enable_sleep_mode,
            "--enable-extensible-kv-cache": config.cache_config.enable_extensible_kv_cache,
        }
    elif (transfer := config.kv_transfer_config) and model.enable_sleep_mode:
        # The blocks of a request that the sleep preempts could be read once their memory is gone.
        trigger = transfer.get_from_extra_config("store_trigger", _WHEN_COMPUTED)
        features[f"store_trigger={trigger} and --enable-sleep-mode"] = trigger != _WHEN_COMPUTED
    return (feature for feature, is_on in features.items() if is_on)


def _other_connector(name: str, config: VllmConfig) -> tuple[str, str]:
    if name in _LMCACHE:
        cause = "since no LMCache up to 0.5.7 works with vLLM 0.36"
        return f"{name}, {cause}", "Pass --kv-offloading-size with vLLM's own backend"
    if config.cache_config.kv_offloading_size is not None:
        return "VLLM_USE_SIMPLE_KV_OFFLOAD=1", "Unset it"
    return f"{name} in {_FLAG}", f"Pass {OFFLOADING} or {NIXL[0]}"


def unsupported_in_connector(config: VllmConfig) -> _Refusals:
    if (name := connector_of(config)) is None:
        return
    if name not in (OFFLOADING, *NIXL):
        yield _other_connector(name, config)
        return
    device = config.device_config.device_type
    if device not in ("cuda", "cpu") or (device == "cuda" and torch.version.hip):
        yield f"{name} on other than NVIDIA's GPUs", "Drop the connector"
    if name in NIXL and find_spec("nixl") is None:
        yield f"{name} without its library", "Install vllm-triton-platform[nixl]"
    if (transfer := config.kv_transfer_config) is not None:
        yield from _unsupported_in_settings(transfer, device)
        if transfer.kv_connector not in (None, name):  # vLLM would silently replace it.
            yield f"--kv-offloading-size with {transfer.kv_connector}", "Drop one of them"
    for feature in _unsupported_beside(name, config):
        yield f"{name} with {feature}", "Drop one of them"
