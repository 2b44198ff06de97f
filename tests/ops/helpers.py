from dataclasses import replace

import torch

from tests.support import DEVICE, ON_GPU
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.attention.samples import assert_attention_close, make_paged_batch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def far_apart(rows, *shape, dtype=torch.bfloat16):
    """Make random rows, the last starting beyond 2**31 elements. The gaps are never touched."""
    stride = 2**31 // (rows - 1) + 1024
    inner = torch.zeros(shape, device="meta")
    memory = torch.empty(stride * (rows - 1) + inner.numel(), dtype=dtype, device=DEVICE)
    view = memory.as_strided((rows, *shape), (stride, *inner.stride()))
    return view.copy_(randn(rows, *shape, dtype=dtype))


def batch_of(requests, **layer):
    return make_paged_batch(requests, device=DEVICE, **layer)


def assert_replays_give_the_bits_of_one_kernel_at_a_time(chain):
    """`chain` returns its result, and calls its argument between kernels."""
    expected, differences = chain(torch.cuda.synchronize), torch.zeros((), device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain(lambda: None)
    for _ in range(300):
        graph.replay()
        differences += (out != expected).any()
    assert differences == 0


def check_attention(batch, **options):
    """Run `paged_attention`, compare it with the reference, and return its output."""
    out = ops.paged_attention(*batch.tensors, **batch.bounds, scale=batch.scale, **options)
    options = {k: v for k, v in options.items() if k not in ("plan", "out", "k_scale", "v_scale")}
    expected = reference.paged_attention(*batch.tensors, scale=batch.scale, **options)
    assert_attention_close(out, expected)
    return out


def with_kernels(kernels):
    """Use these replacements. The interpreter stands for a chip with FP8, so all checks run."""
    own = runtime.make_runtime(torch.device(DEVICE), kernels=kernels)
    return runtime.using(own if ON_GPU else replace(own, limits=replace(own.limits, fp8=True)))
