"""Serialising and parsing one entry of a tile table."""

import functools
import typing
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from vllm_plugin.ops.shapes import FLOAT_DTYPES, M_BUCKETS, AttentionShape, ProductShape
from vllm_plugin.ops.tiles import AttentionTile, ProductTile

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
# Each section of a table: its shape type, its tile type and its cases. "products" are matmuls.
SECTIONS: dict[str, tuple[type, type, tuple[Any, ...]]] = {
    "products": (ProductShape, ProductTile, M_BUCKETS),
    "attention": (AttentionShape, AttentionTile, ("decode", "prefill")),
}
_types_of = functools.cache(typing.get_type_hints)


class Choice(NamedTuple):
    """The outcome of tuning one shape and case."""

    tile: Any  # None leaves the work to torch's matmul, or to the built-in attention tile
    speedup: float  # over that, when it was measured


def to_json(key: tuple[Any, Any], choice: Choice) -> dict[str, Any]:
    shape, case = key
    fields = shape._asdict() if isinstance(shape, ProductShape) else asdict(shape)
    return {
        "shape": {**fields, "dtype": str(shape.dtype).removeprefix("torch.")},
        "case": case,
        "tile": choice.tile and asdict(choice.tile),
        "speedup": round(choice.speedup, 3),
    }


def parse_key(section: str, entry: Any) -> tuple[Any, Any]:
    """Return an entry's shape and case, or raise a ValueError that says what is wrong."""
    shape_type, _, cases = SECTIONS[section]
    if not isinstance(entry, dict) or not entry.keys() >= {"shape", "case"}:
        raise ValueError("it is no object with a shape and a case")
    if type(case := entry["case"]) not in (int, str) or case not in cases:
        raise ValueError(f"its case is {case!r}, which is none of {cases}")
    return _build("shape", shape_type, entry["shape"]), case


def parse_choice(section: str, entry: dict[str, Any]) -> Choice:
    """Return an entry's choice, or raise a ValueError that says what is wrong."""
    if mismatched := entry.keys() ^ {"shape", "case", "tile", "speedup"}:
        raise ValueError(f"the fields {sorted(mismatched)} are missing or unknown")
    if type(speedup := entry["speedup"]) not in (int, float):
        raise ValueError(f"its speedup is {speedup!r}, which is no number")
    tile = entry["tile"]
    return Choice(None if tile is None else _build("tile", SECTIONS[section][1], tile), speedup)


def _build(part: str, kind: type, stored: Any) -> Any:
    """Build a shape or a tile from JSON values of exactly its fields' types: 8.0 is not 8."""
    if not isinstance(stored, dict):
        raise ValueError(f"its {part} is {stored!r}, which is no object")
    types, values = _types_of(kind), {}
    for name, value in stored.items():
        if name not in types:
            raise ValueError(f"its {part} has the unknown field {name!r}")
        values[name] = _DTYPES.get(str(value)) if types[name] is torch.dtype else value
        if type(values[name]) not in (typing.get_args(types[name]) or [types[name]]):
            raise ValueError(f"its {part} has {name} {value!r}, which is of the wrong type")
    try:
        return kind(**values)
    except TypeError as error:
        raise ValueError(f"its {part} lacks a field: {error}") from error
