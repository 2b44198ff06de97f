"""The gated delta net on prompts beside vLLM's, on Hopper: `python -m benchmarks.delta_net`.

Both sides go from the projections to the gated norm's output, and read and write each request's
state. vLLM's runs its Triton delta rule, after the convolution that it picks for a step of prompts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.racing import count_layers, race, start_on_hopper
from benchmarks.report import Report, Row, parse_arguments
from vllm_plugin import ops
from vllm_plugin.ops.linear_attention.samples import make_projections, make_weights

SHAPE = ops.DeltaNetShape(key_heads=16, group=2, key_size=128, value_size=128, conv_width=4)
BATCHES = ((1, 256), (1, 2048), (1, 8192), (8, 1024), (32, 256))  # requests, tokens of each
# Each side's heads may be 0.02 from float64, since a chunk's matmuls round their operands.
TOLERANCE = 0.04


class Layer(NamedTuple):
    qkvz: torch.Tensor
    ba: torch.Tensor
    weights: ops.DeltaNetWeights
    history: torch.Tensor
    states: torch.Tensor


Contender = Callable[[Layer, torch.Tensor], torch.Tensor]


def make_layer(shape: ops.DeltaNetShape, requests: int, length: int, like: torch.Tensor) -> Layer:
    qkvz, ba = make_projections(shape, requests * length, like.dtype, like.device)
    history = like.new_zeros(1 + requests, shape.conv_width - 1, shape.channels)
    sizes = 1 + requests, shape.heads, shape.value_size, shape.key_size
    weights = make_weights(shape, like.dtype, like.device)
    return Layer(qkvz, ba, weights, history, like.new_zeros(sizes, dtype=torch.float32))


def plugin(shape: ops.DeltaNetShape, starts: torch.Tensor, dtype: torch.dtype) -> Contender:
    requests, lengths = len(starts) - 1, starts.diff()
    blocks = torch.arange(1, 1 + requests).to(starts)
    workspace = ops.DeltaNetWorkspace(
        shape, dtype, starts.device, max_tokens=int(starts[-1]), max_requests=requests
    )
    plan = ops.plan_delta_net(
        starts, lengths, blocks[:, None], workspace, max_query_len=int(lengths.max())
    )
    return lambda layer, out: ops.gated_delta_net(*layer, plan, out=out)


def stock(shape: ops.DeltaNetShape, starts: torch.Tensor) -> Contender:
    from vllm.model_executor.layers.mamba.ops.gather_initial_states import gather_initial_states
    from vllm.model_executor.layers.mamba.ops.gdn_prefill_conv import gdn_prefill_conv
    from vllm.model_executor.layers.mamba.ops.scatter_states import scatter_states
    from vllm.third_party.flash_linear_attention.ops import chunk_gated_delta_rule, index, utils
    from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd

    blocks = torch.arange(1, len(starts)).to(starts)
    resumed = torch.zeros_like(blocks, dtype=torch.bool)
    chunks = {
        "cu_seqlens": starts,
        "chunk_indices": index.prepare_chunk_indices(starts, utils.FLA_CHUNK_SIZE),
        "chunk_offsets": index.prepare_chunk_offsets(starts, utils.FLA_CHUNK_SIZE),
    }

    def run(layer: Layer, out: torch.Tensor) -> Any:
        qkv, z = layer.qkvz.tensor_split([shape.channels], 1)
        (b, a), weights = layer.ba.chunk(2, 1), layer.weights
        inputs = gdn_prefill_conv(
            qkv, weights.conv, layer.history.mT, starts, blocks, resumed, a, b,
            weights.a_log, weights.dt_bias, shape.key_heads, shape.key_size,
        )  # fmt: skip
        values, states = chunk_gated_delta_rule(
            *(each[None] for each in inputs), **chunks, output_final_state=True,
            initial_state=gather_initial_states(layer.states, blocks, resumed),
        )  # fmt: skip
        scatter_states(layer.states, states, blocks)
        layer_norm_fwd(
            values.view_as(out), weights.norm.expand(shape.heads, -1), None, weights.eps, z=z,
            out=out, group_size=shape.value_size, norm_before_gate=True, is_rms_norm=True,
            activation=weights.gate,
        )  # fmt: skip
        return out

    return run


def measure(requests: int, length: int) -> Row:
    width = SHAPE.heads * SHAPE.value_size
    like = torch.empty(requests * length, width, dtype=torch.bfloat16, device="cuda")
    count = count_layers(like.nbytes * (SHAPE.channels + width) // width)
    layers = [make_layer(SHAPE, requests, length, like) for _ in range(count)]
    starts = length * torch.arange(1 + requests, dtype=torch.int32, device="cuda")
    contenders = plugin(SHAPE, starts, like.dtype), stock(SHAPE, starts)
    name = f"Qwen3.5-9B, {requests} x {length:,} tokens"
    mine, peer = race(name, contenders, layers, like, tolerance=TOLERANCE)
    return Row("prompts", name, "us", mine, peer)


def main() -> None:
    args, setup = parse_arguments(__doc__, "delta-net"), start_on_hopper()
    Report(args.name, "vLLM's", setup, [measure(*batch) for batch in BATCHES]).write(args.out)


if __name__ == "__main__":
    main()
