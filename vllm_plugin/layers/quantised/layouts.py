"""Each format's tensors as they lie on disk, and their conversion to a `QuantisedWeight`."""

from dataclasses import replace
from typing import NamedTuple

import torch

from vllm_plugin.layers.quantised.schemes import Scheme
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight, count_groups
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.shapes import FP8

_EXPERTS_AT_ONCE = 8  # Unpacked codes take several times the memory.
_SYMMETRIC_ZEROS = {4: (0x77777777, 0x88888888), 8: (0x7F7F7F7F, 0x80808080)}  # by bits
_BYTES = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu  # which few ops take as they are


class Stored(NamedTuple):
    """A checkpoint's matrix, described with N first."""

    role: str  # a field of `QuantisedWeight`, "source" (quantised as it arrives) or "unused"
    dtype: torch.dtype
    columns: int = 0
    transposed: bool = False
    packing: int = 1  # outputs in one element


def stored_tensors(scheme: Scheme, k: int, dtype: torch.dtype) -> dict[str, Stored]:
    """List a layer's tensors by name.

    A scale of a matrix or a block gets a row for each output as it loads, so any shard has its own.
    """
    groups, words, per_word = count_groups(k, scheme.group), torch.int32, 32 // scheme.bits
    fp8_codes, fp32_scales = Stored("codes", FP8, k), Stored("scales", torch.float32, groups)
    packed_zeros = Stored("zeros", words, groups, packing=per_word)
    fp4_codes, exponents = (
        Stored("codes", torch.uint8, k // 2),
        Stored("scales", torch.uint8, groups),
    )
    fp8_scales, global_scale = Stored("scales", FP8, groups), Stored("row_scales", torch.float32, 1)
    of_inputs = Stored("unused", torch.float32)  # Inputs get scales from their batch, or need none.
    return {
        "fp8": {"weight": fp8_codes, scheme.scale_name: fp32_scales, "input_scale": of_inputs},
        "int8": {
            "weight": Stored("codes", torch.int8, k),
            "weight_scale": fp32_scales,
            "input_scale": of_inputs,
            "input_zero_point": of_inputs,
        },
        "grouped_int8": {
            "weight": Stored("codes", torch.int8, k),
            "weight_scale": Stored("scales", dtype, groups),
        },
        "online": {
            "weight": Stored("source", dtype),
            "weight_codes": fp8_codes,
            "weight_scale": fp32_scales,
        },
        "awq": {
            "qweight": Stored("codes", words, k, transposed=True, packing=per_word),
            "scales": Stored("scales", dtype, groups, transposed=True),
            "qzeros": packed_zeros._replace(transposed=True),
        },
        "gptq": {
            "qweight": Stored("codes", words, k // per_word, transposed=True),
            "scales": Stored("scales", dtype, groups, transposed=True),
            "qzeros": Stored("unused", words),
        },
        "packed": {
            "weight_packed": Stored("codes", words, k // per_word),
            "weight_scale": Stored("scales", dtype, groups),
            "weight_shape": Stored("unused", torch.int64),
            **({"weight_zero_point": packed_zeros} if scheme.zeros else {}),
        },
        "nvfp4": {
            "weight_packed": fp4_codes,
            "weight_scale": fp8_scales,
            "weight_global_scale": global_scale,  # which divides
            "input_global_scale": of_inputs,
        },
        "modelopt_nvfp4": {
            "weight": fp4_codes,
            "weight_scale": fp8_scales,
            "weight_scale_2": global_scale,
            "input_scale": of_inputs,
        },
        "gpt_oss": {"weight": fp4_codes, "weight_scale": exponents},
        "mxfp4": {"weight_packed": fp4_codes, "weight_scale": exponents},
        "mxfp8": {"weight": fp8_codes, "weight_scale": exponents},
    }[scheme.layout]


def as_stored(stored: Stored, tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that can be copied to its layout's dtype, or raise if it has another.

    Copying converts, which makes other numbers of packed codes, exponents or unquantised weights.
    """
    if tensor.dtype == stored.dtype:
        return tensor
    if tensor.dtype in _BYTES and stored.dtype == torch.uint8:
        return tensor.view(torch.uint8)
    if tensor.is_floating_point() and stored.dtype.is_floating_point:
        if stored.dtype.itemsize > 1 or tensor.is_meta:
            return tensor
        if stored.role == "codes" and tensor.to(FP8).float().equal(tensor.float()):  # only widened
            return tensor
    raise ValueError(f"the checkpoint's settings ask for {stored.dtype}, not {tensor.dtype}")


def scales_by_row(scheme: Scheme, scales: torch.Tensor, n: int) -> torch.Tensor:
    """Repeat a whole matrix's scales for each of its rows, of which it has at most `n`."""
    scales = scales.float()  # Few ops take a checkpoint's E8M0.
    if scheme.rows == 0:
        return scales.reshape(1, 1).expand(n, 1)
    return scales.reshape(len(scales), -1).repeat_interleave(scheme.rows, 0)[:n]


def check_scales(scheme: Scheme, codes: torch.Size, scales: torch.Size) -> None:
    """Raise unless a checkpoint's eight-bit matrix has as many scales as its settings say."""
    expected = (
        count_groups(codes[0], scheme.rows),
        count_groups(codes[1], scheme.group),
    )
    is_modelopts = scales == (expected[0], 1, expected[1], 1)
    if (*scales, 1, 1)[: max(2, len(scales))] != expected and not is_modelopts:
        raise ValueError(
            f"a matrix of {list(codes)} needs a {scheme.scale_name} of {list(expected)}, "
            f"not {list(scales)}"
        )


def check_symmetric(qzeros: torch.Tensor, bits: int) -> None:
    """Raise unless GPTQ's zero points are all in the middle. Its first format stores one less."""
    words = qzeros.long() & 0xFFFFFFFF
    if not (qzeros.is_meta or any((words == word).all() for word in _SYMMETRIC_ZEROS[bits])):
        middle = 1 << bits - 1
        raise ValueError(
            f"qzeros holds other zero points than {middle}, though the config says sym"
        )


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Unpack four-bit codes along the last dimension, lowest first."""
    pairs = packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _from_awq(packed: torch.Tensor) -> torch.Tensor:
    """Unpack AWQ's words, which hold outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return _nibbles(packed).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT


def _signed_bytes(packed: torch.Tensor) -> torch.Tensor:
    """Unpack eight-bit codes along the last dimension, and take 128 from each."""
    return (packed.flatten().view(torch.uint8) ^ 128).view(torch.int8).view(*packed.shape[:-1], -1)


def _convert_integers(
    scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
) -> QuantisedWeight:
    unpack = _nibbles if scheme.bits == 4 else _signed_bytes
    if scheme.layout == "awq":
        assert zeros is not None
        codes, scales, zeros = _from_awq(codes), scales.mT, _from_awq(zeros)
    elif scheme.layout == "gptq":
        codes, scales = unpack(codes.mT), scales.mT
    else:
        codes, zeros = unpack(codes), None if zeros is None else unpack(zeros.mT).mT
    make = weights.int4_weight if scheme.bits == 4 else weights.int8_weight
    return make(codes.contiguous(), scales, zeros, scheme.group)


def _convert_packed(scheme: Scheme, by_role: dict[str, torch.Tensor]) -> QuantisedWeight:
    if scheme.packs_integers:
        return _convert_integers(scheme, **by_role)
    codes, scales = _nibbles(by_role["codes"]), by_role["scales"]
    if (factors := by_role.get("row_scales")) is None:
        return weights.mxfp4_weight(codes, scales)
    if scheme.layout == "nvfp4":  # A head's padding has zeros.
        factors = torch.where(factors == 0, 0, 1 / factors)
    return weights.nvfp4_weight(codes, scales, factors)


def convert(scheme: Scheme, by_role: dict[str, torch.Tensor], by_row: bool) -> QuantisedWeight:
    """Convert a matrix or a stack. `by_row` keeps FP8 block scales once for each output."""
    codes, scales, quantises = by_role["codes"], by_role["scales"], scheme.quantised_inputs
    if scheme.layout in ("fp8", "online"):
        return weights.fp8_weight(codes, scales, fp8_inputs=quantises, by_row=by_row)
    if scheme.layout in ("int8", "grouped_int8"):
        return weights.int8_weight(codes, scales, None, scheme.group, int8_inputs=quantises)
    if scheme.layout == "mxfp8":
        return weights.mxfp8_weight(codes, scales)
    if codes.ndim == 2:
        return _convert_packed(scheme, by_role)
    parts = [
        _convert_packed(
            scheme, {role: t[at : at + _EXPERTS_AT_ONCE] for role, t in by_role.items()}
        )
        for at in range(0, len(codes), _EXPERTS_AT_ONCE)
    ]
    joined = {role: torch.cat([getattr(part, role) for part in parts]) for role in by_role}
    return replace(parts[0], **joined)  # type: ignore[arg-type]
