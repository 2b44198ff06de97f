"""Serialising and parsing one entry of a tile table."""

import functools
import typing
from dataclasses import asdict, is_dataclass
from typing import Any, NamedTuple

import torch

from vllm_plugin.ops.matmul.formats.base import WeightFormat
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.shapes import FLOAT_DTYPES, M_BUCKETS, AttentionShape, ProductShape
from vllm_plugin.ops.tiles import (
    AttentionTile,
    PersistentTile,
    ProductTile,
    QuantisedMatmulShape,
    QuantisedTile,
    SmallMTile,
)

# The types whose values are stored by name.
_NAMED: dict[type, dict[str, Any]] = {
    torch.dtype: {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES},
    WeightFormat: {str(each): each for each in FORMATS},
}
# Each section of a table: its shape type and its cases. "products" are matmuls on plain weights.
SECTIONS: dict[str, tuple[type, tuple[Any, ...]]] = {
    "products": (ProductShape, M_BUCKETS),
    "attention": (AttentionShape, ("decode", "prefill")),
    "quantised": (QuantisedMatmulShape, M_BUCKETS),
}
_types_of = functools.cache(typing.get_type_hints)


class Choice(NamedTuple):
    """The outcome of tuning one shape and case."""

    tile: Any  # None leaves the work to torch's matmul, or to the built-in tile
    speedup: float  # over that, when it was measured


def section_of(shape: Any) -> str:
    return next(name for name, (kind, _) in SECTIONS.items() if isinstance(shape, kind))


def _tile_type(shape: Any, case: Any) -> type:
    if not isinstance(shape, QuantisedMatmulShape):
        return ProductTile if isinstance(shape, ProductShape) else AttentionTile
    if shape.hopper:
        return SmallMTile if case <= SMALL_M else PersistentTile
    return QuantisedTile


def _fields(value: Any) -> dict[str, Any]:
    return asdict(value) if is_dataclass(type(value)) else value._asdict()


def to_json(key: tuple[Any, Any], choice: Choice) -> dict[str, Any]:
    shape, case = key
    return {
        "shape": {**_fields(shape), "dtype": str(shape.dtype).removeprefix("torch.")},
        "case": case,
        "tile": choice.tile and _fields(choice.tile),
        "speedup": round(choice.speedup, 3),
    }


def parse_key(section: str, entry: Any) -> tuple[Any, Any]:
    """Return an entry's shape and case, or raise a ValueError that says what is wrong."""
    shape_type, cases = SECTIONS[section]
    if not isinstance(entry, dict) or not entry.keys() >= {"shape", "case"}:
        raise ValueError("it is no object with a shape and a case")
    if type(case := entry["case"]) not in (int, str) or case not in cases:
        raise ValueError(f"its case is {case!r}, which is none of {cases}")
    return _build("shape", shape_type, entry["shape"]), case


def parse_choice(key: tuple[Any, Any], entry: dict[str, Any]) -> Choice:
    """Return an entry's choice, or raise a ValueError that says what is wrong."""
    if mismatched := entry.keys() ^ {"shape", "case", "tile", "speedup"}:
        raise ValueError(f"the fields {sorted(mismatched)} are missing or unknown")
    if type(speedup := entry["speedup"]) not in (int, float):
        raise ValueError(f"its speedup is {speedup!r}, which is no number")
    tile = entry["tile"]
    return Choice(None if tile is None else _build("tile", _tile_type(*key), tile), speedup)


def _build(part: str, kind: type, stored: Any) -> Any:
    """Build a shape or a tile from JSON values of exactly its fields' types: 8.0 is not 8."""
    if not isinstance(stored, dict):
        raise ValueError(f"its {part} is {stored!r}, which is no object")
    types, values = _types_of(kind), {}
    for name, value in stored.items():
        if name not in types:
            raise ValueError(f"its {part} has the unknown field {name!r}")
        if named := _NAMED.get(types[name]):
            if str(value) not in named:
                raise ValueError(f"its {part} has {name} {value!r}, which is none of {[*named]}")
            value = named[value]
        elif type(value) not in (typing.get_args(types[name]) or [types[name]]):
            raise ValueError(f"its {part} has {name} {value!r}, which is of the wrong type")
        values[name] = value
    try:
        return kind(**values)
    except TypeError as error:
        raise ValueError(f"its {part} lacks a field: {error}") from error
