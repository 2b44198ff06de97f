"""The platform of a machine or an install that the plugin cannot run on."""

from typing import Any, NoReturn

from vllm.platforms.interface import Platform, PlatformEnum

from vllm_plugin import entry_points
from vllm_plugin.errors import USE_STOCK, UnsupportedError


def _refuse() -> NoReturn:
    failure = entry_points.failure
    if isinstance(failure, UnsupportedError):
        raise UnsupportedError(str(failure)) from None
    raise UnsupportedError(
        f"vllm-triton-platform failed to load: {failure!r}. Reinstall it, or {USE_STOCK}."
    ) from failure


class RefusedPlatform(Platform):
    """A platform that lets `vllm --help` and clients work, and stops any engine with the cause."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:
            _refuse()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.model_config is not None:
            _refuse()
