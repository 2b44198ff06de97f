"""`lora_linear` and `add_lora`: their argument checks and their launches."""

from typing import Any

import torch

from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.lora.adapters import Adapters, check_adapters
from vllm_plugin.ops.lora.epilogue import Expansion
from vllm_plugin.ops.lora.expand import launch_expand
from vllm_plugin.ops.lora.shrink import launch_shrink
from vllm_plugin.ops.lora.tiles import gated_tile
from vllm_plugin.ops.matmul.dispatch import plain_output, small_m_tile
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.matmul.linear import check_fused, linear, quantised_linear
from vllm_plugin.ops.matmul.small_m import launch_small_m
from vllm_plugin.ops.matmul.tiles import ProductTile
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES


@replaceable
def add_lora(out: torch.Tensor, x: torch.Tensor, adapters: Adapters) -> torch.Tensor:
    """Add x @ A.T @ B.T of each token's adapter to `out` in place, and return that.

    x is [M, K] and `out` [M, N]. Their dtypes and the adapters' may differ.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    check_tensor("out", out, (len(x), None), FLOAT_DTYPES, x.device)
    check_adapters(adapters, x, out.shape[1], x.shape[1])
    runtime, (a, b, slots) = runtime_for("x", x), adapters
    if len(x):
        launch_expand(runtime, Expansion.of(launch_shrink(runtime, x, a, slots), b, slots), out)
    return out


def _within_the_matmul(
    runtime: Runtime,
    tile: ProductTile,
    x: torch.Tensor,
    weight: torch.Tensor,
    adapters: Adapters,
    epilogue: Epilogue,
    norm: InputNorm,
) -> torch.Tensor:
    """Launch the shrink, and right after it the matmul, which runs beside it until its epilogue."""
    if epilogue.activation is not None:
        tile = gated_tile(tile, weight, runtime.limits)
    # Before its division, x times the norm's weight could overflow an fp16 operand.
    if not tile.fused_norm or x.dtype == torch.float16:
        x, norm = norm.apply(x), NO_NORM
    out, (a, b, slots) = plain_output(x, weight, epilogue), adapters
    expansion = Expansion.of(launch_shrink(runtime, x, a, slots, norm, prefetch=b), b, slots)
    launch_small_m(runtime, tile, x, weight, epilogue, norm, out, True, expansion)
    return out


def _around_the_matmul(
    runtime: Runtime,
    x: torch.Tensor,
    weight: torch.Tensor | QuantisedWeight,
    adapters: Adapters,
    epilogue: Epilogue,
) -> torch.Tensor:
    """Launch the shrink, any matmul, and an expand that also takes the activation."""
    (a, b, slots), activation = adapters, epilogue.activation
    before, after = (None, epilogue.residual) if activation else (epilogue.residual, None)
    shrunk = launch_shrink(runtime, x, a, slots) if len(x) else None
    if isinstance(weight, QuantisedWeight):
        base = quantised_linear(x, weight, epilogue.bias, add_to=before)
    else:
        options: dict[str, Any] = {"unrounded": True} if epilogue.fp32 else {}
        base = linear(x, weight, epilogue.bias, add_to=before, **options)
    if shrunk is None:
        return base[:, : base.shape[1] // (1 + bool(activation))] if after is None else after
    return launch_expand(runtime, Expansion.of(shrunk, b, slots), base, activation, after)


@replaceable
def lora_linear(
    x: torch.Tensor,
    weight: torch.Tensor | QuantisedWeight,
    adapters: Adapters,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
    unrounded: bool = False,
) -> torch.Tensor:
    """Compute `linear` or `quantised_linear` as if B @ A of each token's adapter were in `weight`.

    Where `linear` is one kernel, this is one more, and under PDL they run side by side.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    if isinstance(weight, QuantisedWeight):
        weight.check("weight", (None, x.shape[1]), x)
        n, is_plain = weight.n, False
    else:
        check_tensor("weight", weight, (None, x.shape[1]), (x.dtype,), x.device)
        n, is_plain = len(weight), True
    check_adapters(adapters, x, n, x.shape[1])
    check_fused(x, n, bias, norm_weight, activation, add_to, unrounded)
    if unrounded and not is_plain:
        raise ValueError("unrounded takes no quantised weight")
    runtime, epilogue = runtime_for("x", x), Epilogue(bias, activation, add_to, fp32=unrounded)
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    is_ours = "linear" not in runtime.kernels and adapters.b[0].dtype == x.dtype
    if isinstance(weight, torch.Tensor) and is_ours:
        tile = small_m_tile(runtime, x, weight, epilogue, norm)
        if tile is not None:
            return _within_the_matmul(runtime, tile, x, weight, adapters, epilogue, norm)
    return _around_the_matmul(runtime, norm.apply(x), weight, adapters, epilogue)
