"""When the Gluon kernels can stand in for the portable one, and their launches."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.gluon_fallback import triton_is_supported
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    output_tensors,
    quantise_activations,
)
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.matmul.quantised.tiles import shape_of
from vllm_plugin.ops.matmul.tuned import tuned_tile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import FP8, ceil_div


class Layer(NamedTuple):
    """The facts about a matmul that a Gluon kernel is compiled for."""

    fp8: bool  # otherwise the codes are four-bit integers
    n: int  # after the gate
    k: int
    group: int
    groups: int
    scale_rows: int
    activation: str | None
    add: bool
    x_scale_chunks: int = 0  # the activations' `chunks_per_scale`


def _launch_small_m(
    runtime: Runtime,
    layer: Layer,
    x: torch.Tensor,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    norm: InputNorm,
    out: torch.Tensor,
) -> None:
    from vllm_plugin.ops.matmul.hopper.small_m import quantised_small_m_kernel

    shape, gated = shape_of(weight, x.dtype, weight.group > 0), layer.activation is not None
    tile = tuned_tile(runtime, x, weight, norm=norm.weight is not None, gated=gated, hopper=True)
    tile = tile or runtime.tiles.hopper_small_m(shape, len(x), runtime.limits)
    if not tile.staged:
        x, norm = norm.apply(x), NO_NORM
    quantised_small_m_kernel[(ceil_div(weight.n, tile.block_n),)](
        x, weight.codes, weight.scales, weight.zeros, bias, norm.weight, out,
        len(x), x.stride(0), out.stride(0), norm.eps, norm.offset, layer, tile,
        num_warps=tile.warps, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip


def fused_quant_tile(
    runtime: Runtime, x: Activations, weight: QuantisedWeight
) -> tiles.PersistentTile | None:
    """Ask the policy for a tile that quantises this gated matmul's output."""
    shape = shape_of(weight, x.dtype, weight.group > 0)
    return runtime.tiles.hopper_fused_quant(shape, len(x), runtime.limits)


def _launch_persistent(
    runtime: Runtime,
    layer: Layer,
    x: Activations,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    norm: InputNorm,
    out: Activations,
) -> None:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from vllm_plugin.ops.matmul.hopper.persistent import quantised_persistent_kernel

    m, k, multiprocessors = len(x), weight.k, runtime.limits.multiprocessors
    out, out_scales = output_tensors(out)
    tile = None if out_scales is None else fused_quant_tile(runtime, x, weight)
    if tile is None:
        assert out_scales is None, "the caller asks for a tile before it asks for quantisation"
        shape = shape_of(weight, x.dtype, layer.x_scale_chunks > 0)
        gated = layer.activation is not None
        tuned = tuned_tile(runtime, x, weight, norm=False, gated=gated, hopper=True)
        tile = tuned or runtime.tiles.hopper_persistent(shape, m, runtime.limits)
    m_programs, n_programs = tile.grid(m, weight.n)
    aux: torch.Tensor | None
    if isinstance(x, QuantisedActivations):
        aux, x, codes, words = x.scales, x.codes, weight.codes.view(FP8), tile.block_k
    else:
        x, aux, codes, words = norm.apply(x), weight.zeros, weight.codes, CHUNK // 4
    size, stride = x.element_size(), codes.shape[1]
    x_desc = TensorDescriptor.from_tensor(
        x, [tile.block_m, tile.block_k], NVMMASharedLayout(128, 8 * size, rank=2)
    )
    # In 16 rows of a gated tile, 8 of the gate come before 8 of the up projection.
    sixteens, eights = (16, 8) if layer.activation is None else (8, layer.n)
    weight_desc = TensorDescriptor(
        codes,
        [weight.n // 16, 2, 8, stride],
        [sixteens * stride, eights * stride, stride, 1],
        [tile.block_n // 16, 2, 8, words],
        NVMMASharedLayout(min(128, words * size), 8 * size, rank=4),
    )
    pieces = m_programs * n_programs * tile.m_tiles * tile.n_tiles
    splits = tiles.count_splits(tile, m_programs * n_programs, k, multiprocessors)
    if pieces * ceil_div(tile.block_m, 64) > len(weight.semaphores):
        splits = 1
    work_tiles = m_programs * n_programs * splits
    scratch = pieces * splits * tile.block_m * tile.block_n if splits > 1 else 1
    quantised_persistent_kernel[(min(work_tiles, multiprocessors * tile.resident),)](
        x_desc, weight_desc, weight.scales, aux, bias, out, out_scales,
        out.new_empty(scratch, dtype=torch.float32), weight.semaphores,
        m, out.stride(0), splits, work_tiles, layer, tile,
        num_warps=4, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip


def supports(
    runtime: Runtime, x: Activations, weight: QuantisedWeight, activation: str | None
) -> bool:
    """Say whether a Gluon kernel can run this matmul."""
    limits, is_small = runtime.limits, len(x) <= tiles.SMALL_M
    if limits.arch != "sm_90" or not limits.tma or interpreter.is_on():
        return False
    if not weight.format.on_hopper or x.dtype.itemsize != 2 or not triton_is_supported():
        return False
    if is_small:
        return weight.k % CHUNK == 0 and not isinstance(x, QuantisedActivations)
    if weight.n % 16:
        return False
    if not weight.format.e4m3 and isinstance(x, torch.Tensor):  # TMA copies 16 bytes at a time.
        return (x.data_ptr() | 2 * x.stride(0) | 2 * weight.k) % 16 == 0
    in_blocks = weight.scale_rows == CHUNK and not (activation and weight.n % (2 * CHUNK))
    return weight.fp8_inputs and limits.fp8 and (in_blocks or not weight.group)


def launch_matmul(
    runtime: Runtime,
    x: Activations,
    weight: QuantisedWeight,
    epilogue: Epilogue,
    norm: InputNorm,
    out: Activations,
) -> None:
    """Launch the Gluon kernel for a matmul that `supports` has accepted."""
    bias, activation, add = epilogue.bias, epilogue.activation, epilogue.residual is not None
    scales = weight.group, weight.scales.shape[1], weight.scale_rows
    is_small, n = len(x) <= tiles.SMALL_M, weight.n // (1 if activation is None else 2)
    if weight.format.e4m3 and not (is_small or isinstance(x, QuantisedActivations)):
        x = quantise_activations(x, weight.group, norm)
    x_scale_chunks = x.chunks_per_scale(weight) if isinstance(x, QuantisedActivations) else 0
    layer = Layer(weight.format.e4m3, n, weight.k, *scales, activation, add, x_scale_chunks)
    launch: Callable[..., None] = _launch_small_m if is_small else _launch_persistent
    launch(runtime, layer, x, weight, bias, norm, out)
