"""The paged attention backend: what it supports, and the classes that do the work."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.ops.shapes import BLOCK_SIZE_MULTIPLE, FLOAT_DTYPES, MAX_HEAD_SIZE


class PagedAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", *FP8_CACHES]
    # A separate cache write can stay in a piecewise CUDA graph, or fuse into an earlier kernel.
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # It must be a member of AttentionBackendEnum.

    @staticmethod
    def get_impl_cls() -> type[PagedAttentionImpl]:
        return PagedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[PagedMetadataBuilder]:
        return PagedMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        return [MultipleOf(BLOCK_SIZE_MULTIPLE)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)

    @classmethod
    def supports_non_causal(cls) -> bool:
        """Allow it for DFlash's block of drafts. Diffusion models need more than that."""
        config = get_current_vllm_config_or_none()
        speculation = config and config.speculative_config
        return bool(speculation and speculation.method == "dflash")

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def refuse_unsupported(cls, layer: AttentionSelectorConfig) -> None:
        """Raise UnsupportedError if the layer needs a feature that this backend lacks.

        It uses vLLM's validation, which knows every feature that a layer can ask for, new ones too.
        """
        reasons = cls.validate_configuration(device_capability=None, **layer._asdict())
        if not reasons:
            return
        way_out = "Serve another model"
        if not cls.supports_head_size(layer.head_size):
            way_out = f"Its heads are {layer.head_size} wide; serve one of at most {MAX_HEAD_SIZE}"
        raise UnsupportedError(
            f"vllm-triton-platform cannot run this model's attention: {'; '.join(reasons)}. "
            f"{way_out}, or {USE_STOCK}."
        )
