"""Absorbed MLA's last matmul, from each head's latent to its value, with FP8 output."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.attention.rows import quantise_rows
from vllm_plugin.ops.fp8 import as_stored
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div

_BLOCK_M, _BLOCK_K = 64, 64  # Sized to fit each chip.


@triton.jit(do_not_specialize=["num_tokens"])
def _latent_values_kernel(
    x_ptr, weight_ptr, codes_ptr, scales_ptr, num_tokens, weight_strides,
    HEADS: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    head, row, offs_n = tl.program_id(1), tl.arange(0, BLOCK_M), tl.arange(0, SIZE)[None, :]
    token = tl.program_id(0) * BLOCK_M + row
    exists, offset = token < num_tokens, (token.to(tl.int64) * HEADS + head)[:, None]
    weight_ptr += head * weight_strides[0] + offs_n * weight_strides[2]
    pdl_wait_and_trigger(USE_PDL)

    acc = tl.zeros([BLOCK_M, SIZE], tl.float32)
    for k_start in range(0, RANK, BLOCK_K):
        offs_k = k_start + tl.arange(0, BLOCK_K)
        x = tl.load(
            x_ptr + offset * RANK + offs_k[None, :], exists[:, None] & (offs_k < RANK), other=0.0
        )
        weight = tl.load(
            weight_ptr + offs_k[:, None] * weight_strides[1], offs_k[:, None] < RANK, other=0.0
        )
        acc = tl.dot(x, weight, acc, input_precision="ieee")
    codes = quantise_rows(acc, scales_ptr, row, token, head, exists, HEADS, False)
    tl.store(codes_ptr + offset * SIZE + offs_n, codes, exists[:, None])


@replaceable
def quantise_latent_values(
    latents: torch.Tensor, weight: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    """Multiply [tokens, heads, rank] by [heads, rank, 128], and quantise each head to FP8.

    All tensors but the weight are contiguous.
    """
    runtime, (tokens, heads, rank) = runtime_for("latents", latents), latents.shape
    _latent_values_kernel[(ceil_div(tokens, _BLOCK_M), heads)](
        latents, weight, as_stored(codes), scales, tokens, weight.stride(),
        HEADS=heads, RANK=rank, SIZE=weight.shape[2], BLOCK_M=_BLOCK_M, BLOCK_K=_BLOCK_K,
        num_warps=4, num_stages=4, **runtime.launch_options,
    )  # fmt: skip
