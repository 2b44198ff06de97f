"""Prefill over an FP8 cache: the keys and values are widened once, and not once for every tile.

The widened blocks are a small 16-bit cache that lasts for one call, and a pass of its own reads
them. Only the device knows whether they fit, so it gives the prefill items either to that pass or
to the one that reads the FP8 cache.

Each request's widened blocks follow one another. So their table is one row that counts up, and an
item's request is the place in that row where its key 0 would be. A widened block has a record:

    source  request, first key, key start, key end
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.attention.buffers import PassBuffers, make_table
from vllm_plugin.ops.attention.records import load_count, load_fields, store_fields
from vllm_plugin.ops.fp8 import Scale, as_stored, load_scale, widen
from vllm_plugin.ops.pdl import follow_if_needed
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import AttentionShape, ceil_div, next_power_of_2

WIDENED_BYTES = 256 << 20  # 65,536 keys of 8 heads of 128
LEAST_QUERY_LEN = 256  # On an H200, fewer tokens barely repay the copy and its launches.
_BLOCK = tl.constexpr(128)
_CHUNK = tl.constexpr(256)


@triton.jit
def _keys_seen(request, batch, WINDOW: tl.constexpr):
    """Their start, their end and the blocks that they touch; none outside the prefill pass."""
    query_start_ptr, seq_lens_ptr, num_requests, min_query_len = batch
    real = request < num_requests
    query_len = tl.load(query_start_ptr + request + 1, real, other=0)
    query_len -= tl.load(query_start_ptr + request, real, other=0)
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
    query_start_ptr, seq_lens_ptr, items_ptr, widened_ptr, direct_ptr, sources_ptr,
    num_requests, min_query_len, capacity, WINDOW: tl.constexpr,
):  # fmt: skip
    """One program a request, and one for the tokens behind the last."""
    request, chunk = tl.program_id(0), tl.arange(0, _CHUNK)
    batch = (query_start_ptr, seq_lens_ptr, num_requests, min_query_len)
    needed, first_block = 0, 0
    for base in range(0, num_requests, _CHUNK):
        their_blocks = _keys_seen(base + chunk, batch, WINDOW)[2]
        needed += tl.sum(their_blocks)
        first_block += tl.sum(tl.where(base + chunk < request, their_blocks, 0))
    fits = needed <= capacity

    start, end, blocks = _keys_seen(request, batch, WINDOW)
    for base in range(0, blocks * fits, _CHUNK):
        source = (request, (start // _BLOCK + base + chunk) * _BLOCK, start, end)
        store_fields(sources_ptr, first_block + base + chunk, base + chunk < blocks, source)

    items, place = load_count(items_ptr), first_block - start // _BLOCK
    for base in range(0, items, _CHUNK):
        index = tl.minimum(base + chunk, items - 1)
        item = load_fields(items_ptr, index, 8)
        own = item[4] == request
        store_fields(direct_ptr, index, own, item)
        store_fields(widened_ptr, index, own, item[:4] + (place,) + item[5:])  # noqa: RUF005
    if request == 0:
        tl.store(sources_ptr, tl.where(fits, needed, 0))
        header = load_fields(items_ptr, -1, 8)
        store_fields(widened_ptr, -1, None, (tl.where(fits, items, 0),) + header[1:])  # noqa: RUF005
        store_fields(direct_ptr, -1, None, (tl.where(fits, 0, items),) + header[1:])  # noqa: RUF005


@triton.jit
def _widen_rows(
    rows, out_rows, owned, scale, SIZE: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    values = widen(tl.load(rows + column, owned & (column < SIZE), other=0), tl.float32, NATIVE)
    if scale is not None:
        values *= load_scale(scale)
    tl.store(out_rows + column, values, column < SIZE)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table_ptr"])
def _widen_blocks_kernel(
    k_ptr, v_ptr, table_ptr, sources_ptr, out_ptr, v_scale, k_strides, v_strides, table_stride,
    BLOCK_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, NATIVE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (KV head, widened block). Keys stay exact, without their scale."""
    head, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    has_work = index < load_count(sources_ptr)
    request, first_key, start, end = load_fields(sources_ptr, index, 4)
    follow_if_needed(has_work, DEPENDENT)
    if not has_work:
        return

    in_block = tl.arange(0, _BLOCK)[:, None]
    key = first_key + in_block
    owned, offset = (key >= start) & (key < end), (key % BLOCK_SIZE).to(tl.int64)
    table_ptr += request.to(tl.int64) * table_stride
    block = tl.load(table_ptr + key // BLOCK_SIZE, owned, other=0).to(tl.int64)
    keys = k_ptr + block * k_strides[0] + offset * k_strides[1] + head * k_strides[2]
    values = v_ptr + block * v_strides[0] + offset * v_strides[1] + head * v_strides[2]
    out_row = (index * _BLOCK + in_block) * tl.num_programs(0) + head
    out_ptrs = out_ptr + out_row * (HEAD_SIZE + VALUE_SIZE)
    _widen_rows(keys, out_ptrs, owned, None, HEAD_SIZE, COLUMNS, NATIVE)
    _widen_rows(values, out_ptrs + HEAD_SIZE, owned, v_scale, VALUE_SIZE, COLUMNS, NATIVE)


class Widening:
    """The tables that plan it, and its launches."""

    def __init__(self, shape: AttentionShape, prefill: PassBuffers) -> None:
        self._shape, self._items, device = shape, prefill.items, prefill.items.device
        self._block = _BLOCK.value, shape.kv_heads, shape.head_size + shape.value_size
        self._capacity = WIDENED_BYTES // (torch.Size(self._block).numel() * shape.dtype.itemsize)
        self._blocks = 0  # in the latest plan
        self.widened_items, self.direct_items = (torch.empty_like(self._items) for _ in range(2))
        self._sources = make_table(self._capacity, device)
        self.block_table = torch.arange(self._capacity, dtype=torch.int32, device=device)[:, None]

    @staticmethod
    def suits(shape: AttentionShape, prefill: PassBuffers, runtime: Runtime) -> bool:
        """It serves the Gluon kernel. Under batch invariance, every token must take one way."""
        plain = shape.dtype.itemsize == 2 and not (shape.latent or shape.key_parts[1])
        return shape.fp8_cache and plain and prefill.tile.hopper_keys > 0 and not runtime.invariant

    def plan(
        self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor, least: int, max_seq_len: int
    ) -> None:
        """After the prefill pass was planned, for requests of `least` tokens or more."""
        requests = seq_lens.shape[0]
        self._blocks = min(self._capacity, requests * ceil_div(max_seq_len, _BLOCK.value))
        _place_blocks_kernel[(requests + 1,)](
            query_start_loc, seq_lens, self._items, self.widened_items, self.direct_items,
            self._sources, requests, least, self._blocks, self._shape.window,
        )  # fmt: skip

    def widen(
        self,
        runtime: Runtime,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        block_table: torch.Tensor,
        v_scale: Scale,
    ) -> tuple[torch.Tensor, ...]:
        """The caches that `self.block_table` is for. The values have their scale."""
        shape, sizes = self._shape, (self._shape.head_size, self._shape.value_size)
        out = k_cache.new_empty((max(self._blocks, 1), *self._block), dtype=shape.dtype)
        _widen_blocks_kernel[(shape.kv_heads, len(out))](
            as_stored(k_cache), as_stored(v_cache), block_table, self._sources, out, v_scale,
            k_cache.stride()[:3], v_cache.stride()[:3], block_table.stride(0),
            k_cache.shape[1], *sizes, next_power_of_2(max(sizes)), runtime.limits.fp8,
            num_warps=8, **runtime.launch_options,
        )  # fmt: skip
        return out.split_with_sizes(sizes, 3)
