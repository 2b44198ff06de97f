"""Tables whose checksum is right, and whose entries may not be."""

import copy
import hashlib
import itertools
import json
from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import batch_of, check_attention, randn
from tests.ops.offline_compiler import CHIPS
from tests.ops.test_tuning import HOPPER, LAYER, SMALL, TABLE, VERSION_1
from tests.support import DEVICE, ROOT, run_python
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.samples import assert_matmul_close
from vllm_plugin.ops.shapes import FLOAT_DTYPES, M_BUCKETS, AttentionShape, ProductShape
from vllm_plugin.ops.tiles import AttentionTile, ProductTile, TilePolicy
from vllm_plugin.ops.tuning.candidates import matmul_tiles
from vllm_plugin.ops.tuning.policy import TunedTiles
from vllm_plugin.ops.tuning.rules import tile_fault
from vllm_plugin.ops.tuning.table import Choice, DamagedTableError, Table

GONE = object()
KEYS = {"products": (SMALL, 8), "attention": (LAYER, "decode")}
WRONG_TYPES = ["16", 16.0, True, None, [16]]
SIZES = [0, -16, 24, 1 << 40, *WRONG_TYPES]
SWITCHES = ["false", 0, None]
IN_ANY_ENTRY = {
    "tile": [0, "", [], {}, "fast", GONE],
    "tile.warps": [3, 64, GONE, *SIZES],
    "tile.stages": [0, -1, 1000, *WRONG_TYPES],
    "tile.from_a_later_release": [1],
    "shape": [None, [1024, 1024], GONE],
    "shape.dtype": ["int8", 2, ["bfloat16"], GONE],
    "shape.from_a_later_release": [1],
    "speedup": ["1.2", None, GONE],
    "from_a_later_release": [1],
}
FAULTS = {
    "products": {
        "case": [7, 128, 8.0, True, "8", "decode", [8], GONE],
        "shape.columns": WRONG_TYPES,
        "shape.gated": SWITCHES,
        "tile.rows": [1, 4, *SIZES],
        "tile.columns": [1, 1024, *SIZES],
        "tile.depth": [8, 32, 4096, *SIZES],
        "tile.lanes": [32, 512, *SIZES],
        "tile.prefetch": [-1, 1 << 40, *WRONG_TYPES],
        "tile.fused_norm": SWITCHES,
    },
    "attention": {
        "case": ["Decode", "shared", 1, None],
        "shape.kv_heads": [0, 5, *WRONG_TYPES],
        "shape.window": [0, "4096"],
        "tile.rows": [1, 128, *SIZES],
        "tile.keys": [8, *SIZES],
        "tile.programs": [0, -1, 10_000, *WRONG_TYPES],
        "tile.min_split": [0, -64, 1 << 40, *WRONG_TYPES],
        "tile.max_registers": [0, 8, 256, "128", 128.0],
        "tile.hopper_keys": [96, -64, None],
        "tile.lookahead": SWITCHES,
    },
}


def stored():
    content = json.loads(VERSION_1.read_text())
    del content["version"], content["sha256"]
    return content


def write(path, content):
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps({"version": 1, "sha256": digest, **content}))
    return path


def changed(entry, field, value):
    entry = copy.deepcopy(entry)
    part, _, name = field.rpartition(".")
    holder = entry[part] if part else entry
    holder[name] = value
    if value is GONE:
        del holder[name]
    return entry


@pytest.mark.parametrize(
    ("section", "field"), [(name, each) for name in FAULTS for each in FAULTS[name] | IN_ANY_ENTRY]
)
def test_a_bad_entry_is_ignored_alone_and_survives_saving(tmp_path, section, field):
    others = copy.deepcopy(TABLE)
    del getattr(others, section)[KEYS[section]]
    for value in (FAULTS[section] | IN_ANY_ENTRY)[field]:
        content = stored()
        content[section][0] = bad = changed(content[section][0], field, value)
        table = Table.load(write(tmp_path / "table.json", content), HOPPER)
        assert [each.entry for each in table.ignored] == [bad], value
        assert replace(table, ignored=[]) == others
        table.save(tmp_path / "table.json")
        assert Table.load(tmp_path / "table.json", HOPPER) == table


def test_repeats_non_entries_and_unknown_fields_are_kept_too(tmp_path):
    content, path = stored() | {"experts": [{"shape": 1}]}, tmp_path / "table.json"
    odd = [changed(content["products"][0], "tile.columns", 64), None, "tile", [], {}]
    content["products"] += odd
    Table.load(write(path, content), HOPPER).save(path)
    table = Table.load(path, HOPPER)
    assert [each.entry for each in table.ignored] == odd
    assert table.unknown_fields == {"experts": [{"shape": 1}]}
    assert table.products == TABLE.products


def test_measuring_a_case_again_replaces_its_bad_entry(tmp_path):
    content = stored()
    content["products"][0]["tile"]["rows"] = 1
    table = Table.load(write(tmp_path / "table.json", content), HOPPER)
    assert "rows 1, and the kernel takes [8, 16, 32, 64]" in table.ignored[0].reason
    table.record((SMALL, 8), TABLE.products[SMALL, 8])
    assert table == TABLE


@pytest.mark.parametrize("change", [{"products": {}}, {"attention": None}, {"card": 1}])
def test_a_table_of_another_layout_is_damaged(tmp_path, change):
    with pytest.raises(DamagedTableError, match="of the wrong type"):
        Table.load(write(tmp_path / "table.json", stored() | change))


WIDE_HEADS = replace(LAYER, head_size=256, value_size=256)
PREFILL = AttentionTile(128, 64, warps=8, stages=2, programs=1, min_split=512)


@pytest.mark.parametrize(
    ("shape", "case", "tile", "chip", "fault"),
    [
        (SMALL._replace(gated=True), 1, ProductTile(1, 1, 512, 2), "sm_90", "columns 1"),
        (SMALL, 16, ProductTile(16, 64, 64, 4, splits=0), "sm_90", "splits 0"),
        (SMALL, 16, ProductTile(16, 64, 256, 4, stages=4), "sm_89", "shared memory"),
        (SMALL, 1, ProductTile(1, 1024, 4096, 1), "sm_90", "registers"),
        (WIDE_HEADS, "prefill", replace(PREFILL, max_registers=128), "sm_90", "128 registers"),
        (WIDE_HEADS, "prefill", replace(PREFILL, warps=16), "sm_90", "128 registers"),
        (LAYER, "prefill", replace(PREFILL, warps=16, max_registers=168), "sm_90", "64 to 128"),
        (LAYER, "prefill", replace(PREFILL, max_registers=128), "gfx942", "max_registers"),
        (LAYER, "prefill", replace(PREFILL, rows=256, warps=16), "sm_89", "shared memory"),
        (LAYER, "prefill", replace(PREFILL, hopper_keys=64), "sm_80", "hopper_keys"),
    ],
)
def test_a_tile_must_fit_its_shape_and_its_chip(shape, case, tile, chip, fault):
    assert fault in tile_fault(shape, case, tile, CHIPS[chip][1])


def test_the_shipped_table_and_the_first_version_lose_nothing():
    assert Table.load(ROOT / "ops/tuning/sm_90.json", HOPPER).ignored == []
    assert Table.load(VERSION_1, HOPPER) == TABLE


@pytest.mark.parametrize("chip", CHIPS)
def test_the_built_in_tiles_and_the_matmul_candidates_are_allowed(chip):
    limits, policy, tiles = CHIPS[chip][1], TilePolicy(), []
    for dtype, gated, rows in itertools.product(FLOAT_DTYPES, (False, True), M_BUCKETS):
        shape = ProductShape(4096, 4096, dtype, True, gated)
        tiles += [(shape, rows, tile) for tile in matmul_tiles(shape, rows, limits)]
    for dtype, size in itertools.product(FLOAT_DTYPES, (32, 64, 80, 128, 192, 256, 512)):
        layer = AttentionShape(32, 8, size, size, dtype)
        tiles += [(layer, "decode", policy.decode(layer, 1, limits))]
        tiles += [(layer, "prefill", policy.prefill(layer, limits))]
    assert [each for each in tiles if tile_fault(*each, limits)] == []


@pytest.mark.slow
def test_a_stored_attention_tile_shrinks_until_it_fits():
    code = """
from tests.ops.offline_compiler import *
from vllm_plugin.ops.tiles import AttentionTile
from vllm_plugin.ops.tuning.policy import TunedTiles
from vllm_plugin.ops.tuning.table import Choice, Table
table, tile = Table("", "", ""), AttentionTile(128, 64, 8, 3, 1, 64, lookahead=False)
table.record((ops.AttentionShape(*GEMMA), "prefill"), Choice(tile, 2.0))
with compiling_for("sm_89", TunedTiles(TilePolicy(), table)) as kernels:
    launch_attention(GEMMA, 1, 300, 300)
print(max(kernel.metadata.shared for kernel in kernels))"""
    assert int(run_python("-c", code).stdout) <= CHIPS["sm_89"][1].shared_memory


def using_stored(path, key, tile):
    own = runtime.make_runtime(torch.device(DEVICE))
    table = Table("A card", own.limits.arch, "3.8.0")
    table.record(key, Choice(tile, 2.0))
    table.save(path)
    table = Table.load(path, own.limits)
    limits = replace(own.limits, multiprocessors=2)
    return table, runtime.using(runtime.Runtime(limits, TunedTiles(own.tiles, table)))


@pytest.mark.parametrize(
    ("rows", "tile", "used"),
    [
        (8, ProductTile(1, 16, 64, 4), False),
        (16, ProductTile(8, 16, 64, 4), False),
        (8, ProductTile(8, 16, 64, 4, lanes=3), False),
        (1, ProductTile(1, 2, 16, 1, lanes=1), True),
        (1, ProductTile(8, 16, 16, 16), True),
        (8, ProductTile(64, 16, 256, 8, lanes=16), True),
    ],
)
def test_a_matmul_is_right_whatever_tile_is_stored(tmp_path, rows, tile, used):
    shape = ProductShape(40, 200, torch.float32, norm=True, gated=True)
    table, using = using_stored(tmp_path / "table.json", (shape, rows), tile)
    assert bool(table.products) == used
    x, weight = randn(rows, 200).float(), randn(40, 200).float() / 14
    options = {"norm_weight": randn(200).float(), "activation": "silu"}
    with using:
        out = ops.linear(x, weight, **options)
    assert_matmul_close(out, reference.linear(x, weight, **options), gated=True)


@pytest.mark.parametrize("name", ["decode", "prefill"])
@pytest.mark.parametrize(
    ("rows", "keys", "programs", "min_split"), [(16, 256, 16, 16), (64, 16, 3, 100)]
)
def test_attention_is_right_at_the_edges_of_what_is_allowed(
    tmp_path, name, rows, keys, programs, min_split
):
    batch = batch_of([(1, 300), (5, 270), (30, 30)], heads=20, kv_heads=1, head_size=32)
    shape = AttentionShape(20, 1, 32, 32, batch.q.dtype)
    tile = AttentionTile(rows, keys, 4, 2, programs, min_split, unmasked_loop=True)
    table, using = using_stored(tmp_path / "table.json", (shape, name), tile)
    assert table.attention
    with using:
        check_attention(batch)
