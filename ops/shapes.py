"""Layer shapes: the static sizes that may decide tiles and be compiled into kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn
MIN_NORMAL = 2.0**-126  # of fp32; a GPU may take a smaller number for 0
MAX_HEAD_SIZE = 512
MAX_REST_SIZE = 128  # of `AttentionShape.rest_size`
MAX_WINDOW = 1 << 30  # It holds any sequence, and sums with it stay within int32.
BLOCK_SIZE_MULTIPLE = 16
# Upper bounds on M. All batches in a bucket share one matmul tile, and so one kernel.
M_BUCKETS = (1, 8, 16, 32, 64)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    # Triton's own takes microseconds a call, which adds up on the launch path.
    return 1 << max(n - 1, 0).bit_length()


def powers_of_2(low: int, high: int) -> list[int]:
    """List the power-of-two buckets from the one that holds `low` to the one that holds `high`."""
    return [1 << power for power in range((low - 1).bit_length(), (high - 1).bit_length() + 1)]


def padded_head_size(size: int) -> int:
    """Pad a head size to a tile's width: a power of two that tl.dot accepts."""
    return max(16, next_power_of_2(size))


def m_bucket(rows: int) -> int | None:
    """Return the M bucket that holds `rows`, or None if the batch is empty or compute-bound."""
    return next((bucket for bucket in M_BUCKETS if 0 < rows <= bucket), None)


class ProductShape(NamedTuple):
    """A matmul's shape: a weight of [N, K], with a norm before it or a gated activation after."""

    columns: int  # N, gate and up together if `gated`
    depth: int  # K
    dtype: torch.dtype
    norm: bool = False
    gated: bool = False


@dataclass(frozen=True)
class AttentionShape:
    """An attention layer's shape. Layers of equal shape can share one plan."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None = None
    rest_size: int = 0  # more query and key channels in tensors of their own: MLA's rope part
    latent: bool = False  # absorbed MLA: the keys, without that part, are also the values
    fp8_cache: bool = False  # plans are then faster on an FP8 cache, and as right on any

    def __post_init__(self) -> None:
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads:
            raise ValueError(
                f"q has {self.heads} heads, which is no multiple of k_cache's {self.kv_heads}"
            )
        for name, size in ("k_cache", self.head_size), ("v_cache", self.value_size):
            if not 0 < size <= MAX_HEAD_SIZE:
                raise ValueError(f"{name} has head size {size}; the most is {MAX_HEAD_SIZE}")
        if self.dtype not in FLOAT_DTYPES:
            raise ValueError(f"dtype must be one of {FLOAT_DTYPES}, not {self.dtype}")
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, or None, not {self.window}")
        if self.window is not None and self.window > MAX_WINDOW:
            object.__setattr__(self, "window", MAX_WINDOW)
        if not 0 <= self.rest_size <= MAX_REST_SIZE:
            raise ValueError(f"k_rest has {self.rest_size} channels; the most is {MAX_REST_SIZE}")

    @property
    def group(self) -> int:
        """Return the GQA group size: the query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def key_parts(self) -> tuple[int, int]:
        """Split the key's channels between two tiles. A head of 192 is 128 and 64, not 256."""
        main = next_power_of_2(self.head_size) // 2
        if self.rest_size or self.latent or main < 128 or self.head_size > main + main // 2:
            return self.head_size, self.rest_size
        return main, self.head_size - main

    @property
    def tile_columns(self) -> tuple[int, ...]:
        """Return the padded widths of the tiles of a key's two parts, and of a value.

        Below 64, a tile's layout in shared memory depends on its width. ptxas 12.8 miscompiles two
        matmuls that read different layouts at one address, so all tiles get the same.
        """
        sizes = *self.key_parts, self.value_size
        min_width = min(max(sizes), 64)
        return tuple(padded_head_size(size and max(size, min_width)) for size in sizes)


class ExpertsShape(NamedTuple):
    """An MoE layer's shape."""

    experts: int
    hidden: int  # hidden size
    inner: int  # intermediate size of one expert
    top_k: int
    dtype: torch.dtype
