"""Random layers and steps of the gated delta net, and their check against the reference."""

import itertools
from collections.abc import Sequence

import torch

from vllm_plugin import ops
from vllm_plugin.ops.linear_attention import reference
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape, DeltaNetWeights

# Of the norm of a head's error over the head's norm. A chunk's matmuls round their operands.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 2e-5}


def make_weights(
    shape: DeltaNetShape, dtype: torch.dtype, device: torch.device | str
) -> DeltaNetWeights:
    """Make weights by which some heads forget within a few tokens, and others hardly at all."""
    conv = torch.randn(shape.channels, shape.conv_width, device=device) / 2
    a_log = torch.linspace(-7, 1, shape.heads, device=device)
    dt_bias, norm = (torch.randn(size, device=device) for size in (shape.heads, shape.value_size))
    return DeltaNetWeights(conv.to(dtype), a_log, dt_bias.to(dtype), norm.to(dtype))


def make_projections(
    shape: DeltaNetShape, tokens: int, dtype: torch.dtype, device: torch.device | str
) -> tuple[torch.Tensor, ...]:
    """Make qkvz and ba, as views of one tensor."""
    widths = [shape.channels + shape.heads * shape.value_size, 2 * shape.heads]
    both = torch.randn(tokens, sum(widths) + -sum(widths) % 16, device=device).to(dtype)
    return tuple(both[:, : sum(widths)].split_with_sizes(widths, 1))


def assert_heads_close(ours: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """Compare [heads, ...] tensors, head by head."""
    errors = (ours.double() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert (errors <= _TOLERANCES[dtype]).all(), f"a head is off by {errors.max():.2e}"


def by_head(shape: DeltaNetShape, out: torch.Tensor) -> torch.Tensor:
    return out.unflatten(1, (shape.heads, -1)).transpose(0, 1)


def check_step(
    shape: DeltaNetShape,
    requests: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    device: torch.device | str,
    weights: DeltaNetWeights | None = None,
    block_size: int = 48,
) -> None:
    """Check a step of (query length, sequence length) pairs, and three tokens of padding.

    Every block but those to be read holds NaN, and all but those to be written must stay the same.
    """
    weights = weights or make_weights(shape, dtype, device)
    starts = [0, *itertools.accumulate(count for count, _ in requests)]
    qkvz, ba = make_projections(shape, starts[-1] + 3, dtype, device)
    blocks, columns = 1 + 2 * len(requests), 1 + max(n for _, n in requests) // block_size
    history = qkvz.new_full((blocks, shape.conv_width - 1, shape.channels), torch.nan)
    sizes = shape.heads, shape.value_size, shape.key_size
    states = torch.full((blocks, *sizes), torch.nan, device=device)
    table = torch.zeros(len(requests), columns, dtype=torch.int32)
    for row, (count, length) in enumerate(requests):
        if length > count:
            table[row, (length - count - 1) // block_size] = source = 1 + 2 * row
            history[source].normal_()
            states[source].normal_(0, 0.2)
        if count and not table[row, (length - 1) // block_size]:
            table[row, (length - 1) // block_size] = 2 + 2 * row
    before = history.clone(), states.clone()

    workspace = ops.DeltaNetWorkspace(
        shape, dtype, device, max_tokens=len(qkvz), max_requests=len(requests)
    )
    lengths = torch.tensor(starts, device=device), torch.tensor(requests, device=device)[:, 1]
    plan = ops.plan_delta_net(
        lengths[0].int(), lengths[1].int(), table.to(device), workspace,
        max_query_len=max(count for count, _ in requests), block_size=block_size,
    )  # fmt: skip
    out = ops.gated_delta_net(qkvz, ba, weights, history, states, plan)

    assert not out[starts[-1] :].any(), "padding is not zero"
    for row, (count, length) in enumerate(requests):
        if not count:
            continue
        rows, target = slice(starts[row], starts[row + 1]), table[row, (length - 1) // block_size]
        old = [each[1 + 2 * row].nan_to_num() for each in before]
        expected, state = reference.gated_delta_net(shape, qkvz[rows], ba[rows], weights, *old)
        assert_heads_close(by_head(shape, out[rows]), by_head(shape, expected), dtype)
        assert_heads_close(states[target], state, dtype)
        inputs = torch.cat([old[0], reference.split_projections(shape, qkvz[rows], ba[rows])[0]])
        before[0][target], before[1][target] = inputs[count:], states[target]
    torch.testing.assert_close((history, states), before, rtol=0, atol=0, equal_nan=True)
