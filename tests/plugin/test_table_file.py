"""`tune` adds to a table, or leaves the file as it is."""

import multiprocessing
import os
import signal
from dataclasses import replace
from unittest import mock

import pytest

from tests.ops.test_quantised_tuning import QUANTISED
from tests.ops.test_stored_tiles import stored, write
from tests.ops.test_tuning import HOPPER, PRODUCT, SMALL, TABLE, VERSION_1
from tests.support import ROOT
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.ops.tuning.table import Choice, Table
from vllm_plugin.targets import tables

NEW = {(SMALL._replace(columns=2048), 8): Choice(PRODUCT, 1.5)}
TEXT = VERSION_1.read_text()
FORK = multiprocessing.get_context("fork")


def add(path, choices=NEW):
    return tables.add_to_table(path, TABLE.card, HOPPER, choices)


def snapshot(folder):
    return {p: (p.lstat().st_ino, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def read_only(path):
    TABLE.save(path)
    path.chmod(0o444)


def link_to_notes(path):
    path.with_name("notes.txt").write_text("my notes")
    path.symlink_to("notes.txt")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (replace(TABLE, arch="sm_80").save, "it is for sm_80, and this device is sm_90"),
        (replace(TABLE, card="B card").save, "it is for B card, and this card is A card"),
        (lambda path: path.write_text(TEXT[:300]), "cannot be read"),
        (lambda path: path.write_text(TEXT.replace("1.25", "1.26")), "checksum"),
        (lambda path: path.write_text(TEXT.replace(": 1,", ": 2,", 1)), "version is 2"),
        (lambda path: path.write_text('{"hidden_size": 64}'), "cannot be read as a tile table"),
        (lambda path: path.write_text("[" * 100_000), "cannot be read"),
        (lambda path: path.write_bytes(b"\x89PNG\xff"), "cannot be read"),
        (lambda path: path.touch(), "cannot be read"),
        (lambda path: path.mkdir(), "not a file"),
        (os.mkfifo, "not a file"),
        (read_only, "read-only"),
        (link_to_notes, "cannot be read"),
        (lambda path: path.symlink_to(path), "symbolic links"),
    ],
)
def test_what_is_not_this_cards_table_is_refused_and_untouched(tmp_path, make, cause):
    make(tmp_path / "table.json")
    before = snapshot(tmp_path)
    with pytest.raises(UnsupportedError, match=f"{cause}.*another file with --out"):
        add(tmp_path / "table.json")
    assert snapshot(tmp_path) == before


def test_a_link_stays_a_link_and_its_table_keeps_its_mode(tmp_path):
    TABLE.save(table := tmp_path / "shared/table.json")
    table.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to("shared/table.json")
    add(link)
    assert link.is_symlink()
    assert Table.load(table).products == TABLE.products | NEW
    assert table.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("source", [VERSION_1, ROOT / "ops/tuning/sm_90.json"])
def test_an_earlier_table_gains_quantised_entries_and_loses_none(tmp_path, source):
    (path := tmp_path / "table.json").write_bytes(source.read_bytes())
    before = Table.load(source, HOPPER)
    tables.add_to_table(path, before.card, HOPPER, QUANTISED)
    after = Table.load(path, HOPPER)
    assert after == replace(before, triton=after.triton, quantised=before.quantised | QUANTISED)


def test_runs_at_once_keep_each_others_entries_through_links_too(tmp_path):
    def run(number):
        (link := tmp_path / f"link-{number}.json").symlink_to("new/table.json")
        start.wait()
        for depth in range(1, 21):
            add(link, {(SMALL._replace(columns=number, depth=depth), 8): Choice(None, 1.0)})

    start, runs = FORK.Barrier(3), [FORK.Process(target=run, args=(n,)) for n in (1, 2, 3)]
    for each in runs:
        each.start()
    for each in runs:
        each.join()
    assert len(Table.load(tmp_path / "new/table.json").products) == 60


def test_a_run_that_is_killed_while_it_writes_spoils_neither_table_nor_lock(tmp_path):
    def run():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        add(path)

    TABLE.save(path := tmp_path / "table.json")
    (killed := FORK.Process(target=run)).start()
    killed.join()
    assert (killed.exitcode, Table.load(path)) == (-signal.SIGKILL, TABLE)
    add(path)
    assert Table.load(path).products == TABLE.products | NEW


def test_a_full_disk_leaves_the_old_table(tmp_path, monkeypatch):
    TABLE.save(path := tmp_path / "table.json")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left")))
    with pytest.raises(UnsupportedError, match="cannot be written: No space left"):
        add(path)
    assert Table.load(path) == TABLE


def test_a_server_reports_a_bad_entry_and_tune_keeps_it(tmp_path, monkeypatch):
    content = stored()
    content["products"][0]["tile"]["rows"] = 1
    add(path := write(tmp_path / "table.json", content))
    monkeypatch.setattr(tables, "logger", logger := mock.Mock())
    table = tables.read_table(path, HOPPER)
    assert table.products.keys() == (TABLE.products | NEW).keys() - {(SMALL, 8)}
    assert table.attention == TABLE.attention
    ((text, *values),) = (call.args for call in logger.warning.call_args_list)
    assert f"Ignoring an entry of the tile table {path}: its tile has rows 1" in text % (*values,)
