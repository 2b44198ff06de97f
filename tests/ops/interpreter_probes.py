"""Prints which of the interpreter's faults are present. `repaired` imports the ops first."""

import sys

import torch
import triton
import triton.language as tl

triton.knobs.runtime.interpret = True  # after Triton's import, as when vLLM got there first


@triton.jit
def add(x_ptr):
    tl.store(x_ptr, tl.load(x_ptr) + tl.load(x_ptr + 1))


@triton.jit
def narrow(x_ptr, out_ptr):
    tl.store(out_ptr, tl.load(x_ptr).to(tl.bfloat16))


@triton.jit
def count(x_ptr):
    for i in range(3):
        tl.store(x_ptr, i.to(tl.float32))


@triton.jit
def total(x_ptr):
    tl.store(x_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 2))))


def gives(expected, kernel, *tensors):
    try:
        kernel[(1,)](*tensors)
    except triton.TritonError:
        return False
    return tensors[-1][0].item() == expected


if __name__ == "__main__":
    if sys.argv[1] == "repaired":
        import vllm_plugin.ops  # noqa: F401
    bf16 = torch.tensor([1.5, 2.0], dtype=torch.bfloat16)
    works = {
        "bf16_sum": gives(3.5, add, bf16.clone()),
        "bf16_rounding": gives(1 + 2**-7, narrow, torch.tensor([1 + 0.75 * 2**-7]), bf16.clone()),
        "loop_variable": gives(2, count, torch.zeros(1)),
        "late_switch": gives(2, total, torch.ones(2)),
    }
    print(*(name for name, right in works.items() if not right))
