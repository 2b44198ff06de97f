"""The public constructors of quantised weights. They check arguments, and the format packs."""

import torch

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.matmul.formats import fp8, grouped_int8, int4, int8, mxfp4, mxfp8, nvfp4
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight, count_groups
from vllm_plugin.ops.shapes import FLOAT_DTYPES, FP8


def _check_bytes(codes: torch.Tensor, dtype: torch.dtype) -> None:
    """Check eight-bit codes, whose rows the kernels read 16 bytes at a time."""
    check_tensor("codes", codes, None, (dtype,), codes.device)
    if (k := codes.shape[-1]) % 16 or not k:
        raise ValueError(f"codes must have a K that is a multiple of 16, not {k}")


def _check_groups(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Check the scales and zero points of integer codes, and return them contiguous."""
    if group and group not in int4.INT4_GROUPS:
        raise ValueError(f"group must be one of {int4.INT4_GROUPS} or 0, not {group}")
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, group))
    check_tensor("scales", scales := scales.contiguous(), shape, FLOAT_DTYPES, codes.device)
    if zeros is not None:
        check_tensor("zeros", zeros := zeros.contiguous(), shape, (codes.dtype,), codes.device)
    return scales, zeros


def fp8_weight(
    codes: torch.Tensor, scales: torch.Tensor, *, fp8_inputs: bool = False, by_row: bool = False
) -> QuantisedWeight:
    """Make an FP8 weight from E4M3 codes of [..., N, K].

    `scales` has a row for each of the weight's, with one fp32 number, or one for each 128 of K.
    Blocks of 128 equal rows of the latter are stored once, unless `by_row` is set.
    """
    _check_bytes(codes, FP8)
    *rows, k = codes.shape
    group = CHUNK if scales.shape[-1] > 1 else 0
    shape = (*rows, count_groups(k, group))
    check_tensor("scales", scales, shape, (torch.float32,), codes.device)
    return fp8.pack(codes, scales, fp8_inputs=fp8_inputs, by_row=by_row)


def int4_weight(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
) -> QuantisedWeight:
    """Make an INT4 weight from codes of [..., N, K].

    `codes` and `zeros` are bytes from 0 to 15; without `zeros`, the zero point is 8. `group` is 32,
    64, 128, or 0 for a whole row.
    """
    check_tensor("codes", codes, None, (torch.uint8,), codes.device)
    return int4.pack(codes, *_check_groups(codes, scales, zeros, group), group)


def int8_weight(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    group: int = 0,
    *,
    int8_inputs: bool = False,
) -> QuantisedWeight:
    """Make an INT8 weight from signed codes of [..., N, K], and signed zero points if it has any.

    `group` is 32, 64, 128, or 0 for a whole row. `int8_inputs` needs whole rows and no zero points.
    """
    _check_bytes(codes, torch.int8)
    scales, zeros = _check_groups(codes, scales, zeros, group)
    if not group and zeros is None:
        return int8.pack(codes, scales.float(), int8_inputs=int8_inputs)
    if int8_inputs:
        raise ValueError("int8_inputs needs one scale for each row, and no zero points")
    return grouped_int8.pack(codes, scales, zeros, group)


def mxfp4_weight(codes: torch.Tensor, exponents: torch.Tensor) -> QuantisedWeight:
    """Make an MXFP4 weight from codes of [..., N, K].

    `codes` has an E2M1 number in each byte, and each 32 are scaled by 2 ** (exponent - 127).
    """
    check_tensor("codes", codes, None, (torch.uint8,), codes.device)
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, mxfp4.MXFP4_GROUP))
    check_tensor("exponents", exponents, shape, (torch.uint8,), codes.device)
    return mxfp4.pack(codes, exponents)


def mxfp8_weight(codes: torch.Tensor, exponents: torch.Tensor) -> QuantisedWeight:
    """Make an MXFP8 weight from E4M3 codes of [..., N, K], scaled as MXFP4's are."""
    _check_bytes(codes, FP8)
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, mxfp8.MXFP8_GROUP))
    check_tensor("exponents", exponents, shape, (torch.uint8,), codes.device)
    return mxfp8.pack(codes, exponents)


def nvfp4_weight(
    codes: torch.Tensor, scales: torch.Tensor, row_scales: torch.Tensor
) -> QuantisedWeight:
    """Make an NVFP4 weight from codes of [..., N, K].

    `codes` has an E2M1 number in each byte, and `scales` an E4M3 number for each 16. `row_scales`,
    fp32 [..., N, 1], holds the global scale of the matrix that each row comes from.
    """
    check_tensor("codes", codes, None, (torch.uint8,), codes.device)
    *rows, k = codes.shape
    check_tensor(
        "scales", scales, (*rows, count_groups(k, nvfp4.NVFP4_GROUP)), (FP8,), codes.device
    )
    check_tensor("row_scales", row_scales, (*rows, 1), (torch.float32,), codes.device)
    return nvfp4.pack(codes, scales, row_scales)
