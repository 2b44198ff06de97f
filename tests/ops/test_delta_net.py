import itertools

import pytest
import torch

from tests.ops.helpers import DTYPES, far_apart, ints
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.linear_attention.reference import split_projections
from vllm_plugin.ops.linear_attention.samples import (
    assert_heads_close,
    by_head,
    make_projections,
    make_weights,
)
from vllm_plugin.ops.linear_attention.tiles import DeltaNetTile
from vllm_plugin.ops.tiles import InterpreterTiles

SMALL = ops.DeltaNetShape(2, 2, 32, 16, 4)
SHAPES = {
    "Qwen3.5's heads": ops.DeltaNetShape(1, 2, 128, 128, 4),
    "interleaved, three to a key": ops.DeltaNetShape(2, 3, 32, 64, 4, interleaved=True),
    "no powers of two": ops.DeltaNetShape(3, 1, 48, 24, 3),
}
# Decode within a block and into the next, a first token, padding, prompts and their later chunks
MIXED = [(1, 30), (1, 49), (1, 1), (0, 0), (150, 150), (2, 2), (2, 40), (64, 100), (65, 161)]
BF16 = torch.bfloat16


def check_step(shape, requests, dtype, device, weights=None, block_size=48):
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
        inputs = torch.cat([old[0], split_projections(shape, qkvz[rows], ba[rows])[0]])
        before[0][target], before[1][target] = inputs[count:], states[target]
    torch.testing.assert_close((history, states), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_mixed_step(shape, dtype):
    check_step(SHAPES[shape], MIXED, dtype, DEVICE)


def test_a_decode_step_of_more_requests_than_a_program_plans_at_once():
    check_step(ops.DeltaNetShape(1, 1, 16, 16, 2), [(1, 7), (0, 0), (1, 97)] * 44, BF16, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "requests", [[(1, 700)] * 70, [(1, 9)] * 9 + [(2100, 2500), (300, 300)] * 3]
)
def test_real_sizes(requests):
    check_step(ops.DeltaNetShape(16, 2, 128, 128, 4), requests, BF16, DEVICE, block_size=528)


def test_a_sigmoid_gate_and_beta_of_up_to_two():
    weights = make_weights(SMALL, torch.float32, DEVICE)._replace(gate="sigmoid", beta_scale=2.0)
    check_step(SMALL, [(1, 9), (100, 120)], torch.float32, DEVICE, weights)


def test_a_state_that_is_forgotten_at_every_token():
    weights = make_weights(SMALL, torch.float32, DEVICE)
    weights = weights._replace(a_log=weights.a_log + 40, dt_bias=weights.dt_bias + 1000)
    check_step(SMALL, [(1, 9), (100, 120)], torch.float32, DEVICE, weights)


@pytest.mark.parametrize("shape", [SMALL, SHAPES["no powers of two"]])
@pytest.mark.parametrize("chunk", [0, 16])
def test_other_tiles(chunk, shape):
    class Tiles(InterpreterTiles):
        def delta_net(self, shape, dtype, limits):
            return DeltaNetTile(chunk, 8, 3, 16, 4, 1)

    with runtime.using(runtime.make_runtime(torch.device(DEVICE), tiles=Tiles())):
        check_step(shape, [(1, 9), (37, 37), (20, 60), (2, 9)], BF16, DEVICE)


class Request:
    """One request's steps on blocks 1 and up, beside the reference's result for all its tokens."""

    def __init__(self, dtype=torch.float32, drafts=0, shape=SMALL):
        self.shape, self.dtype, self.drafts, self.length = shape, dtype, drafts, 0
        self.weights = make_weights(shape, dtype, DEVICE)
        self.workspace = ops.DeltaNetWorkspace(
            shape, dtype, DEVICE, max_tokens=200, max_requests=1, drafts=drafts
        )
        rows, sizes = shape.conv_width - 1 + drafts, (shape.heads, shape.value_size, shape.key_size)
        self.history = torch.full((2 + drafts, shape.channels, rows), torch.nan, device=DEVICE).mT
        self.states = torch.full((2 + drafts, *sizes), torch.nan, device=DEVICE)
        self.table, self.accepted, self.steps = ints([range(1, 2 + drafts)]), 1, []

    def step(self, count, accepted=None, projections=None):
        qkvz, ba = projections or make_projections(self.shape, count, self.dtype, DEVICE)
        drafting = {"accepted": ints([self.accepted])}
        drafting["has_drafts"] = ints([accepted is not None], torch.bool)
        plan = ops.plan_delta_net(
            ints([0, count]), ints([self.length + count]), self.table, self.workspace,
            max_query_len=count, **(drafting if self.drafts else {}),
        )  # fmt: skip
        out = ops.gated_delta_net(qkvz, ba, self.weights, self.history, self.states, plan)
        self.steps.append([x[:accepted] for x in (qkvz, ba, out)])
        self.accepted, self.length = accepted or 1, self.length + (accepted or count)

    def check(self):
        qkvz, ba, out = map(torch.cat, zip(*self.steps, strict=True))
        start = torch.zeros_like(self.history[0, :3]), torch.zeros_like(self.states[0])
        expected, _ = reference.gated_delta_net(self.shape, qkvz, ba, self.weights, *start)
        assert_heads_close(by_head(self.shape, out), by_head(self.shape, expected), self.dtype)


def test_rejected_drafts_leave_no_trace():
    request = Request(drafts=3)
    steps = (2,), (70,), (3,), (4, 1), (4, 4), (4, 2), (1, 1), (3, 3), (2, 1), (4, 3), (9,), (4, 4)
    for step in steps:
        request.step(*step)
    request.check()


@pytest.mark.parametrize(
    ("dtype", "seed"), [(torch.float32, 0), (torch.float16, 0), *((BF16, s) for s in (4, 12, 20))]
)
def test_a_prompt_of_one_repeated_token(dtype, seed):
    """Equal keys with beta near 1 make the powers of a chunk's triangular matrix largest.

    With these seeds, bf16 operands would be off by up to 5%.
    """
    torch.manual_seed(seed)
    request = Request(dtype)
    qkvz, ba = (x.repeat(150, 1) for x in make_projections(SMALL, 1, dtype, DEVICE))
    ba[:, : SMALL.heads] = 6
    request.step(150, projections=(qkvz, ba))
    request.check()


@pytest.mark.parametrize("size", [2**-10, 2**15])
def test_values_beyond_the_normal_range_of_fp16(size):
    request = Request(BF16)
    for count in 70, 30, 1:
        qkvz, ba = make_projections(SMALL, count, BF16, DEVICE)
        qkvz[:, 2 * SMALL.key_heads * SMALL.key_size : SMALL.channels] *= size
        request.step(count, projections=(qkvz, ba))
    request.check()


def test_blocks_whose_offsets_pass_32_bits():
    request = Request(BF16)
    request.history = far_apart(2, *request.history.shape[1:])
    request.states = far_apart(2, *request.states.shape[1:])
    for count in 20, 1, 5, 1:
        request.step(count)
    request.check()


def test_the_null_block_is_neither_read_nor_written():
    request = Request()
    request.table.zero_()
    for count in 20, 1:
        request.step(count)
    assert all(out.isfinite().all() for _, _, out in request.steps)
    assert request.states.isnan().all()
    assert request.history.isnan().all()


def test_a_cleared_plan_makes_every_token_padding():
    request = Request()
    request.step(9)
    states, projections = request.states.clone(), make_projections(SMALL, 5, torch.float32, DEVICE)
    request.workspace.clear()
    plan = ops.DeltaNetPlan(request.workspace, requests=1, max_query_len=5)
    out = ops.gated_delta_net(*projections, request.weights, request.history, request.states, plan)
    assert not out.any()
    torch.testing.assert_close(request.states, states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qkvz", lambda qkvz: qkvz[:, 1:]),
        ("ba", lambda ba: ba[1:]),
        ("weights.gate", lambda weights: weights._replace(gate="tanh")),
        ("history", lambda history: history[:, 1:]),
        ("states", lambda states: states.mT.contiguous()),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    request = Request()
    given = *make_projections(SMALL, 5, torch.float32, DEVICE), request.weights
    names = "qkvz", "ba", "weights", "history", "states"
    arguments = dict(
        zip(names, itertools.chain(given, [request.history, request.states]), strict=True)
    )
    key = name.partition(".")[0]
    arguments[key] = change(arguments[key])
    with pytest.raises(ValueError, match=f"^{name} must"):
        ops.gated_delta_net(**arguments, plan=ops.DeltaNetPlan(request.workspace, 1, 5))
