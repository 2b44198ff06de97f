"""Logprobs of a few tokens a row, without materialising the softmax."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import check_logits, check_tensor
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.sampling.passes import FP32_MAX, NEG_INF, load_logits


@triton.jit
def _gather_logits(row_ptr, token, VOCAB_SIZE: tl.constexpr):
    """Load the logits of any token ids. An id outside the vocabulary gets minus infinity."""
    return load_logits(row_ptr, tl.where(token < 0, VOCAB_SIZE, token), VOCAB_SIZE)


@triton.jit(
    do_not_specialize=["num_tokens", "tokens_stride"], do_not_specialize_on_alignment=["tokens_ptr"]
)
def _log_probabilities_kernel(
    logits_ptr, tokens_ptr, out_ptr, ranks_ptr, num_tokens, logits_stride, tokens_stride,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    row_ptr, column = logits_ptr + row * logits_stride, tl.arange(0, CHUNK)
    pdl_wait_and_trigger(USE_PDL)

    first_logit = _gather_logits(row_ptr, tl.load(tokens_ptr + row * tokens_stride), VOCAB_SIZE)
    running_max, ranks = tl.full([CHUNK], NEG_INF, tl.float32), tl.zeros([CHUNK], tl.int32)
    for base in tl.range(0, VOCAB_SIZE, CHUNK, num_stages=3):
        logits = load_logits(row_ptr, base + column, VOCAB_SIZE)
        running_max = tl.maximum(running_max, logits)
        ranks += ((logits >= first_logit) & (base + column < VOCAB_SIZE)).to(tl.int32)
    tl.store(ranks_ptr + row, tl.sum(ranks))

    max_logit, sums = tl.max(running_max), tl.zeros([CHUNK], tl.float32)
    for base in tl.range(0, VOCAB_SIZE, CHUNK, num_stages=3):
        sums += tl.exp(load_logits(row_ptr, base + column, VOCAB_SIZE) - max_logit)
    log_sum = tl.log(tl.sum(sums))
    # An infinite logit leaves no probability to the finite ones.
    min_shifted = tl.where(max_logit == FP32_MAX, 0.0, NEG_INF)

    for base in range(0, num_tokens, 256):
        index = base + tl.arange(0, 256)
        token = tl.load(tokens_ptr + row * tokens_stride + index, index < num_tokens, other=0)
        shifted = _gather_logits(row_ptr, token, VOCAB_SIZE) - max_logit
        values = tl.where(shifted < min_shifted, NEG_INF, shifted) - log_sum
        tl.store(out_ptr + row * num_tokens + index, values, index < num_tokens)


@replaceable
def log_probabilities(
    logits: torch.Tensor, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the fp32 logprobs of int64 [rows, n] `tokens`, and the rank of each row's first.

    A rank counts the logits that are at least as high, so the best token's is 1. A NaN
    logit and a token outside the vocabulary have minus infinity. Infinite logits share all of the
    probability, and a row of nothing but NaN and minus infinity gives NaN.
    """
    check_logits(logits)
    runtime = runtime_for("logits", logits)
    rows, vocab_size = logits.shape
    check_tensor("tokens", tokens, (rows, None), (torch.int64,), logits.device)
    if not tokens.shape[1]:
        raise ValueError("tokens must have at least one column")
    out = logits.new_empty(tokens.shape, dtype=torch.float32)
    ranks = logits.new_empty(rows, dtype=torch.int64)
    if rows:
        tile = runtime.tiles.vocabulary(vocab_size, runtime.limits)
        _log_probabilities_kernel[(rows,)](
            logits, tokens, out, ranks, tokens.shape[1], logits.stride(0), tokens.stride(0),
            VOCAB_SIZE=vocab_size, CHUNK=tile.columns, num_warps=tile.warps,
            **runtime.launch_options,
        )  # fmt: skip
    return out, ranks
