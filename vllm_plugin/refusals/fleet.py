"""What is refused of the features that tie an engine to trainers, host memory and other engines."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_plugin.compat.releases import is_older_than

_Refusals = Iterator[tuple[str, str]]
# These load a checkpoint's tensors. The others write in the layouts of vLLM's own kernels.
_WEIGHT_BACKENDS = {"nccl": ("cuda",), "ipc": ("cuda",), "inproc": None}  # and their device types


def _flags_given(config: VllmConfig) -> list[str]:
    flags = {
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
    if config.aux_output_config.object_key_prefix is not None:
        yield "object_key_prefix in --aux-output-config", "Drop it to get routed experts inline"


def unsupported_in_fleet(config: VllmConfig) -> _Refusals:
    if is_older_than("0.36.0"):
        for flag in _flags_given(config):
            yield f"{flag} before vLLM 0.36", "Install vLLM 0.36"
    else:
        yield from _unsupported_for_trainers(config)
