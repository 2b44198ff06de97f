"""A `sitecustomize` under which any call into `torch.cuda` fails.

Other libraries may still ask whether there is CUDA, and get the answer of a torch without it.
"""

import functools
import inspect
import sys

import torch

_QUESTIONS = {
    "is_available": False, "is_initialized": False, "device_count": 0, "_is_compiled": False,
    "_is_in_bad_fork": False, "manual_seed_all": None,
}  # fmt: skip


def _failing(name):
    def call(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        if name not in _QUESTIONS or caller.startswith("vllm_plugin"):
            raise AssertionError(f"{caller} called torch.cuda.{name}")
        return _QUESTIONS[name]

    return call


for _name, _value in list(vars(torch.cuda).items()):
    if not str(getattr(_value, "__module__", "")).startswith("torch.cuda"):
        continue
    if _name.endswith("Tensor"):  # old types, written in C
        continue
    if inspect.isclass(_value):
        _value.__new__ = _failing(_name)
    elif callable(_value):
        setattr(torch.cuda, _name, functools.wraps(_value)(_failing(_name)))
