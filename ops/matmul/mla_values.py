"""The last product of absorbed MLA, from each head's latent to its value, rounded to FP8."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.attention.rows import round_rows
from vllm_plugin.ops.fp8 import as_stored
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.ops.shapes import ceil_div

_ROWS, _TURN = 64, 64  # Sized to fit each chip.


@triton.jit(do_not_specialize=["num_tokens"])
def _latent_values_kernel(
    x_ptr, weight_ptr, codes_ptr, scales_ptr, num_tokens, weight_strides,
    HEADS: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, TURN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    head, row, column = tl.program_id(1), tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    token = tl.program_id(0) * ROWS + row
    exists, place = token < num_tokens, (token.to(tl.int64) * HEADS + head)[:, None]
    weight_ptr += head * weight_strides[0] + column * weight_strides[2]
    follow_previous_kernel(DEPENDENT)

    total = tl.zeros([ROWS, SIZE], tl.float32)
    for first in range(0, RANK, TURN):
        k = first + tl.arange(0, TURN)
        x = tl.load(x_ptr + place * RANK + k[None, :], exists[:, None] & (k < RANK), other=0.0)
        weight = tl.load(weight_ptr + k[:, None] * weight_strides[1], k[:, None] < RANK, other=0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    codes = round_rows(total, scales_ptr, row, token, head, exists, HEADS, False)
    tl.store(codes_ptr + place * SIZE + column, codes, exists[:, None])


def round_latent_values(
    latents: torch.Tensor, weight: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    """[tokens, heads, rank] times [heads, rank, 128]. All but the weight are contiguous."""
    runtime, (tokens, heads, rank) = runtime_for("latents", latents), latents.shape
    _latent_values_kernel[(ceil_div(tokens, _ROWS), heads)](
        latents, weight, as_stored(codes), scales, tokens, weight.stride(),
        HEADS=heads, RANK=rank, SIZE=weight.shape[2], ROWS=_ROWS, TURN=_TURN,
        num_warps=4, num_stages=4, **runtime.launch_options,
    )  # fmt: skip
