"""`matmul`, the one entry to every dense matmul. It chooses the kernel."""

import torch
import torch.nn.functional as F

from vllm_plugin.ops.activation.kernels import activate_and_mul
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    empty_quantised,
)
from vllm_plugin.ops.matmul.epilogue import NO_EPILOGUE, Epilogue
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.fused_quant import has_fp8_inputs, quantises_output
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.hopper import plain as hopper_plain
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.matmul.invariant import launch_invariant
from vllm_plugin.ops.matmul.quantised import launch as portable
from vllm_plugin.ops.matmul.quantised.dequantise import dequantise_weight, pays_to_dequantise
from vllm_plugin.ops.matmul.quantised.tiles import MIN_FP8_BLOCK_M
from vllm_plugin.ops.matmul.small_m import launch_small_m
from vllm_plugin.ops.matmul.tiles import ProductTile
from vllm_plugin.ops.runtime import Runtime, runtime_for
from vllm_plugin.ops.shapes import ProductShape, ceil_div, m_bucket


def matmul(
    x: Activations,
    weight: torch.Tensor | QuantisedWeight,
    epilogue: Epilogue = NO_EPILOGUE,
    norm: InputNorm = NO_NORM,
    *,
    settled_weight: bool = False,
) -> Activations:
    """Compute epilogue(norm(x) @ weight.T), without checking shapes or dtypes.

    A quantised x takes no norm, and needs a weight that `has_fp8_inputs`. The result is a tensor,
    unless the epilogue asks for quantisation and that pays. `settled_weight` is `linear`'s.
    """
    runtime = runtime_for("x", x)
    if isinstance(weight, QuantisedWeight):
        return _quantised(runtime, x, weight, epilogue, norm)
    assert not isinstance(x, QuantisedActivations), "a plain weight takes no quantised x"
    return _plain(runtime, x, weight, epilogue, norm, settled_weight)


def small_m_tile(
    runtime: Runtime, x: torch.Tensor, weight: torch.Tensor, epilogue: Epilogue, norm: InputNorm
) -> ProductTile | None:
    """Return the policy's tile of the small-M kernels for a plain weight, if it has one."""
    (m, k), gated = x.shape, epilogue.activation is not None
    if not (max_m := m_bucket(m)) or not weight.numel() or runtime.invariant:
        return None
    shape = ProductShape(weight.shape[0], k, x.dtype, norm.weight is not None, gated)
    return runtime.tiles.product(shape, max_m, runtime.limits)


def plain_output(x: torch.Tensor, weight: torch.Tensor, epilogue: Epilogue) -> torch.Tensor:
    """Return the tensor that a matmul on a plain weight writes to."""
    if epilogue.residual is not None:
        return epilogue.residual
    n = weight.shape[0] // (1 if epilogue.activation is None else 2)
    return x.new_empty((len(x), n), dtype=torch.float32 if epilogue.fp32 else x.dtype)


def _plain(
    runtime: Runtime,
    x: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    norm: InputNorm,
    settled: bool,
) -> torch.Tensor:
    """Take one of our kernels where the policy has a tile, else the invariant one or torch's."""
    tile = small_m_tile(runtime, x, weight, epilogue, norm)
    # Before its division, x times the norm's weight could overflow an fp16 operand.
    fuses_norm = tile and tile.fused_norm and (tile.rows == 1 or x.dtype != torch.float16)
    if norm.weight is not None and not fuses_norm:
        x, norm = norm.apply(x), NO_NORM
    if tile is None and not runtime.invariant:
        large = hopper_plain.choose_tile(runtime, x, weight, epilogue) if settled else None
        if large is None:
            return _through_torch(x, weight, epilogue)
        out = plain_output(x, weight, epilogue)
        hopper_plain.launch_plain(runtime, large, x, weight, epilogue, out)
        return out
    out = plain_output(x, weight, epilogue)
    if tile is None:
        launch_invariant(runtime, x, weight, epilogue, out)
    else:
        launch_small_m(runtime, tile, x, weight, epilogue, norm, out, settled)
    return out


def _through_torch(x: torch.Tensor, weight: torch.Tensor, epilogue: Epilogue) -> torch.Tensor:
    bias, activation, residual = epilogue.bias, epilogue.activation, epilogue.residual
    if epilogue.fp32 and x.dtype != torch.float32:
        if x.is_cuda:
            return torch.mm(x, weight.t(), out_dtype=torch.float32)
        return F.linear(x.float(), weight.float())
    if residual is not None and bias is None and activation is None:
        return residual.addmm_(x, weight.t())
    out = F.linear(x, weight, bias)
    if activation is not None:
        out = activate_and_mul(out, activation)
    return out if residual is None else residual.add_(out)


def _quantised(
    runtime: Runtime, x: Activations, weight: QuantisedWeight, epilogue: Epilogue, norm: InputNorm
) -> Activations:
    """Take Hopper's kernels where they apply, else the portable one or, for a large M, torch's."""
    assert not epilogue.fp32, "only a plain weight gives an fp32 result"
    m, n = len(x), weight.n // (1 if epilogue.activation is None else 2)
    on_hopper = hopper.supports(runtime, x, weight, epilogue.activation)
    if isinstance(x, QuantisedActivations):
        assert has_fp8_inputs(runtime, weight), "this weight takes no quantised x"
        assert norm.weight is None, "the norm comes before x is quantised"
    elif n and not on_hopper and pays_to_dequantise(runtime, weight, x):
        return _dequantised(runtime, x, weight, epilogue, norm)

    quantise = epilogue.quantise and quantises_output(runtime, x, weight, epilogue, on_hopper)
    out = empty_quantised(x, m, n) if quantise else epilogue.residual
    if out is None:
        out = weight.codes.new_empty((m, n), dtype=x.dtype)
    if not (m and n):
        return out
    if on_hopper:
        hopper.launch_matmul(runtime, x, weight, epilogue, norm, out)
        return out
    block_m = runtime.tiles.quantised_block_m(m, x.dtype, runtime.limits)
    if quantise or (isinstance(x, QuantisedActivations) and block_m < MIN_FP8_BLOCK_M):
        block_m = MIN_FP8_BLOCK_M
    tiling = portable.RowTiling(block_m, ceil_div(m, block_m))
    portable.launch_matmul(runtime, tiling, x, weight, epilogue, norm, out)
    return out


def _dequantised(
    runtime: Runtime, x: torch.Tensor, weight: QuantisedWeight, epilogue: Epilogue, norm: InputNorm
) -> torch.Tensor:
    """Dequantise the whole weight, and multiply as `linear` would, which a target may replace."""
    values = dequantise_weight(runtime, weight, x)
    if (linear := runtime.kernels.get("linear")) is None:
        return _plain(runtime, x, values, epilogue, norm, settled=False)
    return linear(
        x, values, epilogue.bias, norm_weight=norm.weight, eps=norm.eps, norm_offset=norm.offset,
        activation=epilogue.activation, add_to=epilogue.residual,
    )  # fmt: skip
