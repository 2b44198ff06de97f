"""The kernels' constraints on a tile, which stored tiles and a sweep's candidates must meet."""

from collections.abc import Callable, Container, Iterator
from typing import Any

from vllm_plugin.ops.attention.tiles import MAX_DECODE_ROWS
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.matmul.formats.base import CHUNK
from vllm_plugin.ops.shapes import M_BUCKETS, AttentionShape, ProductShape, powers_of_2
from vllm_plugin.ops.tiles import (
    AttentionTile,
    PersistentTile,
    ProductTile,
    QuantisedMatmulShape,
    QuantisedTile,
    SmallMTile,
)
from vllm_plugin.ops.tuning.candidates import MAX_SPLITS, built_in_portable_tile, hopper_tiles

_WARPS, _STAGES = powers_of_2(1, 16), range(1, 9)
_THREAD_REGISTERS, _PROGRAM_REGISTERS = 255, 65_536
_OTHER_REGISTERS = 32  # that a thread needs beside its accumulators


def tile_fault(shape: Any, case: Any, tile: Any, limits: DeviceLimits) -> str | None:
    """Return why the tile cannot serve this shape and case on this device, or None if it can."""
    faults: Callable[..., Iterator[str]]
    if isinstance(shape, QuantisedMatmulShape):
        faults = _hopper_faults if shape.hopper else _portable_faults
    else:
        faults = _matmul_faults if isinstance(shape, ProductShape) else _attention_faults
    return next(faults(shape, case, tile, limits), None)


def _range_faults(tile: Any, **allowed: Container[Any]) -> Iterator[str]:
    for name, values in allowed.items():
        if (value := getattr(tile, name)) not in values:
            wanted = f"from {values[0]} to {values[-1]}" if isinstance(values, range) else values
            yield f"its tile has {name} {value}, and the kernel takes {wanted}"


def _matmul_faults(
    shape: ProductShape, max_m: int, tile: ProductTile, limits: DeviceLimits
) -> Iterator[str]:
    yield from _range_faults(
        tile,
        rows=[rows for rows in M_BUCKETS if rows >= max_m],
        columns=powers_of_2(1 + shape.gated if tile.rows == 1 else 16, 1024),
        depth=powers_of_2(16, 4096),
        warps=_WARPS,
        stages=_STAGES,
        lanes=powers_of_2(1, min(max(tile.depth // 16, 1), 16)),
        prefetch=range(1 << 20),
        splits=range(1, 1 + (1 if tile.rows == 1 else MAX_SPLITS)),
    )
    # fp32 accumulators that a program holds. Triton has no larger tensor than 2**20.
    accumulators = tile.columns * (tile.depth if tile.rows == 1 else tile.rows * tile.lanes)
    if limits.arch == "interpreter":
        if max(accumulators, tile.columns * tile.depth) > 1 << 20:
            yield "its tile is larger than Triton's largest tensor"
        return
    if accumulators > 128 * 32 * tile.warps:
        yield f"its tile's accumulators do not fit the registers of {tile.warps} warps"
    # Shared memory holds the pipeline's stages, then the accumulators' layout conversion.
    stage_bytes = tile.stages * (tile.columns + tile.rows) * tile.depth * shape.dtype.itemsize
    if (needed := max(stage_bytes * (tile.rows > 1), 4 * accumulators)) > limits.shared_memory:
        yield f"its tile may need {needed} bytes of shared memory, of {limits.shared_memory}"


def _portable_faults(
    shape: QuantisedMatmulShape, max_m: int, tile: QuantisedTile, limits: DeviceLimits
) -> Iterator[str]:
    """Yield the violations of a tile of the portable quantised kernel."""
    built_in, in_fp32 = built_in_portable_tile(shape, max_m, limits), shape.dtype.itemsize == 4
    max_block_n = 1024 if limits.arch == "interpreter" else 32 if in_fp32 else 128
    yield from _range_faults(
        tile,
        block_m=[built_in.block_m],
        block_n=powers_of_2(16, max_block_n),
        warps=powers_of_2(1, 8) if limits.arch == "interpreter" else [4, 8],
        stages=[1] if in_fp32 else _STAGES,
        fp8_inputs=[shape.fp8_inputs],
        max_registers={None, built_in.max_registers},
    )
    # A dequantised K step may pass through shared memory, beside the stages.
    dequantised = tile.block_n * CHUNK * shape.dtype.itemsize
    needed = tile.stages * tile.stage_bytes(shape.format) + dequantised
    if needed > limits.shared_memory:
        yield f"its tile may need {needed} bytes of shared memory, of {limits.shared_memory}"


def _hopper_faults(
    shape: QuantisedMatmulShape, max_m: int, tile: SmallMTile | PersistentTile, limits: DeviceLimits
) -> Iterator[str]:
    """Yield the violations of a tile of Hopper's quantised kernels."""

    def launched(of: SmallMTile | PersistentTile) -> SmallMTile | PersistentTile:
        return of._replace(chunk_time=0) if isinstance(of, PersistentTile) else of

    if limits.arch != "sm_90":
        yield f"its tile is for Hopper's kernels, and this device is {limits.arch}"
    if launched(tile) not in map(launched, hopper_tiles(shape, max_m)):
        yield "its tile is none of those that Hopper's kernel takes for this shape and case"


def _attention_faults(
    shape: AttentionShape, name: str, tile: AttentionTile, limits: DeviceLimits
) -> Iterator[str]:
    """Yield an attention tile's violations.

    The pipeline's shared memory is not checked, since `TunedTiles` shrinks a tile to fit that.
    """
    on_nvidia = limits.arch.startswith("sm_")
    yield from _range_faults(
        tile,
        rows=powers_of_2(16, MAX_DECODE_ROWS if name == "decode" else 256),
        keys=powers_of_2(16, 256),
        warps=_WARPS,
        stages=_STAGES,
        programs=range(1, 17),
        min_split=range(16, (1 << 30) + 1),
        hopper_keys=[0, 64, 128] if limits.arch == "sm_90" else [0],
    )
    registers = min(_THREAD_REGISTERS, _PROGRAM_REGISTERS // (32 * tile.warps))
    if tile.max_registers is not None:
        yield from _range_faults(
            tile, max_registers=range(64, registers + 1) if on_nvidia else [None]
        )
        registers = tile.max_registers
    columns = max(tile.keys, shape.tile_columns[2])
    accumulators = tile.rows * columns // (32 * tile.warps)  # in each thread
    if limits.arch == "sm_90" and tile.rows >= 64:  # One wgmma accumulates up to 64 by 256.
        accumulators = max(accumulators, min(columns, 256) // 2)
    if on_nvidia and accumulators + _OTHER_REGISTERS > registers:
        yield f"its tile's accumulators do not fit {registers} registers"
    if 4 * tile.rows * shape.tile_columns[2] > limits.shared_memory:
        yield "its tile's outputs do not fit shared memory"
