"""What is refused of the features that tie an engine to trainers, host memory and other engines."""

from collections.abc import Iterator

import torch
from vllm import envs
from vllm.config import VllmConfig

from vllm_plugin.compat import sleep
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.compat.views import is_staged
from vllm_plugin.fusions.switch import UNFUSED, is_switched_off
from vllm_plugin.refusals.connectors import unsupported_in_connector
from vllm_plugin.refusals.flags import DROP

_Refusals = Iterator[tuple[str, str]]
# These load a checkpoint's tensors. The others write in the layouts of vLLM's own kernels.
_WEIGHT_BACKENDS = {"nccl": ("cuda",), "ipc": ("cuda",), "inproc": None}  # and their device types


def _flags_given(config: VllmConfig) -> list[str]:
    flags = {
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "--kv-transfer-config": config.kv_transfer_config,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--weight-transfer-config": config.weight_transfer_config,
        "--enable-return-routed-experts": config.aux_output_config.enabled,
    }
    return [flag for flag, value in flags.items() if value]


def _unsupported_for_trainers(config: VllmConfig) -> _Refusals:
    if transfer := config.weight_transfer_config:
        device = config.device_config.device_type
        served = [name for name, only in _WEIGHT_BACKENDS.items() if not only or device in only]
        if transfer.backend not in served:
            what = f"the backend {transfer.backend} in --weight-transfer-config on {device}"
            yield what, f"Pass one of {', '.join(served)}"
    if not is_older_than("0.36.0") and config.aux_output_config.object_key_prefix is not None:
        yield "object_key_prefix in --aux-output-config", "Drop it to get routed experts inline"


def _unsupported_in_sleep(config: VllmConfig) -> _Refusals:
    model, device = config.model_config, config.device_config.device_type
    if model.sleep_mode_backend not in ("cumem", sleep.BACKEND):  # The first is the default.
        yield f"--sleep-mode-backend {model.sleep_mode_backend}", DROP
    if model.enable_sleep_mode and device not in ("cuda", "cpu"):
        yield f"--enable-sleep-mode on {device}", DROP


def _unsupported_in_weight_offloading(config: VllmConfig) -> _Refusals:
    """Kernels read offloaded weights where vLLM has put them, so nothing may move them again."""
    offload, model = config.offload_config, config.model_config
    if not offload.uva.cpu_offload_gb:
        return
    if is_staged(device := torch.device(config.device_config.device_type)):
        yield f"--cpu-offload-gb on {device}, whose kernels cannot read host memory", DROP
    if model.quantization:
        yield "--cpu-offload-gb with quantised weights", "Serve an unquantised checkpoint"
    if model.enable_sleep_mode:
        yield "--cpu-offload-gb with --enable-sleep-mode", "Drop one of them"
    if envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA or envs.VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY:
        yield "--cpu-offload-gb without UVA", "Unset the VLLM_WEIGHT_OFFLOADING_DISABLE_ variables"
    joins = model.is_hybrid or vars(model.hf_text_config).get("shared_expert_intermediate_size")
    if joins and not is_switched_off(config):
        yield (
            "--cpu-offload-gb with fused linear attention or a fused gated shared expert",
            f"Pass {UNFUSED}",
        )


def unsupported_in_fleet(config: VllmConfig) -> _Refusals:
    yield from _unsupported_in_sleep(config)
    if is_older_than("0.36.0"):
        for flag in _flags_given(config):
            yield f"{flag} before vLLM 0.36", "Install vLLM 0.36"
    else:
        yield from _unsupported_for_trainers(config)
        yield from _unsupported_in_weight_offloading(config)
        yield from unsupported_in_connector(config)
