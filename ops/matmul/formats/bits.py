"""The formats' shared bit operations. They upcast by moving bits, as a GPU converts too slowly.

Four-bit codes are packed so that one shift of a row's words gives a plane of 32 neighbours: bits 4p
to 4p + 3 of a chunk's word j hold its element 32p + j.

With PACKED_PTX, inline PTX does to both halves of a register what the portable code does to one.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.matmul.formats.base import CHUNK
from vllm_plugin.ops.precision import wide_dtype


def has_packed_ptx(limits: DeviceLimits) -> bool:
    """Say whether kernels for this device can hold inline PTX."""
    return limits.arch.startswith("sm_") and not interpreter.is_on()


@triton.constexpr_function
def field_ptx(shift, mask, ones):
    """Write the PTX of `extract_field`, for both halves of a register."""
    move = f"shl.b32 $0, $1, {shift}" if shift >= 0 else f"shr.b32 $0, $1, {-shift}"
    return f"{move}; lop3.b32 $0, $0, {mask * 0x10001:#x}, {ones * 0x10001:#x}, 0xea;"


@triton.jit
def extract_field(
    words, SHIFT: tl.constexpr, MASK: tl.constexpr, ONES: tl.constexpr, PACKED_PTX: tl.constexpr
):
    """Compute words << SHIFT & MASK | ONES. MASK must drop the bits that the shift brings in."""
    if PACKED_PTX:
        PTX: tl.constexpr = field_ptx(SHIFT, MASK, ONES)
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    elif SHIFT >= 0:
        bits = (words.to(tl.int32) << SHIFT & MASK | ONES).to(tl.int16)
    else:
        bits = (words.to(tl.int32) >> -SHIFT & MASK | ONES).to(tl.int16)
    return bits


@triton.constexpr_function
def counting_base(dtype):
    """Return the bits of 1024 in fp16 or of 128 in bf16, whose mantissas count in ones."""
    return 0x6400 if dtype == tl.float16 else 0x4300


@triton.jit
def biased_field(words, SHIFT: tl.constexpr, MASK: tl.constexpr, dtype: tl.constexpr):
    """Upcast the integer words << SHIFT & MASK, plus `counting_base`, in PTX."""
    return extract_field(words, SHIFT, MASK, counting_base(dtype), True).to(dtype, bitcast=True)


def pack_planes(codes: torch.Tensor) -> torch.Tensor:
    """Pack four-bit codes, one in each byte, into int16 words. K is padded to whole chunks."""
    planes = F.pad(codes, (0, -codes.shape[-1] % CHUNK)).unflatten(-1, (-1, 2, 2, CHUNK // 4))
    halves = planes[..., 0, :] | planes[..., 1, :] << 4  # [..., chunk, byte of a word, word]
    return halves.mT.flatten(-3).contiguous().view(torch.int16)


def unpack_planes(words: torch.Tensor, k: int) -> torch.Tensor:
    """Return the first `k` codes of each row that `pack_planes` made, one in each integer."""
    chunks = words.unflatten(-1, (-1, CHUNK // 4))
    return torch.cat([chunks >> 4 * plane & 0xF for plane in range(4)], -1).flatten(-2)[..., :k]


@triton.jit
def plane_group(scale_row, chunk, PLANE: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr):
    """Return the offset of each row's scale and zero point for one plane of a chunk."""
    at = scale_row
    if GROUP > 0:
        at += tl.minimum(chunk * (128 // GROUP) + PLANE * 32 // GROUP, GROUPS - 1)
    return at


@triton.jit
def join_planes(planes):
    """Join four planes of [BLOCK_N, 32] into [BLOCK_N, 128]. Each value stays in its thread."""
    joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    return tl.reshape(tl.permute(joined, [0, 2, 3, 1]), [planes[0].shape[0], 128])


@triton.jit
def spread_groups(groups, WIDTH: tl.constexpr):
    """Give each of one, two or four [BLOCK_N, 1] an equal run of WIDTH columns.

    Selecting by a column's index would send the MMA's operand through shared memory.
    """
    COUNT: tl.constexpr = len(groups)
    ROWS: tl.constexpr = groups[0].shape[0]
    if COUNT == 1:
        joined = groups[0]
    elif COUNT == 2:
        joined = tl.join(groups[0], groups[1])
    else:
        joined = tl.join(tl.join(groups[0], groups[2]), tl.join(groups[1], groups[3]))
    runs = tl.broadcast_to(tl.reshape(joined, [ROWS, COUNT, 1]), [ROWS, COUNT, WIDTH // COUNT])
    return tl.reshape(runs, [ROWS, WIDTH])


@triton.jit
def upcast_e2m1(words, PLANE: tl.constexpr, PACKED_PTX: tl.constexpr):
    """Upcast a plane of E2M1 codes to bf16. Multiplying corrects the exponent's bias."""
    bits = extract_field(words, 6 - 4 * PLANE, 7 << 6, 0, PACKED_PTX)
    bits |= extract_field(words, 12 - 4 * PLANE, 0x8000, 0, PACKED_PTX)
    rebias = tl.full([1, 1], 2.0**126, tl.bfloat16)
    return bits.to(tl.bfloat16, bitcast=True) * rebias


@triton.jit
def upcast_e8m0(exponent):
    """Return 2 ** (exponent - 127) in bf16."""
    return (exponent.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)


@triton.jit
def e8m0_scale(exponents, byte, dtype: tl.constexpr):
    """Return a scale in bf16 or fp32, from the word that has a chunk's four exponents."""
    exponent = exponents >> 8 * byte & 0xFF
    bits = (exponent << 23) if dtype == tl.float32 else (exponent << 7).to(tl.int16)
    return bits.to(dtype, bitcast=True)


def e2m1_values(codes: torch.Tensor) -> torch.Tensor:
    """Return the numbers that E2M1 codes stand for, in the references' precision."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=wide_dtype(), device=codes.device)
    return torch.cat([sizes, -sizes])[codes.long()]
