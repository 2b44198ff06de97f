"""Each format's tensors as they lie on disk, and their conversion to a `QuantisedWeight`."""

from dataclasses import replace
from typing import NamedTuple

import torch

from vllm_plugin.layers.quantised.schemes import Scheme
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight, count_groups
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.shapes import FP8

_EXPERTS_AT_ONCE = 8  # Unpacked codes take several times the memory.
_SYMMETRIC_ZEROS = 0x77777777, 0x88888888 - (1 << 32)  # as int32


class Stored(NamedTuple):
    """A checkpoint's matrix, described with N first."""

    role: str  # "codes", "scales", "zeros", "source" (quantised as it arrives) or "unused"
    dtype: torch.dtype
    columns: int = 0
    transposed: bool = False
    packing: int = 1  # outputs in one element


def stored_tensors(scheme: Scheme, k: int, dtype: torch.dtype) -> dict[str, Stored]:
    """List a layer's tensors by name.

    FP8 scales get a row for each output as they load, so that any shard has its own.
    """
    groups, words = count_groups(k, scheme.group), torch.int32
    fp8_codes, fp8_scales = Stored("codes", FP8, k), Stored("scales", torch.float32, groups)
    packed_zeros = Stored("zeros", words, groups, packing=8)
    return {
        "fp8": {
            "weight": fp8_codes,
            scheme.scale_name: fp8_scales,
            "input_scale": Stored("unused", torch.float32),  # Each batch gets its own.
        },
        "online": {
            "weight": Stored("source", dtype),
            "weight_codes": fp8_codes,
            "weight_scale": fp8_scales,
        },
        "awq": {
            "qweight": Stored("codes", words, k, transposed=True, packing=8),
            "scales": Stored("scales", dtype, groups, transposed=True),
            "qzeros": packed_zeros._replace(transposed=True),
        },
        "gptq": {
            "qweight": Stored("codes", words, k // 8, transposed=True),
            "scales": Stored("scales", dtype, groups, transposed=True),
            "qzeros": Stored("unused", words),
        },
        "packed": {
            "weight_packed": Stored("codes", words, k // 8),
            "weight_scale": Stored("scales", dtype, groups),
            "weight_shape": Stored("unused", torch.int64),
            **({"weight_zero_point": packed_zeros} if scheme.zeros else {}),
        },
        "mxfp4": {
            "weight": Stored("codes", torch.uint8, k // 2),
            "weight_scale": Stored("scales", torch.uint8, groups),
        },
    }[scheme.layout]


def scales_by_row(scheme: Scheme, scales: torch.Tensor, n: int) -> torch.Tensor:
    """Repeat a whole matrix's FP8 scales for each of its rows, of which it has at most `n`."""
    scales = scales.float()  # Few ops take a checkpoint's E8M0.
    if scheme.rows == 0:
        return scales.reshape(1, 1).expand(n, 1)
    return scales.reshape(len(scales), -1).repeat_interleave(scheme.rows, 0)[:n]


def check_scales(scheme: Scheme, codes: torch.Size, scales: torch.Size) -> None:
    """Raise unless a checkpoint's FP8 matrix has as many scales as its settings say."""
    expected = (
        count_groups(codes[0], scheme.rows),
        count_groups(codes[1], scheme.group),
    )
    if (*scales, 1, 1)[:2] != expected:
        raise ValueError(
            f"a matrix of {list(codes)} needs a {scheme.scale_name} of {list(expected)}, "
            f"not {list(scales)}"
        )


def check_symmetric(qzeros: torch.Tensor) -> None:
    """Raise unless GPTQ's zero points are all 8, which its first format stores as 7."""
    if not (qzeros.is_meta or any((qzeros == word).all() for word in _SYMMETRIC_ZEROS)):
        raise ValueError("qzeros holds other zero points than 8, though the config says sym")


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Unpack four-bit codes along the last dimension, lowest first."""
    pairs = packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _from_awq(packed: torch.Tensor) -> torch.Tensor:
    """Unpack AWQ's words, which hold outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return _nibbles(packed).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT


def _convert(
    scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
) -> QuantisedWeight:
    if scheme.layout == "mxfp4":
        return weights.mxfp4_weight(_nibbles(codes), scales)
    if scheme.layout == "awq":
        assert zeros is not None
        codes, scales, zeros = _from_awq(codes), scales.mT, _from_awq(zeros)
    elif scheme.layout == "gptq":
        codes, scales = _nibbles(codes.mT), scales.mT
    else:
        codes, zeros = _nibbles(codes), None if zeros is None else _nibbles(zeros.mT).mT
    return weights.int4_weight(codes.contiguous(), scales, zeros, scheme.group)


def convert(scheme: Scheme, by_role: dict[str, torch.Tensor], by_row: bool) -> QuantisedWeight:
    """Convert a matrix or a stack. `by_row` keeps FP8 block scales once for each output."""
    codes = by_role["codes"]
    if scheme.kind == "fp8":
        scales = by_role["scales"]
        return weights.fp8_weight(codes, scales, fp8_inputs=scheme.fp8_inputs, by_row=by_row)
    if codes.ndim == 2:
        return _convert(scheme, **by_role)
    parts = [
        _convert(scheme, **{role: t[at : at + _EXPERTS_AT_ONCE] for role, t in by_role.items()})
        for at in range(0, len(codes), _EXPERTS_AT_ONCE)
    ]
    joined = {role: torch.cat([getattr(part, role) for part in parts]) for role in by_role}
    return replace(parts[0], **joined)  # type: ignore[arg-type]
