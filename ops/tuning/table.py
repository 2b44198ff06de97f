"""A card's measured tiles, and their file. docs/tuning.md describes the format."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vllm_plugin.ops.shapes import FLOAT_DTYPES, AttentionShape, ProductShape
from vllm_plugin.ops.tiles import AttentionTile, ProductTile

VERSION = 1
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


class DamagedTableError(Exception):
    pass


class Choice(NamedTuple):
    tile: Any  # None leaves the work to torch's product, or to the built-in attention tile
    speedup: float  # over that, when it was measured


@dataclass
class Table:
    card: str
    arch: str
    triton: str
    products: dict[tuple[ProductShape, int], Choice] = field(default_factory=dict)  # by most rows
    attention: dict[tuple[AttentionShape, str], Choice] = field(default_factory=dict)  # by pass

    def save(self, path: Path) -> None:
        """A server that starts meanwhile reads the old file or the new, whole."""
        content: dict[str, Any] = {"card": self.card, "arch": self.arch, "triton": self.triton}
        content["products"] = [_entry(s._asdict(), n, c) for (s, n), c in self.products.items()]
        content["attention"] = [_entry(asdict(s), p, c) for (s, p), c in self.attention.items()]
        text = json.dumps({"version": VERSION, "sha256": _digest(content), **content})
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(text.replace('{"shape"', '\n{"shape"') + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> "Table":
        try:
            content = json.loads(path.read_bytes())
            if (version := content.pop("version")) != VERSION:
                raise DamagedTableError(f"its version is {version!r}, and this plugin reads 1")
            if content.pop("sha256") != _digest(content):
                raise DamagedTableError("its checksum does not match")
            products = dict(_parse(e, ProductShape, ProductTile) for e in content.pop("products"))
            entries = content.pop("attention")
            attention = dict(_parse(e, AttentionShape, AttentionTile) for e in entries)
            return cls(**content, products=products, attention=attention)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedTableError(f"it cannot be read ({error!r})") from error


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _entry(shape: dict[str, Any], case: int | str, choice: Choice) -> dict[str, Any]:
    return {
        "shape": {**shape, "dtype": str(shape["dtype"]).removeprefix("torch.")},
        "case": case,
        "tile": choice.tile and asdict(choice.tile),
        "speedup": round(choice.speedup, 3),
    }


def _parse(entry: dict[str, Any], shape_type: type, tile_type: type) -> tuple[Any, Choice]:
    shape = shape_type(**{**entry["shape"], "dtype": _DTYPES[entry["shape"]["dtype"]]})
    tile = entry["tile"] and tile_type(**entry["tile"])
    return (shape, entry["case"]), Choice(tile, entry["speedup"])
