"""The built-in attention tiles, and their fit to a device's shared memory."""

import functools
from dataclasses import dataclass, replace

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import MAX_HEAD_SIZE, AttentionShape, next_power_of_2, padded_head_size

MAX_DECODE_ROWS = 64


@dataclass(frozen=True)
class AttentionTile:
    """The attention kernel's tile sizes and launch options."""

    rows: int  # BLOCK_M: (query token, query head) pairs of one KV head
    keys: int  # BLOCK_N: keys in one K/V step
    warps: int
    stages: int
    programs: int  # split-KV aims at this many programs for each SM
    min_split: int  # the fewest keys in a split
    # Prefetch block ids a step ahead, in registers. Otherwise they take half the pipeline's stages.
    lookahead: bool = True
    # Give the K/V steps that need no mask a loop of their own. It pays when compute-bound.
    unmasked_loop: bool = False
    max_registers: int | None = None  # NVIDIA only; 128 lets two programs of 8 warps share an SM
    # Above 0, the Gluon kernel runs wherever it can, with this BLOCK_N.
    hopper_keys: int = 0

    @functools.cached_property
    def options(self) -> dict[str, int]:
        limit = {} if self.max_registers is None else {"maxnreg": self.max_registers}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


@dataclass(frozen=True)
class MergeTile:
    """The merge kernel's tile sizes and launch options."""

    rows: int  # BLOCK_M
    parts: int  # BLOCK_SPLITS: split-KV partials reduced in one step
    warps: int
    columns: int = MAX_HEAD_SIZE  # BLOCK_DV


# The tables are keyed by the larger padded head size. Up to 256, those for decode and for Hopper
# were tuned on an H200 in bf16. The others are sized to fit, and have not been timed.
_decode = functools.partial(AttentionTile, rows=16, stages=3, min_split=64)
_DECODE = {
    64: _decode(keys=64, warps=2, programs=4),
    128: _decode(keys=32, warps=2, programs=4),
    256: _decode(keys=16, warps=2, programs=4, min_split=32),
    512: _decode(keys=16, warps=4, programs=2),
}
_prefill = functools.partial(AttentionTile, warps=8, min_split=512, unmasked_loop=True)
_PREFILL = {
    64: _prefill(128, 64, stages=3, programs=2),
    128: _prefill(128, 64, stages=2, programs=1),
    256: _prefill(64, 32, stages=2, programs=1),
    512: _prefill(32, 32, stages=2, programs=1),
}
_hopper = functools.partial(_prefill, 128, programs=1, stages=3, lookahead=False, hopper_keys=128)
_HOPPER_PREFILL = _PREFILL | {
    64: _hopper(128, stages=2, lookahead=True, max_registers=128),
    128: _hopper(64, max_registers=128),
    256: _hopper(64, hopper_keys=64),
}
_cascade = functools.partial(AttentionTile, stages=3, programs=2, min_split=256)
_CASCADE = {
    64: _cascade(64, 64, 4, lookahead=False),
    128: _cascade(64, 64, 4),  # tuned on an H200
    256: _cascade(64, 32, 8, lookahead=False),
}
# For 16-bit heads and caches of 512 exactly, the only wider ones that the Gluon kernel has.
_HOPPER_512 = _prefill(64, 32, stages=2, programs=1, hopper_keys=64)
_HOPPER_NOPE_ROPE = _hopper(64)
# For heads of 128 in an FP8 cache. A decode program is bound by its upcasts, so the longest request
# sets a batch's time. Four warps shorten that, and cost a small batch about a microsecond.
_HOPPER_FP8_DECODE, _HOPPER_FP8_PREFILL = _decode(keys=128, warps=4, programs=3), _hopper(128)
_HOPPER_FP8_NOPE_ROPE_DECODE = _decode(keys=64, warps=2, programs=4)
_HOPPER_MLA = _decode(keys=64, warps=8, stages=2, programs=1, min_split=128, hopper_keys=64)


def decode_tile(shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
    """Choose the tile for requests of up to `query_len` tokens."""
    tile = _DECODE[_table_key(shape)]
    rows = min(max(tile.rows, next_power_of_2(shape.group * query_len)), MAX_DECODE_ROWS)
    if shape.latent:
        return _mla_tile(shape, rows, limits)
    on_hopper = limits.arch == "sm_90"
    if on_hopper and shape.fp8_cache and _table_key(shape) == 128 and rows == tile.rows:
        tile = _HOPPER_FP8_NOPE_ROPE_DECODE if shape.key_parts[1] else _HOPPER_FP8_DECODE
    warps = tile.warps if rows == tile.rows else max(tile.warps, 4)
    return fit_attention_tile(replace(tile, rows=rows, warps=warps), shape, limits)


def prefill_tile(shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
    if shape.latent:
        return _mla_tile(shape, MAX_DECODE_ROWS, limits)
    on_hopper, key = limits.arch == "sm_90", _table_key(shape)
    tile = (_HOPPER_PREFILL if on_hopper else _PREFILL)[key]
    if on_hopper and key == 128 and shape.key_parts[1]:
        tile = _HOPPER_NOPE_ROPE
    elif on_hopper and key == 128 and shape.fp8_cache:
        tile = _HOPPER_FP8_PREFILL
    elif on_hopper and (*shape.key_parts, shape.value_size) == (512, 0, 512):
        tile = _HOPPER_512 if shape.dtype.itemsize == 2 and not shape.fp8_cache else tile
    return fit_attention_tile(tile, shape, limits)


def cascade_tile(shape: AttentionShape, limits: DeviceLimits) -> AttentionTile | None:
    """Choose the tile of cascade attention's prefix pass, or None if the heads are too wide."""
    tile = _CASCADE.get(_table_key(shape))
    return tile and fit_attention_tile(tile, shape, limits)


def merge_tile(shape: AttentionShape, tile: AttentionTile) -> MergeTile:
    """Choose the merge tile. Launching warps is most of a decode merge's time, so it has few."""
    if tile.rows <= 32 or shape.latent:
        return MergeTile(rows=1, parts=32, warps=1, columns=128)
    width = max(128, padded_head_size(shape.value_size))
    return MergeTile(rows=2048 // width, parts=4, warps=4)


def _table_key(shape: AttentionShape) -> int:
    return max(64, padded_head_size(max(shape.key_parts[0], shape.value_size)))


def _mla_tile(shape: AttentionShape, rows: int, limits: DeviceLimits) -> AttentionTile:
    if limits.arch == "sm_90" and shape.dtype.itemsize == 2:
        # An FP8 cache takes the portable kernel, where 64 rows spill out of the registers.
        tile = replace(_HOPPER_MLA, rows=min(rows, 32) if shape.fp8_cache else rows)
    else:
        tile = replace(_DECODE[512], rows=min(rows, 32))
    return fit_attention_tile(tile, shape, limits)


def attention_shared_memory(tile: AttentionTile, shape: AttentionShape) -> int:
    """Return an upper bound on a program's shared memory, which the compile tests check."""
    nope, rope, values = shape.tile_columns
    key_width, value_width = nope + rope * bool(shape.key_parts[1]), 0 if shape.latent else values
    buffers = tile.stages if tile.lookahead else (tile.stages + 1) // 2
    elements = tile.rows * key_width + buffers * tile.keys * (key_width + value_width)
    return elements * shape.dtype.itemsize + 3 * 1024


@functools.cache
def fit_attention_tile(
    tile: AttentionTile, shape: AttentionShape, limits: DeviceLimits
) -> AttentionTile:
    """Shrink `tile` until it fits the device's shared memory."""
    if shape.dtype.itemsize == 4:
        # Exact fp32 matmuls do not use the tensor cores, and keep their operands in registers.
        tile = replace(tile, rows=min(tile.rows, 32), keys=min(tile.keys, 32))
        tile = replace(tile, warps=max(tile.warps, 4), stages=1, max_registers=None)
    while attention_shared_memory(tile, shape) > limits.shared_memory:
        if tile.stages > 2:
            tile = replace(tile, stages=2)
        elif tile.rows > max(tile.keys, 16):
            tile = replace(tile, rows=tile.rows // 2)
        elif tile.keys > 16:
            tile = replace(tile, keys=tile.keys // 2)
        else:
            return replace(tile, stages=1)
    return tile
