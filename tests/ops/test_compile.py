"""Every kernel compiles, at the tiles that would be chosen, for chips that are not here."""

import json
import re
from pathlib import Path

import pytest

from tests.ops.offline_compiler import CHIPS
from tests.ops.wgmma_races import races
from tests.support import run_python
from vllm_plugin import ops

SOURCES = [path.read_text() for path in Path(ops.__file__).parent.rglob("*.py")]
KERNELS = set(re.findall(r"\b(\w+_kernel)\[", "".join(SOURCES)))  # all that are launched
ON_HOPPER = {"hopper_attention_kernel", "_place_blocks_kernel", "_upcast_blocks_kernel"}
ON_HOPPER |= {"quantised_small_m_kernel", "persistent_matmul_kernel", "_gather_by_expert_kernel"}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("extent", ["usual", pytest.param("variants", marks=pytest.mark.slow)])
def test_kernels_compile_fit_shared_memory_and_ignore_the_batch_size(chip, extent):
    report = json.loads(run_python("-m", "tests.ops.offline_compiler", chip, extent).stdout)
    limits = CHIPS[chip][1]
    unused = set() if limits.dependent_launch else {"spacer_kernel"}
    unused |= set() if chip == "sm_90" else ON_HOPPER
    unused |= set() if limits.fp8 else {"_quantise_activations_kernel", "_latent_values_kernel"}
    assert {name for name, _ in report["shared"]} == KERNELS - unused
    limit = limits.shared_memory
    assert [(name, used) for name, used in report["shared"] if used > limit] == []
    assert report["late"] == []
    assert report["races"] == []


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_quantised_matmuls_fit_and_spill_nothing(chip):
    report = json.loads(run_python("-m", "tests.ops.offline_quantised", chip).stdout)
    kernels = report["kernels"]
    assert [k for k in kernels if k["shared"] > CHIPS[chip][1].shared_memory] == []
    assert [k for k in kernels if k["spilled"] or k["races"]] == []
    assert report["late"] == 0
    in_integers = [k for k in kernels if "INT8 inputs" in k["case"] and not k["small M"]]
    assert {k["integer MMA"] for k in in_integers} == {True}
    if chip == "sm_90":
        assert [k for k in kernels if k["16 bits"] and not (k["wgmma"] or k["small M"])] == []


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["IMAD.MOV.U32 R10, RZ, RZ, R3"])])
def test_a_write_under_a_running_wgmma_is_found(pending, found):
    listing = f"""
        /*0100*/ IMAD.MOV.U32 R10, RZ, RZ, R3 ;
        /*0110*/ HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
        /*0120*/ WARPGROUP.DEPBAR.LE gsb0, {pending:#x} ;
        /*0130*/ @P0 BRA 0x100 ;
    """
    assert races(listing) == found


def test_our_kernels_for_a_replaced_op_are_not_precompiled():
    recorded = run_python("-m", "tests.ops.offline_replaced").stdout.splitlines()
    assert recorded == ["_norm_kernel _activation_kernel", *["_activation_kernel"] * 2]
