"""Flags that only pick one of stock vLLM's kernels. They are dropped, and the plugin's run."""

import copy
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_plugin.refusals.flags import IR_PROVIDERS
from vllm_plugin.refusals.idle_flags import defaults_of_changed, flag_of

# Each argument that picks kernels, with its values that name what runs here anyway.
CHOICES: dict[str, tuple[str, ...]] = {
    "attention_backend": ("CUSTOM",),
    "mm_encoder_attn_backend": ("TORCH_SDPA",),
    "moe_backend": ("triton",),
    "linear_backend": ("triton",),
    "all2all_backend": ("allgather_reducescatter",),
    "gdn_prefill_backend": ("triton",),
    "kda_prefill_backend": ("triton",),
    "kda_decode_backend": ("triton",),
    "mamba_backend": ("triton",),
    "mamba_prefill_backend": ("triton",),
    "mamba_ssu_algorithm": (),
    "ir_op_priority": IR_PROVIDERS,
    "enable_flashinfer_autotune": (),
    "monokernel": (),
}
# The same for the keys of the arguments that take JSON.
_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "attention_config": {
        "backend": ("CUSTOM",),
        "backend_per_kind": ("CUSTOM",),
        "mla_prefill_backend": (),
    },
    "kernel_config": CHOICES,
    "speculative_config": CHOICES | {"draft_lm_head_quantization": ()},
    "additional_config": CHOICES,
}


def _names(value: Any) -> Iterator[str]:
    """Yield the kernels that a value names. A switch that is on is "true"."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _names(each)
    elif value is True:
        yield "true"
    elif isinstance(value, (str, enum.Enum)):
        yield value.name if isinstance(value, enum.Enum) else value


def _foreign(value: Any, ours: tuple[str, ...]) -> str:
    known = {name.lower() for name in ("auto", *ours)}
    return ",".join(dict.fromkeys(name for name in _names(value) if name.lower() not in known))


def _drop_keys(arguments: EngineArgs, name: str, default: Any) -> Iterator[str]:
    given = copy.copy(getattr(arguments, name))  # The caller's own object stays as it is.
    settings = given if isinstance(given, dict) else vars(given)
    for key, ours in _KEYS[name].items():
        if kernels := _foreign(settings.get(key), ours):
            yield f"{flag_of(name)}.{key} {kernels}"
            if isinstance(given, dict):
                del settings[key]
            else:
                settings[key] = getattr(default, key)
            setattr(arguments, name, given)


def drop_kernel_choices(arguments: EngineArgs) -> list[str]:
    """Reset each argument that picks a kernel of stock's, and list them as flags.

    It comes before vLLM reads them, which would import those kernels or adjust other settings.
    """
    dropped: list[str] = []
    for name, default in defaults_of_changed(arguments).items():
        if name in _KEYS:
            dropped += _drop_keys(arguments, name, default)
        elif name in CHOICES and (kernels := _foreign(getattr(arguments, name), CHOICES[name])):
            dropped.append(f"{flag_of(name)} {kernels}".removesuffix(" true"))
            setattr(arguments, name, default)
    return dropped
