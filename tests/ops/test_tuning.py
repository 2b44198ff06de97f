import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, ROOT
from vllm_plugin import ops
from vllm_plugin.ops import runtime
from vllm_plugin.ops.limits import nvidia_limits
from vllm_plugin.ops.shapes import AttentionShape, ProductShape
from vllm_plugin.ops.tiles import AttentionTile, ProductTile, TilePolicy
from vllm_plugin.ops.tuning import policy, sweep, timing
from vllm_plugin.ops.tuning.table import Choice, DamagedTableError, Table

HOPPER = nvidia_limits(90, 232_448, 132)
SMALL, LARGE = (ProductShape(size, size, torch.bfloat16) for size in (1024, 8192))
LAYER = AttentionShape(32, 8, 128, 128, torch.bfloat16, window=4096)
PRODUCT = ProductTile(8, 32, 256, warps=4, stages=4, lanes=4, prefetch=256, fused_norm=False)
DECODE = AttentionTile(16, 64, warps=4, stages=2, programs=2, min_split=64)
TABLE = Table(
    "A card",
    "sm_90",
    "3.8.0",
    products={(SMALL, 8): Choice(PRODUCT, 1.25), (LARGE, 8): Choice(None, 1.0)},
    attention={(LAYER, "decode"): Choice(DECODE, 1.1), (LAYER, "prefill"): Choice(None, 1.0)},
)
# Written by the first release of the format, and never to be rewritten.
VERSION_1 = ROOT / "tests/ops/table-version-1.json"


def test_a_table_comes_back_as_it_was_saved_and_so_does_the_first_version(tmp_path):
    TABLE.save(tmp_path / "new/table.json")
    assert Table.load(tmp_path / "new/table.json") == TABLE
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["table.json"]
    assert Table.load(VERSION_1) == TABLE


def test_a_table_survives_being_reformatted(tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "table.json").write_text(text, encoding="utf-8-sig")
    assert Table.load(tmp_path / "table.json") == TABLE


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "cannot be read"),
        (lambda text: "", "cannot be read"),
        (lambda text: "[1]", "cannot be read"),
        (lambda text: text.replace('"columns": 32', '"columns": 33'), "checksum"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version is 2"),
    ],
)
def test_damage_is_found(tmp_path, damage, message):
    (tmp_path / "table.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(DamagedTableError, match=message):
        Table.load(tmp_path / "table.json")


def test_a_table_decides_its_own_shapes_and_leaves_the_rest():
    class Base(TilePolicy):
        def product(self, shape, rows, limits):
            return "the base's"

    tiles = policy.TunedTiles(Base(), TABLE)
    cases = (SMALL, 8), (LARGE, 8), (SMALL, 1)
    assert [tiles.product(*case, HOPPER) for case in cases] == [PRODUCT, None, "the base's"]
    assert tiles.decode(LAYER, 1, HOPPER) == DECODE
    assert tiles.decode(LAYER, 8, HOPPER) == Base().decode(LAYER, 8, HOPPER)
    assert tiles.prefill(LAYER, HOPPER) == Base().prefill(LAYER, HOPPER)


def test_a_shipped_table_lends_the_nearest_shape_of_the_same_kind():
    tiles = policy._ShippedTiles(TABLE)
    near = SMALL._replace(columns=2048, dtype=torch.float16)
    assert tiles.product(near, 8, HOPPER) == PRODUCT
    for other in {"depth": 1 << 16}, {"gated": True}, {"dtype": torch.float32}:
        assert tiles.product(near._replace(**other), 8, HOPPER) is None


def test_a_lent_tile_leaves_room_for_all_programs_of_a_wider_matmul():
    tiles, down = policy.built_in_tiles(HOPPER), ProductShape(4096, 12_288, torch.bfloat16)
    assert tiles.product(down, 32, HOPPER).stages == 6
    assert tiles.product(down._replace(columns=5120), 32, HOPPER).stages == 4


@pytest.mark.parametrize(
    ("seconds", "right", "wins"), [(1.0, True, True), (1.0, False, False), (1.99, True, False)]
)
def test_a_tile_wins_only_if_it_is_faster_and_right(monkeypatch, seconds, right, wins):
    device, case = torch.device(DEVICE), (ProductShape(64, 128, torch.float32, norm=True), 8)
    tile = ProductTile(8, 32, 64, warps=4)
    monkeypatch.setattr(sweep.candidates, "matmul_tiles", lambda *_: [tile])
    times = iter([2.0, seconds])
    monkeypatch.setattr(sweep, "seconds_for", lambda *_: next(times))
    target = runtime.make_runtime(device)
    if not right:
        wrong = {"linear": lambda *args, **options: 1.01 * ops.linear.__wrapped__(*args, **options)}
        target = replace(target, kernels=wrong)
    outcome = sweep.Sweep(target, device, [case]).run(case)
    assert outcome.choice == ((tile, pytest.approx(2.0)) if wins else (None, 1.0))
    assert list(outcome.wrong) == ([] if right else [tile])


@pytest.mark.parametrize("interpreted", [False, True])
def test_a_device_that_runs_behind_the_host_is_timed_by_its_own_work(monkeypatch, interpreted):
    """A launch takes the host 1 ms and the device 100, after the first, which compiles for 5 s."""
    clock, launches = {"host": 0.0, "device": 30.0}, itertools.count()  # Earlier work still runs.

    def launch():
        clock["host"] += 0.001 if next(launches) or interpreted else 5
        clock["device"] = max(clock.values()) + 0.1

    def synchronize(device):
        clock["host"] = max(clock.values())

    monkeypatch.setattr(timing.interpreter, "is_on", lambda: interpreted)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock["host"]))
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    assert timing.seconds_for(launch, torch.device("privateuseone")) == pytest.approx(0.101)
