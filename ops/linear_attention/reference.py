"""The gated delta net's formula in plain torch, unrounded: one request, token by token."""

import torch
import torch.nn.functional as F

from vllm_plugin.ops.linear_attention.layer import DeltaNetShape, DeltaNetWeights
from vllm_plugin.ops.norm.reference import rms_norm
from vllm_plugin.ops.precision import widen


def split_projections(
    shape: DeltaNetShape, qkvz: torch.Tensor, ba: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return the convolution's input, z, b and a, each as [tokens, all of its heads]."""
    parts = shape.key_heads if shape.interleaved else 1
    keys, values = shape.key_heads * shape.key_size, shape.heads * shape.value_size
    sizes = [size // parts for size in (keys, keys, values, values)]
    q, k, v, z = (x.flatten(1) for x in qkvz.unflatten(1, (parts, -1)).split_with_sizes(sizes, 2))
    b, a = (x.flatten(1) for x in ba.unflatten(1, (parts, -1)).chunk(2, 2))
    return torch.cat([q, k, v], 1), z, b, a


def gated_delta_net(
    shape: DeltaNetShape,
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: DeltaNetWeights,
    history: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and the last state. `history` is the conv_width - 1 earlier inputs."""
    x, z, b, a = split_projections(shape, widen(qkvz), widen(ba))
    windows = torch.cat([widen(history), x]).unfold(0, shape.conv_width, 1)
    keys = shape.key_heads * shape.key_size
    q, k, v = F.silu((windows * widen(weights.conv)).sum(2)).tensor_split([keys, 2 * keys], 1)
    q, k = (x.unflatten(1, (shape.key_heads, -1)).repeat_interleave(shape.group, 1) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    v, z = (x.unflatten(1, (shape.heads, -1)) for x in (v, z))
    decay = torch.exp(-widen(weights.a_log).exp() * F.softplus(a + widen(weights.dt_bias)))
    beta = weights.beta_scale * b.sigmoid()

    state, outputs = widen(state), []
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        written = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
        state = state + written[:, :, None] * k[t, :, None, :]
        outputs.append(torch.einsum("hvk,hk->hv", state, q[t]) * shape.key_size**-0.5)
    out = rms_norm(torch.stack(outputs), weights.norm, weights.eps)
    return (out * (F.silu(z) if weights.gate == "silu" else z.sigmoid())).flatten(1), state
