"""A card's tile table on disk: its path, reading it at start-up, and adding to it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton
from filelock import FileLock
from vllm import envs

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.tuning.table import Choice, DamagedTableError, Table


def table_path(target: str, card: str) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", f"{target} {card}".lower()).strip("-")
    return Path(envs.VLLM_CACHE_ROOT, "triton_platform", "tiles", f"{name}.json")


def read_table(path: Path, limits: DeviceLimits) -> Table | None:
    """Read a table and log what it ignores. Return None if it is missing or damaged."""
    if not os.path.exists(path):  # also where it cannot be looked for
        return None
    try:
        table = Table.load(path, limits)
    except DamagedTableError as error:
        logger.warning(
            "Ignoring the tile table %s: %s. Move it away, and run `vllm-plugin tune` again.",
            path,
            error,
        )
        return None
    report_ignored(path, table)
    return table


def report_ignored(path: Path, table: Table) -> None:
    for each in table.ignored:
        fix = "Run" if each.key else "Move the table away, and run"
        logger.warning(
            "Ignoring an entry of the tile table %s: %s. %s `vllm-plugin tune` again. It reads %s",
            *(path, each.reason, fix, each.entry),
        )
    if fields := sorted(table.unknown_fields):
        logger.warning("Ignoring the unknown fields %s of the tile table %s.", fields, path)


def add_to_table(
    path: Path, card: str, limits: DeviceLimits, choices: Mapping[tuple[Any, Any], Choice]
) -> Table:
    """Add `choices` to the table on disk, under a lock, since another run may be adding too."""
    file = Path(os.path.realpath(path))  # All links to one table share its lock.
    try:
        _table_to_add_to(path, card, limits)  # A refusal leaves not even a lock behind.
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            table = _table_to_add_to(path, card, limits)
            table.triton = triton.__version__
            for key, choice in choices.items():
                table.record(key, choice)
            table.save(file)
    except OSError as error:
        raise UnsupportedError(
            f"{path} cannot be written: {error.strerror}. Make room or grant access, name "
            "another file with --out, or point VLLM_CACHE_ROOT at another folder."
        ) from error
    return table


def _table_to_add_to(path: Path, card: str, limits: DeviceLimits) -> Table:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return Table(card, limits.arch, triton.__version__)
    try:
        table = Table.load(path, limits)
        if table.card != card:
            raise DamagedTableError(f"it is for {table.card}, and this card is {card}")
        if not (mode & 0o222 and os.access(path, os.W_OK)):  # A rename would not ask.
            raise DamagedTableError("it is read-only")
    except DamagedTableError as error:
        raise UnsupportedError(
            f"Cannot add to {path}: {error}. It is left as it is. "
            "Move it away, or name another file with --out."
        ) from error
    return table
