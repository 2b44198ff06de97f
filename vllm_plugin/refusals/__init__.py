"""Engine settings that the plugin cannot serve. Each is refused before any weight is loaded.

What only a layer can tell, such as its kind of attention, the attention backend refuses.
"""

from collections.abc import Iterator
from typing import NoReturn

import torch
from vllm.config import VllmConfig

from vllm_plugin.errors import RefusedError
from vllm_plugin.refusals.attention import unsupported_in_attention
from vllm_plugin.refusals.engine import unsupported_in_lora, unsupported_in_speculation
from vllm_plugin.refusals.flags import DROP, unsupported_in_flags
from vllm_plugin.refusals.fleet import unsupported_in_fleet
from vllm_plugin.refusals.formats import METHODS, refuse_quantisation
from vllm_plugin.refusals.model import unsupported_in_model, unsupported_with_model
from vllm_plugin.refusals.quantisation import unsupported_in_quantisation

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _unsupported_in_dtype(dtype: torch.dtype) -> Iterator[tuple[str, str]]:
    if dtype not in _DTYPES:
        yield f"the dtype {dtype}", "Pass --dtype bfloat16, float16 or float32"


def refuse_dtype(dtype: torch.dtype) -> None:
    if refusals := list(_unsupported_in_dtype(dtype)):
        raise RefusedError(refusals)


def refuse_quantisation_method(method: str) -> None:
    if method not in METHODS:
        refuse_quantisation(f"{method} quantisation")


def refuse_flag(flag: str) -> NoReturn:
    raise RefusedError([(flag, DROP)])


def refuse_unsupported(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    if refusals := [
        *_unsupported_in_dtype(config.model_config.dtype),
        *unsupported_in_model(config.model_config),
        *unsupported_with_model(config),
        *unsupported_in_attention(config),
        *unsupported_in_flags(config),
        *unsupported_in_fleet(config),
        *unsupported_in_lora(config),
        *unsupported_in_quantisation(config),
        *unsupported_in_speculation(config),
    ]:
        raise RefusedError(refusals)
