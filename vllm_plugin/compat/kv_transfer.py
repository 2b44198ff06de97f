"""Which KV connector an engine has, and what vLLM settles for it only on its built-in platforms."""

from typing import TYPE_CHECKING

from vllm import envs

from vllm_plugin.compat.releases import is_older_than

if TYPE_CHECKING:
    from vllm.config import VllmConfig

OFFLOADING = "OffloadingConnector"
NIXL = ("NixlConnector", "NixlPullConnector")


def connector_of(config: "VllmConfig") -> str | None:
    """Name it. vLLM turns --kv-offloading-size into one only after it has asked the platform."""
    cache = config.cache_config
    if cache.kv_offloading_size is None:
        return config.kv_transfer_config and config.kv_transfer_config.kv_connector
    if cache.kv_offloading_backend == "lmcache":
        return "LMCacheMPConnector"
    return "SimpleCPUOffloadConnector" if envs.VLLM_USE_SIMPLE_KV_OFFLOAD else OFFLOADING


def keep_cache_shareable(config: "VllmConfig") -> None:
    """Allocate the cache plainly for NIXL, which loses NVLink on an extensible one without IMEX."""
    if connector_of(config) in NIXL:
        config.cache_config.enable_extensible_kv_cache = False


def register_device_runtime() -> None:
    """The scheduler's process asks for it too."""
    if not is_older_than("0.36.0"):
        from vllm.platforms.interface import PlatformEnum
        from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

        module = "vllm_plugin.worker.kv_offload"
        DeviceRuntimeFactory.register(PlatformEnum.OOT, module, "TritonDeviceRuntime")
