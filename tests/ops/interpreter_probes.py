"""Prints which of the interpreter's faults are present. `repaired` imports the ops first."""

import sys

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

triton.knobs.runtime.interpret = True  # after Triton's import, as when vLLM got there first
exp = tl.exp


@triton.jit
def add(x_ptr):
    tl.store(x_ptr, tl.load(x_ptr) + tl.load(x_ptr + 1))


@triton.jit
def downcast(x_ptr, out_ptr):
    tl.store(out_ptr, tl.load(x_ptr).to(tl.bfloat16))


@triton.jit
def count(x_ptr):
    for i in range(3):
        tl.store(x_ptr, i.to(tl.float32))


@triton.jit
def total(x_ptr):
    tl.store(x_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 2))))


@triton.jit
def through_an_alias(x_ptr):
    tl.store(x_ptr, exp(tl.load(x_ptr)))


@triton.jit
def through_libdevice(x_ptr):
    tl.store(x_ptr, libdevice.exp(tl.load(x_ptr)))


@triton.jit
def under_a_scalar_mask(x_ptr):
    index = tl.arange(0, 2)
    tl.store(x_ptr + index, 2.0, (index < 1) & (tl.load(x_ptr) > 0))


@triton.jit
def fill(x_ptr, VALUE: tl.constexpr = 1):
    tl.store(x_ptr, VALUE)


def tuned_fill():
    return triton.autotune([triton.Config({"VALUE": value}) for value in (3, 4)], key=[])(fill)


def gives(expected, kernel, *tensors, grid=(1,)):
    try:
        kernel[grid](*tensors)
    except (triton.TritonError, RuntimeError, AttributeError):
        return False
    return tensors[-1][0].item() == expected


if __name__ == "__main__":
    if sys.argv[1] == "repaired":
        import vllm_plugin.ops  # noqa: F401
    bf16 = torch.tensor([1.5, 2.0], dtype=torch.bfloat16)
    works = {
        "bf16_sum": gives(3.5, add, bf16.clone()),
        "bf16_rounding": gives(1 + 2**-7, downcast, torch.tensor([1 + 0.75 * 2**-7]), bf16.clone()),
        "scalar_mask": gives(2, under_a_scalar_mask, torch.ones(2)),
        "loop_variable": gives(2, count, torch.zeros(1)),
        "late_switch": gives(2, total, torch.ones(2)),
        "alias": gives(1, through_an_alias, torch.zeros(1)),
        "autotuning": gives(3, tuned_fill(), torch.zeros(1)),
        "grid": gives(1, fill, torch.zeros(1), grid=lambda named: (named["x_ptr"].nelement(),)),
        "libdevice": gives(1, through_libdevice, torch.zeros(1)),
    }
    print(*(name for name, right in works.items() if not right))
