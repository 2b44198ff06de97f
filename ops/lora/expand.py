"""The expand as a kernel of its own, for a matmul that cannot hold it."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.lora.epilogue import Expansion, expand, token_slots
from vllm_plugin.ops.lora.slots import NO_SLOT
from vllm_plugin.ops.matmul.epilogue import add_residual, gated_activation
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div, next_power_of_2


@triton.jit(do_not_specialize=["M"])
def lora_expand_kernel(
    base_ptr, out_ptr, lora, M, N, base_stride, out_stride,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Add the adapters to the base weight's result: in place, or gated into `out`."""
    n_tiles = tl.cdiv(N, BLOCK_N)
    token = (tl.program_id(0) // n_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    offs_n = tl.program_id(0) % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    mask, row = (token < M) & (offs_n < N), tl.minimum(offs_n, N - 1)
    pdl_wait_and_trigger(USE_PDL)

    slots = token_slots(lora, token, token < M)
    if ACTIVATION is None:
        mask &= slots != NO_SLOT
    base_ptrs, out_ptrs = base_ptr + token * base_stride, out_ptr + token * out_stride + offs_n
    base, zeros = tl.load(base_ptrs + offs_n, mask), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    if ACTIVATION is not None:
        base_up = tl.load(base_ptrs + N + offs_n, mask)
    acc = base + expand(zeros, lora, slots, 0, row, token, M, RANK, SPLITS, 1, False)
    if ACTIVATION is not None:
        up = base_up + expand(zeros, lora, slots, 0, N + row, token, M, RANK, SPLITS, 1, False)
        acc = gated_activation(acc, up, ACTIVATION)
    tl.store(out_ptrs, add_residual(acc, out_ptrs, mask, ADD), mask)


def launch_expand(
    runtime: Runtime,
    expansion: Expansion,
    base: torch.Tensor,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """Add the adapters to `base` in place or, with an activation, return the gated sum.

    Only a gated result may be added to `add_to`.
    """
    m, n, out = len(base), base.shape[1], base
    if activation is not None:
        n //= 2
        out = base.new_empty((m, n)) if add_to is None else add_to
    tile = runtime.tiles.lora(m, base.dtype, runtime.limits)
    block_n = tile.columns if activation is None else tile.columns // 2
    block_n = max(min(block_n, next_power_of_2(n)), 16)
    lora_expand_kernel[(ceil_div(m, tile.rows) * ceil_div(n, block_n),)](
        base, out, expansion.lora, m, n, base.stride(0), out.stride(0),
        ACTIVATION=activation, ADD=add_to is not None, RANK=expansion.rank, SPLITS=expansion.splits,
        BLOCK_M=tile.rows, BLOCK_N=block_n, num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip
    return out
