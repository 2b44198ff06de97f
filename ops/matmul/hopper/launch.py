"""When the Gluon kernels can stand in for the portable one, and their launches."""

from typing import Any, NamedTuple

import torch

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.gluon_fallback import triton_is_supported
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    output_tensors,
    quantise_activations,
    quantise_to_int8,
)
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight, WeightFormat
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.matmul.quantised.tiles import shape_of
from vllm_plugin.ops.matmul.tuned import tuned_tile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div, next_power_of_2


class Layer(NamedTuple):
    """The facts about a matmul that a Gluon kernel is compiled for."""

    format: WeightFormat | None  # None for a plain weight
    bits: int
    n: int  # after the gate
    weight_rows: int
    k: int
    activation: str | None
    add: bool
    zeros: bool = False  # The weight has zero points.
    row_scales: bool = False
    scales_in_sector: int = 0  # of 32 bytes, as they are prefetched
    group: int = 0
    groups: int = 0
    scale_rows: int = 1
    expert_scales: int = 0  # the scales of one matrix
    x_scale_chunks: int = 0  # the activations' `chunks_per_scale`
    experts: int = 0  # 0 for a dense matmul
    ids: int = 1
    top_k: int = 1
    ranks: int = 1  # top-k ids that a program sums, padded to a power of two

    @property
    def cache_key(self) -> str:
        """Return what Triton's kernel cache hashes, which would otherwise be the format's name."""
        return str(self) if self.format is None else f"{self}-{self.format.cache_key}"


class ExpertRows(NamedTuple):
    """How a kernel finds each M tile's expert and rows. The default is for a dense matmul."""

    tiles: int = 1  # at most
    top_k: int = 1
    id_range: int = 1
    ids: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    order: torch.Tensor | None = None
    records: torch.Tensor | None = None  # for the persistent kernel, from `gather_by_expert`
    topk_weights: torch.Tensor | None = None  # With these, a tile is a token, summed over its ids.


_DENSE = ExpertRows()


def _describe(
    x: Activations, weight: QuantisedWeight, epilogue: Epilogue, rows: ExpertRows
) -> tuple[Layer, torch.Tensor]:
    """Return the `Layer` and the scales. Those that are bytes are read a chunk at a time."""
    scales, group, kind = weight.scales, weight.group, weight.format
    in_sector = 16
    if kind.chunk_scales is not None:
        scales, group = scales.view(kind.chunk_scales), CHUNK
        in_sector = 32 // scales.element_size()
    layer = Layer(
        kind, kind.bits, weight.n // (1 if epilogue.activation is None else 2), weight.n, weight.k,
        epilogue.activation, epilogue.residual is not None,
        weight.zeros is not None, weight.row_scales is not None, in_sector,
        group, scales.shape[-1], weight.scale_rows, scales.shape[-2] * scales.shape[-1],
        x.chunks_per_scale(weight) if isinstance(x, QuantisedActivations) else 0,
        0 if weight.codes.ndim == 2 else len(weight.codes), rows.id_range, rows.top_k,
        1 if rows.topk_weights is None else next_power_of_2(rows.top_k),
    )  # fmt: skip
    return layer, scales


def _aux(weight: QuantisedWeight) -> torch.Tensor | None:
    """Return the weight's zero points or its rows' scales. No format has both."""
    return weight.row_scales if weight.zeros is None else weight.zeros


def launch_small_m(
    runtime: Runtime,
    tile: tiles.SmallMTile,
    x: torch.Tensor,
    weight: QuantisedWeight,
    epilogue: Epilogue,
    out: torch.Tensor,
    rows: ExpertRows = _DENSE,
    norm: InputNorm = NO_NORM,
) -> None:
    """Launch the small-M kernel, which writes `out`. A residual must be `out` itself."""
    from vllm_plugin.ops.matmul.hopper.small_m import quantised_small_m_kernel

    layer, scales = _describe(x, weight, epilogue, rows)
    if not tile.staged:
        x, norm = norm.apply(x), NO_NORM
    quantised_small_m_kernel[(ceil_div(weight.n, tile.block_n), rows.tiles)](
        x, weight.codes, scales, _aux(weight), epilogue.bias, norm.weight, out,
        rows.ids, rows.expert_map, rows.order, rows.records, rows.topk_weights,
        len(x), x.stride(0), out.stride(0), norm.eps, norm.offset, layer, tile,
        num_warps=tile.warps, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip


def describe_operands(
    x: torch.Tensor, weight: torch.Tensor, words: int, layer: Layer, tile: tiles.PersistentTile
) -> tuple[Any, Any]:
    """Make TMA's descriptors of x and of the weight, of whose rows a K step takes `words`."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    size, stride = x.element_size(), weight.stride(-2)
    x_desc = TensorDescriptor.from_tensor(
        x, [tile.block_m, tile.block_k], NVMMASharedLayout(128, 8 * size, rank=2)
    )
    # In 16 rows of a gated tile, 8 of the gate come before 8 of the up projection.
    sixteens, eights = (16, 8) if layer.activation is None else (8, layer.n)
    earlier_rows = max(layer.experts - 1, 0) * layer.weight_rows  # than the last expert's
    return x_desc, TensorDescriptor(
        weight,
        [earlier_rows // sixteens + layer.weight_rows // 16, 2, 8, weight.shape[-1]],
        [sixteens * stride, eights * stride, stride, 1],
        [tile.block_n // 16, 2, 8, words],
        NVMMASharedLayout(min(128, words * size), 8 * size, rank=4),
    )


def launch_persistent(
    runtime: Runtime,
    tile: tiles.PersistentTile,
    x: Activations,
    weight: QuantisedWeight,
    epilogue: Epilogue,
    out: Activations,
    rows: ExpertRows = _DENSE,
) -> None:
    """Launch the persistent kernel, which writes `out`. x comes from `persistent_input`."""
    from vllm_plugin.ops.matmul.hopper.persistent import persistent_matmul_kernel

    m, k, multiprocessors = len(x), weight.k, runtime.limits.multiprocessors
    (layer, scales), (out, out_scales) = _describe(x, weight, epilogue, rows), output_tensors(out)
    m_programs, n_programs = tile.grid(m, weight.n)
    aux: torch.Tensor | None
    if isinstance(x, QuantisedActivations):
        codes, words = weight.codes.view(x.codes.dtype), tile.block_k
        aux, x = x.scales, x.codes
    else:
        aux, codes, words = _aux(weight), weight.codes, CHUNK // 4
    pieces = m_programs * n_programs * tile.m_tiles * tile.n_tiles
    splits = tiles.count_splits(tile, m_programs * n_programs, k, multiprocessors)
    if layer.experts or pieces * ceil_div(tile.block_m, 64) > len(weight.semaphores):
        splits = 1
    work_tiles = (rows.tiles if layer.experts else m_programs) * n_programs * splits
    scratch = pieces * splits * tile.block_m * tile.block_n if splits > 1 else 1
    persistent_matmul_kernel[(min(work_tiles, multiprocessors * tile.resident),)](
        *describe_operands(x, codes, words, layer, tile), scales, aux, epilogue.bias,
        out, out_scales, out.new_empty(scratch, dtype=torch.float32), weight.semaphores,
        rows.records, rows.order, m, out.stride(0), splits, work_tiles, layer, tile,
        num_warps=4, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip


def runs_gluon(runtime: Runtime, dtype: torch.dtype) -> bool:
    """Say whether the Gluon kernels run here, for a model of this dtype."""
    if runtime.limits.arch != "sm_90" or not runtime.limits.tma or interpreter.is_on():
        return False
    if runtime.invariant:  # Each of them sums K in an order of its own.
        return False
    return dtype.itemsize == 2 and triton_is_supported()


def reads(runtime: Runtime, weight: QuantisedWeight, dtype: torch.dtype) -> bool:
    """Say whether they run here and read this format."""
    return weight.format.on_hopper and runs_gluon(runtime, dtype)


def fits_persistent(runtime: Runtime, weight: QuantisedWeight, gated: bool) -> bool:
    """Say whether the persistent kernel takes a weight of this shape and with these scales."""
    if weight.n % 16:
        return False
    if weight.format.bits == 4:  # TMA copies 16 bytes at a time.
        return weight.k % 8 == 0
    if not weight.format.e4m3:
        return weight.int8_inputs
    in_blocks = weight.scale_rows == CHUNK and not (gated and weight.n % (2 * CHUNK))
    return weight.fp8_inputs and runtime.limits.fp8 and (in_blocks or not weight.group)


def supports(
    runtime: Runtime, x: Activations, weight: QuantisedWeight, activation: str | None
) -> bool:
    """Say whether a Gluon kernel can run this dense matmul."""
    if not reads(runtime, weight, x.dtype):
        return False
    if len(x) <= tiles.SMALL_M:
        return weight.k % CHUNK == 0 and not isinstance(x, QuantisedActivations)
    is_aligned = True
    if weight.format.bits == 4 and isinstance(x, torch.Tensor):
        is_aligned = (x.data_ptr() | 2 * x.stride(0)) % 16 == 0
    return is_aligned and fits_persistent(runtime, weight, activation is not None)


def persistent_input(
    x: Activations, weight: QuantisedWeight, norm: InputNorm = NO_NORM
) -> Activations:
    """Return x as the persistent kernel takes it: after its norm, and quantised for eight bits."""
    if isinstance(x, QuantisedActivations):
        return x
    if weight.int8_inputs:
        return quantise_to_int8(x, norm)
    return quantise_activations(x, weight.group, norm) if weight.format.e4m3 else norm.apply(x)


def fused_quant_tile(
    runtime: Runtime, x: Activations, weight: QuantisedWeight
) -> tiles.PersistentTile | None:
    """Ask the policy for a tile that quantises this gated matmul's output."""
    shape = shape_of(weight, x.dtype, weight.group > 0)
    return runtime.tiles.hopper_fused_quant(shape, len(x), runtime.limits)


def launch_matmul(
    runtime: Runtime,
    x: Activations,
    weight: QuantisedWeight,
    epilogue: Epilogue,
    norm: InputNorm,
    out: Activations,
) -> None:
    """Choose the Gluon kernel and its tile for a dense matmul that `supports` has accepted."""
    m, gated, limits = len(x), epilogue.activation is not None, runtime.limits
    if m <= tiles.SMALL_M:
        assert isinstance(x, torch.Tensor)
        assert isinstance(out, torch.Tensor)
        has_norm, shape = norm.weight is not None, shape_of(weight, x.dtype, weight.group > 0)
        tile = tuned_tile(runtime, x, weight, norm=has_norm, gated=gated, hopper=True)
        tile = tile or runtime.tiles.hopper_small_m(shape, m, limits)
        launch_small_m(runtime, tile, x, weight, epilogue, out, norm=norm)
        return
    x = persistent_input(x, weight, norm)
    if isinstance(out, QuantisedActivations):
        tile = fused_quant_tile(runtime, x, weight)
        assert tile is not None, "the caller asks for a tile before it asks for quantisation"
    else:
        in_blocks = isinstance(x, QuantisedActivations) and x.chunks_per_scale(weight) > 0
        tile = None
        if not weight.int8_inputs:  # A table's quantised x is FP8.
            tile = tuned_tile(runtime, x, weight, norm=False, gated=gated, hopper=True)
        tile = tile or runtime.tiles.hopper_persistent(
            shape_of(weight, x.dtype, in_blocks), m, limits
        )
    launch_persistent(runtime, tile, x, weight, epilogue, out)
