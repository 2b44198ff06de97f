"""How both engines differ from plain bf16: quantisation, speculation, an adapter."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.agreement import BF16_LIMITS, FP8_LIMITS, Limits
from benchmarks.checkpoint_shapes import drafter_config, read_config
from benchmarks.seeded_adapter import RANK, write_adapter

SEEDED_FORMAT = "seeded"
INT4_METHOD, INT4_GROUP = "compressed-tensors", 128
_INT4_WEIGHTS = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}
INT4_SETTINGS = {
    "quant_method": INT4_METHOD,
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS | {"group_size": INT4_GROUP}}
    },
}
_WEIGHTS = {
    "fp8": "FP8 weights",
    "fp8_per_tensor": "FP8 weights",
    "fp8_per_channel": "FP8 weights by channel",
    "fp8_per_block": "FP8 weights in blocks",
    "int4": f"INT4 weights in groups of {INT4_GROUP}",
}


class Variant(NamedTuple):
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    drafts: int = 0
    lora: bool = False

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--quantization", choices=_WEIGHTS, help="as vLLM's, or an INT4 checkpoint")
        add("--kv-cache-dtype", choices=("auto", "fp8"), default="auto", help="as vLLM's")
        add("--drafts", type=int, choices=range(8), default=0, help="a step, from EAGLE-3")
        add("--lora", action="store_true", help="puts one adapter on every request")

    @property
    def is_plain(self) -> bool:
        return self == Variant()

    @property
    def limits(self) -> Limits:
        uses_fp8 = "fp8" in (self.quantization or "") or self.kv_cache_dtype == "fp8"
        return FP8_LIMITS if uses_fp8 else BF16_LIMITS

    def describe(self) -> str:
        parts = (
            _WEIGHTS[self.quantization] if self.quantization else "bf16",
            self.kv_cache_dtype == "fp8" and "FP8 cache",
            self.drafts and f"EAGLE-3 with {self.drafts} drafts",
            self.lora and f"a LoRA adapter of rank {RANK}",
        )
        return ", ".join(part for part in parts if part)

    def set_up(self, model: str, folder: Path) -> tuple[dict[str, Any], str | None]:
        """Return `LLM`'s arguments and the adapter's path, and write their files to `folder`."""
        if self.is_plain:
            return {}, None
        config = read_config(model)
        engine: dict[str, Any] = {"load_format": SEEDED_FORMAT}
        engine["kv_cache_dtype"] = self.kv_cache_dtype
        if self.quantization == "int4":
            engine["hf_overrides"] = {"quantization_config": INT4_SETTINGS}
        elif self.quantization:
            engine["quantization"] = self.quantization
        if self.drafts:
            (drafter := folder / "drafter").mkdir()
            (drafter / "config.json").write_text(json.dumps(drafter_config(config)))
            engine["speculative_config"] = {
                "method": "eagle3",
                "model": str(drafter),
                "num_speculative_tokens": self.drafts,
            }
        if not self.lora:
            return engine, None
        (adapter := folder / "adapter").mkdir()
        write_adapter(config, adapter)
        return engine | {"enable_lora": True, "max_lora_rank": RANK}, str(adapter)
