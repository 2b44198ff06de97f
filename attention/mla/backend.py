"""The MLA backend."""

from typing import Any

from vllm_plugin.attention.backend import PagedAttentionBackend
from vllm_plugin.attention.mla.layer import MLAImpl
from vllm_plugin.attention.mla.metadata import MLAMetadataBuilder
from vllm_plugin.ops.shapes import MAX_HEAD_SIZE, MAX_REST_SIZE


class NoPrefillBackend:
    """A placeholder for the prefill backend that vLLM's MLA layer builds. Ours runs prefill too."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return PagedAttentionBackend.get_name()


class MLABackend(PagedAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return MLAImpl

    @staticmethod
    def get_builder_cls() -> type[MLAMetadataBuilder]:
        return MLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE + MAX_REST_SIZE

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False
