"""The Gluon kernels' inline PTX, run in NumPy, since no interpreter runs those kernels."""

import numpy as np
import pytest
import torch

from tests.ops.test_quantised import BF16, FP16, every_nvfp4_number, run_ptx
from vllm_plugin.ops.matmul.formats.bits import field_ptx
from vllm_plugin.ops.matmul.formats.int8 import spread_bytes_ptx
from vllm_plugin.ops.matmul.formats.mxfp4 import e2m1_ptx
from vllm_plugin.ops.matmul.formats.nvfp4 import codes_ptx, e5m3_ptx


def registers_of(tensor):
    return tensor.cpu().numpy().view(np.uint32).astype(int)


def halves_of(registers, dtype):
    return torch.from_numpy(registers.astype(np.uint32).view(np.int16)).view(dtype)


@pytest.mark.parametrize("plane", range(4))
def test_the_ptx_upcasts_every_e2m1_number_in_both_halves_of_a_register(plane):
    words = np.random.default_rng(0).integers(1 << 32, size=4096).astype(np.uint32)
    bits = run_ptx(e2m1_ptx(plane), {"$1": words.astype(int)})["$0"].astype(np.uint32)
    values = torch.from_numpy(bits.view(np.int16)).view(BF16).double() * 2.0**126
    codes = words.view(np.uint16) >> 4 * plane & 15
    expected = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    assert np.array_equal(values.numpy(), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("plane", range(4))
def test_no_nvfp4_word_spills_into_the_other_half_of_its_register(plane, dtype):
    ptx, words = codes_ptx(plane, dtype == FP16), np.arange(1 << 16)
    alone = run_ptx(ptx, {"$1": words})["$0"]
    assert np.array_equal(run_ptx(ptx, {"$1": words | 0xFFFF << 16})["$0"] & 0xFFFF, alone)
    assert np.array_equal(run_ptx(ptx, {"$1": words * 0x10001})["$0"], alone * 0x10001)


@pytest.mark.parametrize(("dtype", "rotation"), [(BF16, 28), (FP16, 25)])
def test_one_multiplication_gives_every_nvfp4_number_over_128(dtype, rotation):
    weight, values = every_nvfp4_number()
    words, scales, planes = registers_of(weight.codes), registers_of(weight.scales), []
    for plane in range(4):
        codes = halves_of(run_ptx(codes_ptx(plane, dtype == FP16), {"$1": words})["$0"], dtype)
        operands = {"$2": scales[:, plane // 2, None], "$3": (np.arange(32) & 16) // 2 + rotation}
        pairs = halves_of(run_ptx(e5m3_ptx(dtype == FP16), operands)["t"], dtype)
        planes.append(codes * pairs[:, plane % 2 :: 2])
    assert torch.equal(torch.cat(planes, 1).float() * 128 * weight.row_scales.cpu(), values.cpu())


@pytest.mark.parametrize(("dtype", "base"), [(BF16, 0x4300), (FP16, 0x6400)])
@pytest.mark.parametrize("half", range(2))
def test_the_ptx_upcasts_every_int8_number_in_every_place(half, dtype, base):
    codes = (torch.arange(256)[:, None] + 3 * torch.arange(16)).to(torch.int8)
    operands = {f"${4 + at}": each for at, each in enumerate(registers_of(codes).T)}
    outputs = run_ptx(spread_bytes_ptx(half), operands)
    spread = np.stack([outputs[f"${at}"] for at in range(4)], 1)
    low, sign = (
        halves_of(run_ptx(field_ptx(0, mask, base), {"$1": spread})["$0"], dtype)
        for mask in (0x7F, 0x80)
    )
    assert torch.equal(low - sign, codes[:, 8 * half : 8 * half + 8].to(dtype))
