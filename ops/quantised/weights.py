"""The public constructors of quantised weights. They check arguments, and the format packs."""

import torch

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.matmul.formats import fp8, int4, mxfp4
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight, count_groups
from vllm_plugin.ops.shapes import FLOAT_DTYPES, FP8


def fp8_weight(
    codes: torch.Tensor, scales: torch.Tensor, *, fp8_inputs: bool = False, by_row: bool = False
) -> QuantisedWeight:
    """Make an FP8 weight from E4M3 codes of [..., N, K].

    `scales` has a row for each of the weight's, with one fp32 number, or one for each 128 of K.
    Blocks of 128 equal rows of the latter are stored once, unless `by_row` is set.
    """
    check_tensor("codes", codes, None, (FP8,), codes.device)
    *rows, k = codes.shape
    if k % 16 or not k:
        raise ValueError(f"codes must have a K that is a multiple of 16, not {k}")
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
    if group and group not in int4.INT4_GROUPS:
        raise ValueError(f"group must be one of {int4.INT4_GROUPS} or 0, not {group}")
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, group))
    check_tensor("scales", scales := scales.contiguous(), shape, FLOAT_DTYPES, codes.device)
    if zeros is not None:
        check_tensor("zeros", zeros := zeros.contiguous(), shape, (torch.uint8,), codes.device)
    return int4.pack(codes, scales, zeros, group)


def mxfp4_weight(codes: torch.Tensor, exponents: torch.Tensor) -> QuantisedWeight:
    """Make an MXFP4 weight from codes of [..., N, K].

    `codes` has an E2M1 number in each byte, and each 32 are scaled by 2 ** (exponent - 127).
    """
    check_tensor("codes", codes, None, (torch.uint8,), codes.device)
    *rows, k = codes.shape
    shape = (*rows, count_groups(k, mxfp4.MXFP4_GROUP))
    check_tensor("exponents", exponents, shape, (torch.uint8,), codes.device)
    return mxfp4.pack(codes, exponents)
