"""Tuning the tiles of dense quantised matmuls, and the table's entries for them."""

import json
from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import randn
from tests.ops.offline_compiler import CHIPS
from tests.ops.test_quantised import BF16, OWN, check_linear, experts_of, needs_fp8
from tests.ops.test_stored_tiles import GONE, changed, write
from tests.ops.test_tuning import HOPPER, TABLE, VERSION_1
from tests.support import DEVICE, ROOT, run_python
from vllm_plugin import ops
from vllm_plugin.ops import runtime
from vllm_plugin.ops.matmul.activation_quant import QuantisedActivations
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.matmul.quantised import launch
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.tiles import PersistentTile, QuantisedMatmulShape, QuantisedTile, SmallMTile
from vllm_plugin.ops.tuning import sweep, trials
from vllm_plugin.ops.tuning.policy import TunedTiles
from vllm_plugin.ops.tuning.recording import CaseRecorder, describe
from vllm_plugin.ops.tuning.rules import tile_fault
from vllm_plugin.ops.tuning.table import Choice, DamagedTableError, Table

FP8, INT4, MXFP4, NVFP4, INT8 = (
    FORMATS[FORMATS.index(name)] for name in ("fp8", "int4", "mxfp4", "nvfp4", "grouped_int8")
)
PORTABLE = QuantisedMatmulShape(MXFP4, 4096, 4096, BF16, 32)
AWQ = QuantisedMatmulShape(INT4, 8192, 4096, BF16, 128, zeros=True, hopper=True)
BLOCKS = QuantisedMatmulShape(FP8, 8192, 4096, BF16, 128, 128, x_group=128, gated=True, hopper=True)
QUANTISED = {
    (PORTABLE, 16): Choice(QuantisedTile(16, 128, 8, 4, False), 1.2),
    (AWQ._replace(norm=True), 1): Choice(SmallMTile(16, 4, 128, True, prefetch=1024), 1.1),
    (BLOCKS, 64): Choice(PersistentTile(64, 64, 1, 3, 6, 128, 1, 0.5), 1.05),
    (AWQ, 32): Choice(None, 1.0),
}
# Written by the first release with quantised entries, and never to be rewritten.
SAMPLE = ROOT / "tests/ops/table-quantised.json"
# The portable kernel, with enough multiprocessors for split-K.
SPLITTING = replace(OWN, limits=replace(OWN.limits, tma=False, multiprocessors=24))
WITH_FP8 = replace(SPLITTING, limits=replace(SPLITTING.limits, fp8=True))


def test_quantised_entries_come_back_as_saved_and_so_does_the_stored_sample(tmp_path):
    table = replace(TABLE, quantised=QUANTISED)
    table.save(tmp_path / "table.json")
    for path in tmp_path / "table.json", SAMPLE:
        loaded = Table.load(path, HOPPER)
        assert loaded == table
        kinds = [type(choice.tile) for choice in loaded.quantised.values()]
        assert kinds == [QuantisedTile, SmallMTile, PersistentTile, type(None)]


def test_a_table_without_quantised_entries_is_saved_without_their_field(tmp_path):
    Table.load(VERSION_1).save(tmp_path / "table.json")
    assert "quantised" not in json.loads((tmp_path / "table.json").read_text())


def stored_sample():
    content = json.loads(SAMPLE.read_text())
    del content["version"], content["sha256"]
    return content


@pytest.mark.parametrize(
    ("index", "field", "values"),
    [
        (0, "shape.format", ["int3", 4, None, ["mxfp4"], GONE]),
        (0, "shape.x_group", [0, "128", False]),
        (0, "shape.hopper", [True, 0]),
        (0, "case", [8, 32, 128, "decode"]),
        (0, "tile.block_m", [8, 64, 16.0]),
        (0, "tile.block_n", [0, 8, 96, 256]),
        (0, "tile.warps", [0, 3, 16]),
        (0, "tile.stages", [0, 9, GONE]),
        (0, "tile.fp8_inputs", [True]),
        (0, "tile.max_registers", [24, 255]),
        (1, "case", [8, 16]),  # A staged x has one row.
        (1, "shape.k", [32_768]),  # too long to stage
        (1, "tile.block_n", [8, 64]),
        (1, "tile.stages", [3]),
        (2, "case", [8]),
        (2, "shape.format", ["int4"]),
        (2, "tile.registers", [80]),
        (2, "tile.resident", [2]),
        (2, "tile.wide", [True]),
    ],
)
def test_a_bad_quantised_entry_is_ignored_alone_and_survives_saving(tmp_path, index, field, values):
    for value in values:
        content = stored_sample()
        content["quantised"][index] = bad = changed(content["quantised"][index], field, value)
        table = Table.load(path := write(tmp_path / "table.json", content), HOPPER)
        assert [each.entry for each in table.ignored] == [bad], value
        assert len(table.quantised) == len(QUANTISED) - 1
        table.save(path)
        assert Table.load(path, HOPPER) == table


def test_a_quantised_field_that_is_no_list_is_damage(tmp_path):
    with pytest.raises(DamagedTableError, match="'quantised'"):
        Table.load(write(tmp_path / "table.json", stored_sample() | {"quantised": {}}))


def test_a_quantised_tile_must_suit_the_card():
    deep, persistent = QuantisedTile(64, 128, 8, 4, False), QUANTISED[BLOCKS, 64].tile
    assert tile_fault(PORTABLE, 64, deep, HOPPER) is None
    assert "shared memory" in tile_fault(PORTABLE, 64, deep, CHIPS["sm_89"][1])
    assert tile_fault(BLOCKS, 64, persistent._replace(chunk_time=9.0), HOPPER) is None
    assert "is for Hopper" in tile_fault(BLOCKS, 64, persistent, CHIPS["sm_100"][1])


def test_a_table_decides_its_own_cases_but_not_under_batch_invariance():
    tiles = TunedTiles(OWN.tiles, replace(TABLE, quantised=QUANTISED))
    cases = (PORTABLE, 16), (PORTABLE, 8), (PORTABLE._replace(gated=True), 16), (AWQ, 32)
    chosen = [tiles.tuned_quantised(*case, HOPPER) for case in cases]
    assert chosen == [QUANTISED[PORTABLE, 16].tile, None, None, None]
    invariant = runtime.Runtime(HOPPER, tiles, invariant=True).tiles
    assert invariant.tuned_quantised(PORTABLE, 16, HOPPER) is None


def recorded(target, work):
    recorder = CaseRecorder(target.tiles)
    with runtime.using(replace(target, tiles=recorder)):
        work()
    return list(recorder.cases)


@needs_fp8
def test_experts_and_fused_output_quantisation_take_no_tuned_tile():
    weight, _ = make_weight("FP8 in blocks", (256, 256), BF16, DEVICE)
    x, gate = randn(40, 256), Epilogue(activation="silu")

    def untuned():
        assert isinstance(matmul(x, weight, gate._replace(quantise=True)), QuantisedActivations)
        for tokens in 1, 9:
            ops.quantised_experts(*experts_of("MXFP4", tokens)[0])

    assert recorded(WITH_FP8, untuned) == []
    (case,) = recorded(WITH_FP8, lambda: matmul(x, weight, gate))
    assert describe(case) == "fp8 256 x 256, gated, FP8 inputs in blocks, up to 64 rows"


@pytest.mark.parametrize(("n", "grid"), [(80, (5, 2)), (96, (6, 1))])
def test_a_stored_tile_splits_k_only_while_each_program_has_a_semaphore(monkeypatch, n, grid):
    grids = []
    weight, values = make_weight("INT4 in groups of 64", (n, 1024), BF16, DEVICE)
    weight = replace(weight, semaphores=weight.semaphores[:5])
    x = randn(3, 1024)
    (case,) = recorded(SPLITTING, lambda: ops.quantised_linear(x, weight))
    table = Table("", "", "", quantised={case: Choice(QuantisedTile(8, 16, 4, 1, False), 2.0)})
    kernel = launch.quantised_matmul_kernel

    class Spy:
        def __getitem__(self, grid):
            grids.append(grid)
            return kernel[grid]

    monkeypatch.setattr(launch, "quantised_matmul_kernel", Spy())
    with runtime.using(replace(SPLITTING, tiles=TunedTiles(OWN.tiles, table))):
        check_linear(x, weight, values)
    assert grids == [grid]
    assert not weight.semaphores.any()


def run_sweep(monkeypatch, case, target=SPLITTING):
    """Run a sweep in which every candidate is twice as fast as the default."""
    times = iter([2.0])
    monkeypatch.setattr(sweep, "seconds_for", lambda work, _: work() and next(times, 1.0))
    each = sweep.Sweep(target, torch.device(DEVICE), [case])
    return each.tiles[case], each.run(case)


@pytest.mark.parametrize(
    ("shape", "max_m"),
    [
        (QuantisedMatmulShape(INT4, 96, 1024, BF16, 32, zeros=True, norm=True, gated=True), 1),
        (QuantisedMatmulShape(MXFP4, 96, 160, torch.float32, 32), 16),
        (QuantisedMatmulShape(NVFP4, 96, 160, BF16, 16, gated=True), 8),
        (QuantisedMatmulShape(INT8, 96, 160, BF16, 32, zeros=True), 16),
        (QuantisedMatmulShape(FP8, 160, 256, torch.float16, 128), 8),
        pytest.param(QuantisedMatmulShape(FP8, 96, 256, BF16, 0, x_group=0), 64, marks=needs_fp8),
        pytest.param(BLOCKS._replace(n=256, k=256, hopper=False), 64, marks=needs_fp8),
    ],
)
def test_a_faster_tile_that_is_right_wins(monkeypatch, shape, max_m):
    tiles, outcome = run_sweep(monkeypatch, (shape, max_m), WITH_FP8)
    assert outcome.wrong == {}
    assert outcome.choice == (tiles[0], pytest.approx(2.0))


@pytest.mark.parametrize("fault", ["wrong sums", "stale result", "semaphores"])
def test_a_wrong_tile_is_never_chosen_and_does_not_spoil_the_next(monkeypatch, fault):
    case = QuantisedMatmulShape(INT4, 64, 1024, BF16, 128, gated=True), 8
    tiles = first, bad, last = [QuantisedTile(8, size, 4, 1, False) for size in (128, 64, 32)]
    monkeypatch.setattr(sweep.candidates, "quantised_tiles", lambda *_: tiles)
    results = []

    def faulty(x, weight, *arguments):
        results.append(out := matmul(x, weight, *arguments))
        if runtime.runtime_for("x", x).tiles.tuned_quantised(*case, OWN.limits) != bad:
            return out
        weight.semaphores.add_(fault == "semaphores")
        return {"wrong sums": 1.05 * out, "stale result": results[-2]}.get(fault, out)

    monkeypatch.setattr(trials, "matmul", faulty)
    _, outcome = run_sweep(monkeypatch, case)
    assert (list(outcome.wrong), list(outcome.speedups)) == ([bad], [first, last])


def test_a_case_whose_trial_takes_another_kernel_keeps_its_default(monkeypatch):
    case = AWQ._replace(n=64, k=128), 8
    monkeypatch.setattr(sweep, "tile_fault", lambda *_: None)
    tiles, outcome = run_sweep(monkeypatch, case)
    assert tiles
    assert outcome == sweep.Outcome(Choice(None, 1.0), {}, {})


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 16, 32, 64])
@pytest.mark.parametrize("name", ["FP8 in blocks", "INT4 in groups of 128 with zero points"])
def test_every_candidate_of_this_card_is_right(monkeypatch, name, rows):
    weight, _ = make_weight(name, (1024, 4096), BF16, DEVICE)
    options = {"norm_weight": randn(4096), "activation": "silu"}
    (case,) = recorded(OWN, lambda: ops.quantised_linear(randn(rows, 4096), weight, **options))
    tiles, outcome = run_sweep(monkeypatch, case, OWN)
    assert list(outcome.speedups) == tiles


@pytest.mark.parametrize("chip", ["sm_89", "sm_90"])
def test_trials_launch_as_the_model_does_and_a_table_gives_each_bucket_one_kernel(chip):
    report = json.loads(run_python("-m", "tests.ops.offline_tuning", chip, "record").stdout)
    assert report["trials unlike the model"] == report["candidates that launch alike"] == []
    # Only Hopper quantises an output at so small an M, with a wide tile.
    assert {"wide=True" in each for each in report["unchanged"]} == (
        {True} if chip == "sm_90" else set()
    )
    assert report["changed above 64"] == 0
    assert report["late"] == []
    assert report["plain cases"] == ["bfloat16 32 x 64, up to 8 rows", "bfloat16 32 x 64, 1 row"]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_89", "sm_90"])
def test_the_candidates_compile_and_fit_shared_memory(chip):
    shared = json.loads(run_python("-m", "tests.ops.offline_tuning", chip, "compile").stdout)
    assert max(shared) <= CHIPS[chip][1].shared_memory
