"""Many copies in one launch, between any addresses that a kernel can reach."""

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_plugin.ops.runtime import replaceable

# Not tuned. The bus is the limit, and the model's kernels need the other multiprocessors.
_PROGRAMS = 16
_TILE = 4096


@triton.jit(do_not_specialize=["count"])
def _copy_kernel(
    sources_ptr, targets_ptr, sizes_ptr, count, WORD_BYTES: tl.constexpr, TILE: tl.constexpr
):
    """The grid's first axis shares out the copies, and its second the tiles of one copy."""
    word = tl.pointer_type(tl.int64 if WORD_BYTES == 8 else tl.int8)
    for copy in range(tl.program_id(0), count, tl.num_programs(0)):
        source, target = tl.load(sources_ptr + copy).to(word), tl.load(targets_ptr + copy).to(word)
        words = tl.load(sizes_ptr + copy) // WORD_BYTES
        for tile in range(tl.program_id(1), tl.cdiv(words, TILE), tl.num_programs(1)):
            offsets = tl.cast(tile, tl.int64) * TILE + tl.arange(0, TILE)
            inside = offsets < words
            tl.store(target + offsets, tl.load(source + offsets, inside), inside)


@replaceable
def copy_ranges(
    sources: torch.Tensor,
    targets: torch.Tensor,
    sizes: torch.Tensor,
    device: torch.device,
) -> None:
    """Copy `sizes` bytes between each pair of addresses, all three given in int64 on the host."""
    if not len(sizes):
        return
    bits = np.bitwise_or.reduce((sources | targets | sizes).numpy())
    lanes = min(len(sizes), _PROGRAMS)
    on_device = [each.to(device, non_blocking=True) for each in (sources, targets, sizes)]
    _copy_kernel[lanes, _PROGRAMS // lanes](
        *on_device, len(sizes), WORD_BYTES=1 if bits % 8 else 8, TILE=_TILE, num_warps=8
    )
