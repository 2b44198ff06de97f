"""The one form in which the kernels read a quantised weight, whatever checkpoint it came from."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.shapes import FLOAT_DTYPES, FP8, ceil_div

CHUNK = 128  # elements in one K step of a kernel, and the side of a block of FP8 scales
INT4_GROUPS = (32, 64, 128)
MXFP4_GROUP = 32
FP8_MAX = 448.0
_MAX_SPLIT_TILES = 512


@dataclass(frozen=True)
class QuantisedWeight:
    """A weight of [N, K], or [experts, N, K]. The functions below make one.

    A value is (code - zero) * scale. Four-bit codes are packed so that one shift of a row's words
    gives 32 neighbours: bits 4p to 4p + 3 of a chunk's word j hold its input 32p + j.
    """

    kind: str  # "fp8", "int4" or "mxfp4"
    k: int
    group: int  # inputs that share a scale; 0 for all
    codes: torch.Tensor  # int16 words of [..., N, K / 2], or of [..., chunks * 32]
    scales: torch.Tensor  # [..., N or blocks of them, groups]
    zeros: torch.Tensor | None  # bytes of [..., N, groups]; INT4 without them has 8
    semaphores: torch.Tensor  # for split-K, so a weight serves one stream at a time
    fp8_inputs: bool = False  # large batches may be quantised to FP8 too

    @property
    def n(self) -> int:
        return self.codes.shape[-2]

    @property
    def scale_rows(self) -> int:
        return 1 if self.scales.shape[-2] == self.n else CHUNK

    def check(self, name: str, shape: tuple[int | None, ...], x: torch.Tensor) -> None:
        """Raises a ValueError unless this has `shape`, and can multiply `x`."""
        check_tensor(name, self.codes, (*shape[:-1], None), (self.codes.dtype,), x.device)
        if shape[-1] not in (None, self.k):
            raise ValueError(f"{name} must have a K of {shape[-1]}, not {self.k}")
        if self.kind == "mxfp4" and x.dtype == torch.float16:
            raise ValueError(f"{name} is MXFP4, whose scales do not fit x's float16")


def count_groups(k: int, group: int) -> int:
    return ceil_div(k, group or k)


def _semaphores(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(_MAX_SPLIT_TILES, dtype=torch.int32)


def fp8_weight(
    codes: torch.Tensor, scales: torch.Tensor, *, fp8_inputs: bool = False, by_row: bool = False
) -> QuantisedWeight:
    """`scales` has a row for each output, with one fp32 number, or one for each 128 inputs.

    Blocks of 128 equal rows of the latter are stored once, unless `by_row` is set.
    """
    check_tensor("codes", codes, None, (FP8,), codes.device)
    *rows, k = codes.shape
    if k % 16 or not k:
        raise ValueError(f"codes must have a K that is a multiple of 16, not {k}")
    group = CHUNK if scales.shape[-1] > 1 else 0
    shape = (*rows, count_groups(k, group))
    check_tensor("scales", scales, shape, (torch.float32,), codes.device)
    blocks = scales[..., ::CHUNK, :]
    if group and not by_row and not codes.is_meta:
        repeated = blocks.repeat_interleave(CHUNK, -2)[..., : rows[-1], :]
        scales = blocks if torch.equal(repeated, scales) else scales
    elif group and not by_row:
        scales = blocks
    stored = codes.contiguous().view(torch.int16), scales.contiguous(), None
    return QuantisedWeight("fp8", k, group, *stored, _semaphores(codes), fp8_inputs)


def _pack(codes: torch.Tensor) -> torch.Tensor:
    planes = F.pad(codes, (0, -codes.shape[-1] % CHUNK)).unflatten(-1, (-1, 2, 2, CHUNK // 4))
    halves = planes[..., 0, :] | planes[..., 1, :] << 4  # [..., chunk, byte of a word, word]
    return halves.mT.flatten(-3).contiguous().view(torch.int16)


def int4_weight(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
) -> QuantisedWeight:
    """`codes` and `zeros` are bytes from 0 to 15. `group` is 32, 64, 128, or 0 for a whole row."""
    check_tensor("codes", codes, None, (torch.uint8,), codes.device)
    if group and group not in INT4_GROUPS:
        raise ValueError(f"group must be one of {INT4_GROUPS} or 0, not {group}")
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, group))
    check_tensor("scales", scales := scales.contiguous(), shape, FLOAT_DTYPES, codes.device)
    if zeros is not None:
        check_tensor("zeros", zeros := zeros.contiguous(), shape, (torch.uint8,), codes.device)
    return QuantisedWeight("int4", k, group, _pack(codes), scales, zeros, _semaphores(codes))


def mxfp4_weight(codes: torch.Tensor, exponents: torch.Tensor) -> QuantisedWeight:
    """`codes` has an E2M1 number in each byte, and each 32 are scaled by 2 ** (exponent - 127)."""
    check_tensor("codes", codes, None, (torch.uint8,), codes.device)
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, MXFP4_GROUP))
    check_tensor("exponents", exponents, shape, (torch.uint8,), codes.device)
    stored = _pack(codes), exponents.contiguous(), None
    return QuantisedWeight("mxfp4", k, MXFP4_GROUP, *stored, _semaphores(codes))


def quantise_to_fp8(
    weight: torch.Tensor, rows: int, group: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`fp8_weight`'s arguments for a matrix, with a scale for each `rows` by `group`; 0 is all."""
    n, k = weight.shape
    rows, group = rows or n, group or k
    padded = F.pad(weight.float(), (0, -k % group, 0, -n % rows))
    blocks = padded.unflatten(1, (-1, group)).unflatten(0, (-1, rows))
    largest = blocks.abs().amax((1, 3)).clamp(min=1e-12)
    scales = (largest / FP8_MAX).repeat_interleave(rows, 0)[:n]
    # The codes come from the unpadded weight, so that the checkpoint check can follow them.
    divisors = scales if scales.shape[1] == 1 else scales.repeat_interleave(group, 1)[:, :k]
    return (weight.float() / divisors).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scales
