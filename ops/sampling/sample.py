"""The public `sample` op: its argument checks and its two launches."""

import torch

from vllm_plugin.ops.checks import INDEX_DTYPES, check_logits, check_tensor
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.sampling.kernels import GROUP_SIZE, choose_kernel, scan_kernel
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2


@replaceable
def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    *,
    min_p: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sample one int64 token for each row of [rows, vocabulary] logits.

    The other arguments have one entry a row.

    Temperature 0 is greedy, as is one below 2**-126; top_k 0, top_p 1 and min_p 0 are off. Tokens
    are ranked by logit, and equal logits by lowest id. Greedy takes the first, and top-k the first
    k. Min-p keeps equal logits together. Top-p keeps the fewest tokens, and at least one, that hold
    its share of what the other two leave. NaN is never chosen over a number, and a row of nothing
    but NaN and minus infinity gives token 0. A row's token depends on that row alone.

    `slots` holds request indices: row i then takes entry slots[i] of each argument but
    `positions`. A row whose index is out of range, such as -1, is greedy.
    """
    check_logits(logits)
    runtime, device = runtime_for("logits", logits), logits.device
    rows, vocab_size = logits.shape
    check_tensor("positions", positions, (rows,), INDEX_DTYPES, device)
    if slots is not None:
        check_tensor("slots", slots, (rows,), INDEX_DTYPES, device)
    params_shape = (rows if slots is None else None,)
    check_tensor("temperature", temperature, params_shape, FLOAT_DTYPES, device)
    check_tensor("top_k", top_k, temperature.shape, INDEX_DTYPES, device)
    check_tensor("top_p", top_p, temperature.shape, FLOAT_DTYPES, device)
    check_tensor("seeds", seeds, temperature.shape, INDEX_DTYPES, device)
    if min_p is not None:
        check_tensor("min_p", min_p, temperature.shape, FLOAT_DTYPES, device)

    out = logits.new_empty(rows, dtype=torch.int64)
    if not rows:
        return out
    tile = runtime.tiles.vocabulary(vocab_size, runtime.limits)
    chunks = ceil_div(vocab_size, tile.columns)
    chunk_max, scores = (logits.new_empty((rows, chunks), dtype=torch.float32) for _ in range(2))
    winners = logits.new_empty((rows, chunks), dtype=torch.int32)
    group_max = logits.new_empty((rows, chunks * tile.columns // GROUP_SIZE), dtype=torch.float32)
    common_args = (
        logits, logits.stride(0), slots, len(temperature), positions, temperature, top_k, seeds,
        chunk_max, scores, winners, group_max,
    )  # fmt: skip
    options = {"VOCAB_SIZE": vocab_size, "CHUNK": tile.columns, "num_warps": tile.warps}
    scan_kernel[(rows, chunks)](*common_args, **options, **runtime.launch_options)
    choose_kernel[(rows,)](
        *common_args, top_p, min_p, out,
        BLOCK_CHUNKS=next_power_of_2(chunks), **options, **runtime.launch_options,
    )  # fmt: skip
    return out
