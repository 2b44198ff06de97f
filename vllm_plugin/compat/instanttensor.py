"""What lets vLLM's InstantTensor reader run on this platform."""

from typing import Any


class OnAnNvidiaGpu:
    """The current platform, for the one module in which `is_cuda` asks only about the device."""

    def is_cuda(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        from vllm.platforms import current_platform

        return getattr(current_platform, name)
