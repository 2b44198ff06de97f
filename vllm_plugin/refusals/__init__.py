"""Engine settings that the plugin cannot serve. Each is refused before any weight is loaded.

What only a layer can tell, such as its kind of attention, the attention backend refuses.
"""

from typing import NoReturn

import torch
from vllm.config import CompilationConfig, VllmConfig

from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.refusals.attention import unsupported_in_attention
from vllm_plugin.refusals.engine import unsupported_in_lora, unsupported_in_speculation
from vllm_plugin.refusals.flags import unsupported_in_flags
from vllm_plugin.refusals.formats import METHODS, refuse_quantisation
from vllm_plugin.refusals.model import unsupported_in_model, unsupported_with_model
from vllm_plugin.refusals.quantisation import unsupported_in_quantisation

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _refuse(what: str, way_out: str) -> NoReturn:
    raise UnsupportedError(
        f"vllm-triton-platform does not support {what}. {way_out}, or {USE_STOCK}."
    )


def refuse_dtype(dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        _refuse(f"the dtype {dtype}", "Pass --dtype bfloat16, float16 or float32")


def refuse_quantisation_method(method: str) -> None:
    if method not in METHODS:
        refuse_quantisation(f"{method} quantisation")


def refuse_compiler(compilation: CompilationConfig) -> None:
    if compilation.mode:
        _refuse("torch.compile", "Drop `mode` from --compilation-config (CUDA graphs stay on)")


def refuse_flag(flag: str) -> NoReturn:
    _refuse(flag, "Drop the flag")


def refuse_unsupported(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    refuse_dtype(config.model_config.dtype)
    refuse_compiler(config.compilation_config)
    for what, way_out in (
        *unsupported_in_model(config.model_config),
        *unsupported_with_model(config),
        *unsupported_in_attention(config),
        *unsupported_in_flags(config),
        *unsupported_in_lora(config),
        *unsupported_in_quantisation(config),
        *unsupported_in_speculation(config),
    ):
        _refuse(what, way_out)
