"""What is fixed about a layer, and so may decide its tiles and be compiled into its kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn
LEAST_NORMAL = 2.0**-126  # of fp32; a GPU may take a smaller number for 0
MAX_HEAD_SIZE = 512
MAX_REST_SIZE = 128
MAX_WINDOW = 1 << 30  # It holds any sequence, and sums with it stay within int32.
BLOCK_SIZE_MULTIPLE = 16
# A product has one tile, and so one kernel, for all batches up to each of these many rows.
ROW_CLASSES = (1, 8, 16, 32, 64)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    # Triton's own takes microseconds a call, which adds up on the launch path.
    return 1 << max(n - 1, 0).bit_length()


def doublings(least: int, most: int) -> list[int]:
    """The powers of two from the first that holds `least` to the first that holds `most`."""
    return [1 << power for power in range((least - 1).bit_length(), (most - 1).bit_length() + 1)]


def padded_head_size(size: int) -> int:
    """The width of a tile that holds one head: a power of two that tl.dot accepts."""
    return max(16, next_power_of_2(size))


def row_class(rows: int) -> int | None:
    """None for a batch that is empty, or large enough for arithmetic to be its limit."""
    return next((most for most in ROW_CLASSES if 0 < rows <= most), None)


class ProductShape(NamedTuple):
    """A weight of [columns, depth], with a norm before it or a gated activation after it."""

    columns: int
    depth: int
    dtype: torch.dtype
    norm: bool = False
    gated: bool = False


@dataclass(frozen=True)
class AttentionShape:
    """An attention layer. Layers of equal shape can share one plan."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None = None
    rest_size: int = 0  # more channels of each query and key, in tensors of their own
    latent: bool = False  # the keys, without that rest, are also the values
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
        """Query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def key_parts(self) -> tuple[int, int]:
        """The sizes of the two tiles that hold a key. A head of 192 is 128 and 64, not 256."""
        main = next_power_of_2(self.head_size) // 2
        if self.rest_size or self.latent or main < 128 or self.head_size > main + main // 2:
            return self.head_size, self.rest_size
        return main, self.head_size - main

    @property
    def tile_columns(self) -> tuple[int, ...]:
        """The widths of the tiles of a key's two parts, and of a value.

        Below 64, a tile's layout in shared memory depends on its width. ptxas 12.8 miscompiles two
        products that read different layouts at one address, so all tiles get the same.
        """
        sizes = *self.key_parts, self.value_size
        least = min(max(sizes), 64)
        return tuple(padded_head_size(size and max(size, least)) for size in sizes)


class ExpertsShape(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int
    dtype: torch.dtype
