"""Verification of draft tokens: sample at every position, and accept drafts while they match.

For a drafter that takes its best token, this is rejection sampling. A draft stands with the
probability that the model gives it, and otherwise the token is drawn from the others. The noise
depends only on the seed and the position, so the tokens are those of a request without drafts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div

_BLOCK_M = 128


class Verdict(NamedTuple):
    tokens: torch.Tensor  # [requests, width]: the new tokens, and then -1
    num_sampled: torch.Tensor  # [requests]: the accepted drafts, and one more
    num_rejected: torch.Tensor  # [requests]


@triton.jit(
    do_not_specialize=["num_requests"],
    do_not_specialize_on_alignment=["sampled_ptr", "inputs_ptr", "starts_ptr"],
)
def _accept_drafts_kernel(
    sampled_ptr, inputs_ptr, starts_ptr, tokens_ptr, num_sampled_ptr, num_rejected_ptr,
    num_requests, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_request = request < num_requests
    pdl_wait_and_trigger(USE_PDL)

    start = tl.load(starts_ptr + request, is_request, other=0)
    rows = tl.load(starts_ptr + request + 1, is_request, other=0) - start
    stands, num_sampled = rows > 0, tl.zeros([BLOCK_M], tl.int32)
    for index in tl.static_range(WIDTH):
        token = tl.load(sampled_ptr + start + index, stands, other=-1)
        tl.store(tokens_ptr + request * WIDTH + index, token, is_request)
        num_sampled += stands.to(tl.int32)
        stands &= index + 1 < rows
        stands &= tl.load(inputs_ptr + start + index + 1, stands, other=-1) == token
    tl.store(num_sampled_ptr + request, num_sampled, is_request)
    tl.store(num_rejected_ptr + request, rows - num_sampled, is_request)


@replaceable
def accept_drafts(
    sampled: torch.Tensor, inputs: torch.Tensor, starts: torch.Tensor, width: int
) -> Verdict:
    """Keep each request's `sampled` tokens up to the first that differs from its draft.

    A request has up to `width` rows from its entry of `starts` on. In those, `inputs` has its last
    token and then its drafts, of which -1 is never accepted.
    """
    requests = len(starts) - 1
    counts = (sampled.new_empty(requests, dtype=torch.int32) for _ in range(2))
    verdict = Verdict(sampled.new_empty((requests, width)), *counts)
    _accept_drafts_kernel[(ceil_div(requests, _BLOCK_M),)](
        sampled, inputs, starts, *verdict, requests,
        WIDTH=width, BLOCK_M=_BLOCK_M, **runtime_for("sampled", sampled).launch_options,
    )  # fmt: skip
    return verdict
