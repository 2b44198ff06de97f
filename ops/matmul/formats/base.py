"""What a weight format provides, and the weight that the kernels read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.precision import widen
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div

CHUNK = 128  # elements in one K step of a kernel, and the side of a block of FP8 scales
_MAX_SPLIT_TILES = 512


class WeightFormat(str):
    """A format of quantised weights. Each is a subclass with one instance, made from its name.

    The kernels take it as a constexpr. It is a string because Triton 3.6 writes constexprs
    as JSON whenever a compile hook is set, which fails for a `@triton.jit` function.

    `dequantise(words, scales_ptr, zeros_ptr, scale_row, chunk, dtype, GROUP, GROUPS, PACKED_PTX)`
    is such a function. It turns one chunk's int16 words, [BLOCK_N, 8 * bits], into [BLOCK_N, 128]
    values of `dtype`. `scale_row`, [BLOCK_N, 1], is the offset of each row's GROUPS scales and zero
    points. It must read no global constant, or Triton 3.6's hash of it varies between processes.

    Hopper's kernels run a format that has either of two more such functions. Both return one plane
    of a chunk in `dtype`, shaped as its words: 32 neighbouring codes of four bits, or with eight
    bits the first or last 8 of every 16. Gluon calls them, so they may hold inline PTX, and must
    make no tensor from a shape, which would lack a layout.

    - `hopper_dequantise(words, column, groups, PLANE, dtype)` applies the scales. `column` counts
      along the words, and `groups` has (scale,) or (scale, zero point) for each group of the chunk.
      The persistent kernel needs it of every four-bit format.
    - `hopper_upcast(words, zero, PLANE, dtype)` leaves the scales out; `zero` may be None. The
      small-M kernel prefers it, and scales each group's sum. With `chunk_scales`, it needs
      `hopper_plane_scale(scales, PLANE)` too, which takes a plane's fp32 scale from that integer.
    """

    bits: ClassVar[int]  # of a code: 8 or a smaller power of two
    dequantise: ClassVar[Any]
    # `dequantise` leaves out the scales, one for each row or chunk, and the kernel applies them.
    scales_accumulator: ClassVar[bool] = False
    e4m3: ClassVar[bool] = False  # FP8 tensor cores take the codes as they are.
    hopper_dequantise: ClassVar[Any] = None
    hopper_upcast: ClassVar[Any] = None
    hopper_plane_scale: ClassVar[Any] = None
    hopper_row_factor: ClassVar[float] = 1.0  # Hopper's kernels multiply `row_scales` by it.
    hopper_min_block_m: ClassVar[int] = 16  # of the persistent kernel's tiles for experts
    # If scales are bytes, the integer as which those kernels load all of a chunk's.
    chunk_scales: ClassVar[torch.dtype | None] = None
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOAT_DTYPES  # of x; they must hold the scales
    # By (arch, BLOCK_M), where ptxas would hold the portable kernel to so few that it spills.
    max_registers: ClassVar[Mapping[tuple[str, int], int]] = {}
    # `make_sample`'s options, by a name for tests. The conformance checks take the first.
    samples: ClassVar[Mapping[str, Mapping[str, Any]]]

    @property
    def on_hopper(self) -> bool:
        """Say whether Hopper's kernels can read this format."""
        return self.hopper_dequantise is not None or self.hopper_upcast is not None

    @property
    def functions(self) -> list[Any]:
        """List the `@triton.jit` functions that it gives the kernels."""
        on_hopper = self.hopper_dequantise, self.hopper_upcast, self.hopper_plane_scale
        return [self.dequantise, *(each for each in on_hopper if each is not None)]

    @property
    def cache_key(self) -> str:
        """Return what Triton's kernel cache hashes for this constexpr: all that a kernel reads."""
        facts = self, self.bits, self.scales_accumulator, self.e4m3, self.hopper_row_factor
        return "-".join([*map(str, facts), *(each.cache_key for each in self.functions)])

    def values(self, weight: "QuantisedWeight") -> torch.Tensor:
        """Dequantise a weight on torch, in the references' precision."""
        raise NotImplementedError

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple["QuantisedWeight", torch.Tensor]:
        """Make a random weight and its values in float64, whose rows have norms near 1."""
        raise NotImplementedError


@dataclass(frozen=True)
class QuantisedWeight:
    """A weight of [N, K], or [experts, N, K], whose values are (code - zero) * scale."""

    format: WeightFormat
    k: int
    group: int  # elements along K that share a scale; 0 for all
    codes: torch.Tensor  # contiguous int16 words of [..., N, words]; a row may be padded to chunks
    scales: torch.Tensor  # [..., N or blocks of 128 rows, groups]
    zeros: torch.Tensor | None  # [..., N, groups]
    semaphores: torch.Tensor  # for split-K, so a weight serves one stream at a time
    fp8_inputs: bool = False  # large batches may be quantised to FP8 too
    int8_inputs: bool = False  # or to INT8
    row_scales: torch.Tensor | None = None  # fp32 [..., N, 1], a second factor of each row's values

    @property
    def n(self) -> int:
        return self.codes.shape[-2]

    @property
    def scale_rows(self) -> int:
        """The rows of the weight that share a row of scales."""
        return 1 if self.scales.shape[-2] == self.n else CHUNK

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that hold its values, by their fields' names."""
        fields = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "row_scales")}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def of_expert(self, expert: int) -> "QuantisedWeight":
        """Return one matrix of [experts, N, K]."""
        matrices: dict[str, Any] = {name: each[expert] for name, each in self.tensors().items()}
        return replace(self, **matrices)

    def check(self, name: str, shape: tuple[int | None, ...], x: torch.Tensor) -> None:
        """Raise a ValueError unless this has `shape`, and can multiply `x`."""
        check_tensor(name, self.codes, (*shape[:-1], None), (self.codes.dtype,), x.device)
        if shape[-1] not in (None, self.k):
            raise ValueError(f"{name} must have a K of {shape[-1]}, not {self.k}")
        if x.dtype not in self.format.dtypes:
            label, dtype = self.format.upper(), str(x.dtype).removeprefix("torch.")
            raise ValueError(f"{name} is {label}, whose scales do not fit x's {dtype}")


def count_groups(k: int, group: int) -> int:
    return ceil_div(k, group or k)


def make_semaphores(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(_MAX_SPLIT_TILES, dtype=torch.int32)


def sample_scales(shape: tuple[int, ...], group: int, device: torch.device | str) -> torch.Tensor:
    """Draw a scale near K ** -0.5 for each group of a weight of `shape`."""
    *rows, k = shape
    return (torch.rand((*rows, count_groups(k, group)), device=device) + 0.5) * k**-0.5


def per_element(by_group: torch.Tensor, k: int, group: int) -> torch.Tensor:
    """Repeat each group's number along K, in the references' precision."""
    return widen(by_group).repeat_interleave(group or k, -1)[..., :k]
