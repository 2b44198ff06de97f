"""A card's tuned tiles, and their file. docs/tuning.md describes the format."""

import contextlib
import hashlib
import json
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import AttentionShape, ProductShape
from vllm_plugin.ops.tiles import QuantisedMatmulShape
from vllm_plugin.ops.tuning.entries import (
    SECTIONS,
    Choice,
    parse_choice,
    parse_key,
    section_of,
    to_json,
)
from vllm_plugin.ops.tuning.rules import tile_fault

VERSION = 1
_FIELDS = {"card": str, "arch": str, "triton": str} | dict.fromkeys(SECTIONS, list)


class DamagedTableError(Exception):
    pass


class IgnoredEntry(NamedTuple):
    section: str
    entry: Any  # as it is stored
    key: tuple[Any, Any] | None  # its shape and case, if those can be read
    reason: str


@dataclass
class Table:
    """One card's tuned tiles: of plain matmuls (`products`), attention and quantised matmuls."""

    card: str
    arch: str
    triton: str
    products: dict[tuple[ProductShape, int], Choice] = field(default_factory=dict)  # by M bucket
    attention: dict[tuple[AttentionShape, str], Choice] = field(default_factory=dict)  # by pass
    quantised: dict[tuple[QuantisedMatmulShape, int], Choice] = field(default_factory=dict)
    # These are never used, and are saved as they were read.
    ignored: list[IgnoredEntry] = field(default_factory=list)
    unknown_fields: dict[str, Any] = field(default_factory=dict)

    def record(self, key: tuple[Any, Any], choice: Choice) -> None:
        """Replace whatever the table has for this shape and case."""
        getattr(self, section_of(key[0]))[key] = choice
        self.ignored = [each for each in self.ignored if each.key != key]

    def save(self, path: Path) -> None:
        """Write the table atomically: a reader, or a crash, finds the old file or the new."""
        content: dict[str, Any] = {"card": self.card, "arch": self.arch, "triton": self.triton}
        for section in SECTIONS:
            content[section] = [to_json(key, c) for key, c in getattr(self, section).items()]
            content[section] += [each.entry for each in self.ignored if each.section == section]
        if not content["quantised"]:  # A release that does not know the field would warn of it.
            del content["quantised"]
        content |= self.unknown_fields
        text = json.dumps({"version": VERSION, "sha256": _digest(content), **content})
        _write_atomically(
            Path(os.path.realpath(path)), text.replace('{"shape"', '\n{"shape"') + "\n"
        )

    @classmethod
    def load(cls, path: Path, limits: DeviceLimits | None = None) -> "Table":
        """Read a table. With `limits`, it must also suit that device, and so must each tile."""
        content = _read(path)
        table = cls(content.pop("card"), content.pop("arch"), content.pop("triton"))
        limits = limits or DeviceLimits(table.arch, shared_memory=1 << 30, multiprocessors=1)
        if table.arch != limits.arch:
            raise DamagedTableError(f"it is for {table.arch}, and this device is {limits.arch}")
        for section in SECTIONS:
            for entry in content.pop(section):
                table._load_entry(section, entry, limits)
        table.unknown_fields = content
        return table

    def _load_entry(self, section: str, entry: Any, limits: DeviceLimits) -> None:
        entries, key = getattr(self, section), None
        try:
            key = parse_key(section, entry)
            choice = parse_choice(key, entry)
            if key in entries:
                raise ValueError("an earlier entry has the same shape and case")
            if choice.tile and (fault := tile_fault(*key, choice.tile, limits)):
                raise ValueError(fault)
            entries[key] = choice
        except ValueError as error:
            self.ignored.append(IgnoredEntry(section, entry, key, str(error)))


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read(path: Path) -> dict[str, Any]:
    """Read and verify a table's file, and return the fields that the checksum covers."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise DamagedTableError("it is not a file")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedTableError(f"it cannot be read ({error})") from error
    if not isinstance(content, dict) or "version" not in content:
        raise DamagedTableError("it cannot be read as a tile table")
    if (version := content.pop("version")) != VERSION:
        raise DamagedTableError(f"its version is {version!r}, and this plugin reads {VERSION}")
    if content.pop("sha256", None) != _digest(content):
        raise DamagedTableError("its checksum does not match")
    content.setdefault("quantised", [])
    for name, kind in _FIELDS.items():
        if not isinstance(content.get(name), kind):
            raise DamagedTableError(f"its field {name!r} is missing, or of the wrong type")
    return content


def _write_atomically(path: Path, text: str) -> None:
    """Replace the file's content atomically, keeping its mode and, where allowed, its owner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with temporary.open("x") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            old = path.stat()
            with contextlib.suppress(OSError):
                temporary.chmod(stat.S_IMODE(old.st_mode))
                os.chown(temporary, old.st_uid, old.st_gid)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
