"""Prefill over an FP8 cache, with keys and values upcast once rather than by every query tile.

The upcast blocks are a small 16-bit cache that lasts for one call, and a pass of its own reads
them. Only the device knows whether they fit, so it gives the prefill work tiles either to that pass
or to the direct one, which reads the FP8 cache.

A request's upcast blocks are consecutive. So their block table is one row that counts up, and a
work tile's request field holds the offset in that row where its key 0 would be. Each upcast block
has a record:

    source  request, first key, key start, key end
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.attention.buffers import PassBuffers, make_table
from vllm_plugin.ops.attention.records import load_count, load_fields, store_fields
from vllm_plugin.ops.fp8 import Scale, as_stored, load_scale, upcast_fp8
from vllm_plugin.ops.pdl import pdl_wait_if_work
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import AttentionShape, ceil_div, next_power_of_2

UPCAST_BUFFER_BYTES = 256 << 20  # 65,536 keys of 8 heads of 128
MIN_UPCAST_QUERY_LEN = 256  # On an H200, fewer tokens barely repay the copy and its launches.
_BLOCK = tl.constexpr(128)
_CHUNK = tl.constexpr(256)


@triton.jit
def _visible_keys(request, batch, WINDOW: tl.constexpr):
    """Return the start and end of the keys that a request sees, and how many blocks they touch.

    A request outside the prefill pass has none.
    """
    query_start_ptr, seq_lens_ptr, num_requests, min_query_len = batch
    valid = request < num_requests
    query_len = tl.load(query_start_ptr + request + 1, valid, other=0)
    query_len -= tl.load(query_start_ptr + request, valid, other=0)
    end = tl.load(seq_lens_ptr + request, query_len >= min_query_len, other=0)
    start = end * 0
    if WINDOW is not None:
        start = tl.maximum(end - query_len - WINDOW + 1, 0)
    return start, end, tl.cdiv(end, _BLOCK) - start // _BLOCK


@triton.jit(
    do_not_specialize=["num_requests", "min_query_len", "capacity"],
    do_not_specialize_on_alignment=["query_start_ptr", "seq_lens_ptr"],
)
def _place_blocks_kernel(
    query_start_ptr, seq_lens_ptr, work_tiles_ptr, upcast_tiles_ptr, direct_tiles_ptr, sources_ptr,
    num_requests, min_query_len, capacity, WINDOW: tl.constexpr,
):  # fmt: skip
    """Assign upcast blocks to requests, and give the work tiles to the upcast or the direct pass.

    There is one program for each request, and one for the padding tokens after the last.
    """
    request, chunk = tl.program_id(0), tl.arange(0, _CHUNK)
    batch = (query_start_ptr, seq_lens_ptr, num_requests, min_query_len)
    needed, first_block = 0, 0
    for base in range(0, num_requests, _CHUNK):
        other_blocks = _visible_keys(base + chunk, batch, WINDOW)[2]
        needed += tl.sum(other_blocks)
        first_block += tl.sum(tl.where(base + chunk < request, other_blocks, 0))
    fits = needed <= capacity

    start, end, blocks = _visible_keys(request, batch, WINDOW)
    for base in range(0, blocks * fits, _CHUNK):
        source = (request, (start // _BLOCK + base + chunk) * _BLOCK, start, end)
        store_fields(sources_ptr, first_block + base + chunk, base + chunk < blocks, source)

    num_tiles, table_offset = load_count(work_tiles_ptr), first_block - start // _BLOCK
    for base in range(0, num_tiles, _CHUNK):
        index = tl.minimum(base + chunk, num_tiles - 1)
        work_tile = load_fields(work_tiles_ptr, index, 8)
        own = work_tile[4] == request
        store_fields(direct_tiles_ptr, index, own, work_tile)
        store_fields(upcast_tiles_ptr, index, own, work_tile[:4] + (table_offset,) + work_tile[5:])  # noqa: RUF005
    if request == 0:
        tl.store(sources_ptr, tl.where(fits, needed, 0))
        header = load_fields(work_tiles_ptr, -1, 8)
        store_fields(upcast_tiles_ptr, -1, None, (tl.where(fits, num_tiles, 0),) + header[1:])  # noqa: RUF005
        store_fields(direct_tiles_ptr, -1, None, (tl.where(fits, 0, num_tiles),) + header[1:])  # noqa: RUF005


@triton.jit
def _upcast_rows(
    rows, out_rows, in_range, scale, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, NATIVE: tl.constexpr
):  # fmt: skip
    column = tl.arange(0, BLOCK_D)[None, :]
    values = upcast_fp8(
        tl.load(rows + column, in_range & (column < SIZE), other=0), tl.float32, NATIVE
    )
    if scale is not None:
        values *= load_scale(scale)
    tl.store(out_rows + column, values, column < SIZE)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table_ptr"])
def _upcast_blocks_kernel(
    k_ptr, v_ptr, table_ptr, sources_ptr, out_ptr, v_scale, k_strides, v_strides, table_stride,
    BLOCK_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr, NATIVE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Upcast some blocks of one KV head. The grid is (KV head, program).

    Values are dequantised with their scale. Keys are not, so they stay exact.
    """
    head, blocks = tl.program_id(0).to(tl.int64), load_count(sources_ptr)
    pdl_wait_if_work(tl.program_id(1) < blocks, USE_PDL)

    in_block = tl.arange(0, _BLOCK)[:, None]
    for index in range(tl.program_id(1), blocks, tl.num_programs(1)):
        request, first_key, start, end = load_fields(sources_ptr, index, 4)
        key = first_key + in_block
        in_range, offset = (key >= start) & (key < end), (key % BLOCK_SIZE).to(tl.int64)
        row_ptr = table_ptr + request.to(tl.int64) * table_stride
        block = tl.load(row_ptr + key // BLOCK_SIZE, in_range, other=0).to(tl.int64)
        keys = k_ptr + block * k_strides[0] + offset * k_strides[1] + head * k_strides[2]
        values = v_ptr + block * v_strides[0] + offset * v_strides[1] + head * v_strides[2]
        out_row = (index * _BLOCK + in_block) * tl.num_programs(0) + head
        out_ptrs = out_ptr + out_row * (HEAD_SIZE + VALUE_SIZE)
        _upcast_rows(keys, out_ptrs, in_range, None, HEAD_SIZE, BLOCK_D, NATIVE)
        _upcast_rows(values, out_ptrs + HEAD_SIZE, in_range, v_scale, VALUE_SIZE, BLOCK_D, NATIVE)


class CacheUpcaster:
    """The tables and launches that upcast an FP8 cache for one prefill pass."""

    def __init__(self, shape: AttentionShape, prefill: PassBuffers) -> None:
        self._shape, self._work_tiles, device = shape, prefill.work_tiles, prefill.work_tiles.device
        self._block_shape = _BLOCK.value, shape.kv_heads, shape.head_size + shape.value_size
        self._capacity = UPCAST_BUFFER_BYTES // (
            torch.Size(self._block_shape).numel() * shape.dtype.itemsize
        )
        self._num_blocks = 0  # in the latest plan
        self.upcast_tiles, self.direct_tiles = (
            torch.empty_like(self._work_tiles) for _ in range(2)
        )
        self._sources = make_table(self._capacity, device)
        self.block_table = torch.arange(self._capacity, dtype=torch.int32, device=device)[:, None]

    @staticmethod
    def supports(shape: AttentionShape, prefill: PassBuffers, runtime: Runtime) -> bool:
        """Return whether upcasting lets this layer's prefill run on the Gluon kernel.

        Batch invariance rules it out, since every token must then take the same path.
        """
        plain = shape.dtype.itemsize == 2 and not (shape.latent or shape.key_parts[1])
        return shape.fp8_cache and plain and prefill.tile.hopper_keys > 0 and not runtime.invariant

    def plan(
        self,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        min_query_len: int,
        max_seq_len: int,
    ) -> None:
        """Plan the upcast for requests of `min_query_len` or more. Plan the prefill pass first."""
        requests = seq_lens.shape[0]
        self._num_blocks = min(self._capacity, requests * ceil_div(max_seq_len, _BLOCK.value))
        _place_blocks_kernel[(requests + 1,)](
            query_start_loc, seq_lens, self._work_tiles, self.upcast_tiles, self.direct_tiles,
            self._sources, requests, min_query_len, self._num_blocks, self._shape.window,
        )  # fmt: skip

    def run(
        self,
        runtime: Runtime,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        block_table: torch.Tensor,
        v_scale: Scale,
    ) -> tuple[torch.Tensor, ...]:
        """Return the upcast K and V caches, which `self.block_table` indexes. Only V is scaled."""
        shape, sizes = self._shape, (self._shape.head_size, self._shape.value_size)
        out = k_cache.new_empty((max(self._num_blocks, 1), *self._block_shape), dtype=shape.dtype)
        # A graph's bound is the whole buffer, and even a program without work takes time to start.
        programs = ceil_div(2 * runtime.limits.multiprocessors, shape.kv_heads)
        _upcast_blocks_kernel[(shape.kv_heads, min(len(out), programs))](
            as_stored(k_cache), as_stored(v_cache), block_table, self._sources, out, v_scale,
            k_cache.stride()[:3], v_cache.stride()[:3], block_table.stride(0),
            k_cache.shape[1], *sizes, next_power_of_2(max(sizes)), runtime.limits.fp8,
            num_warps=8, **runtime.launch_options,
        )  # fmt: skip
        return out.split_with_sizes(sizes, 3)
