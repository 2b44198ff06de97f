"""How both engines differ from plain bf16: quantisation, speculation, an adapter."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.agreement import BF16_LIMITS, FP8_LIMITS, Limits
from benchmarks.checkpoint_shapes import (
    PUBLISHED_FAMILIES,
    Config,
    drafter_config,
    load_config,
    read_config,
)
from benchmarks.image_processor import write_processor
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
_STORED = {"bf16": "bf16", "fp8": _WEIGHTS["fp8_per_block"], "mxfp4": "MXFP4 experts"}
# The defaults ask more of a fixed cache: a recurrent state for each of 1,024 requests, and room for
# the longest context. With 256 requests, vLLM still captures its default sizes of CUDA graphs.
_PUBLISHED_ENGINE = {"load_format": SEEDED_FORMAT, "max_num_seqs": 256, "max_model_len": 16_384}
_QWEN3_VL_ROPE = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}


def stored_format(config: Config) -> str | None:
    """Return the format of a model that is seeded in its published layout, or else None."""
    if config["model_type"] not in PUBLISHED_FAMILIES:
        return None
    settings = config.get("quantization_config", {"quant_method": "bf16"})
    method: str = settings["quant_method"]
    if method not in _STORED or (
        method == "fp8" and settings.get("weight_block_size") != [128] * 2
    ):
        raise SystemExit(
            f"Cannot seed this {method} checkpoint. Pass as --model one in bf16, in FP8 with "
            "blocks of 128 by 128, or in MXFP4."
        )
    return method


def _published_engine(config: Config, folder: Path, images: bool) -> dict[str, Any]:
    if not images:
        return _PUBLISHED_ENGINE | {"language_model_only": "vision_config" in config}
    text = config["text_config"]
    if not {"rope_scaling", "rope_parameters"} & text.keys():  # vLLM would then go without M-RoPE.
        config = config | {"text_config": text | {"rope_scaling": _QWEN3_VL_ROPE}}
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    write_processor(config, model)
    media = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    return _PUBLISHED_ENGINE | media | {"model": str(model)}


class Variant(NamedTuple):
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    drafts: int = 0
    lora: bool = False
    stored: str | None = None  # from `stored_format`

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
        uses_fp8 = "fp8" in (self.quantization or self.stored or "") or self.kv_cache_dtype == "fp8"
        return FP8_LIMITS if uses_fp8 else BF16_LIMITS

    def describe(self) -> str:
        parts = (
            _WEIGHTS[self.quantization] if self.quantization else _STORED[self.stored or "bf16"],
            self.kv_cache_dtype == "fp8" and "FP8 cache",
            self.drafts and f"EAGLE-3 with {self.drafts} drafts",
            self.lora and f"a LoRA adapter of rank {RANK}",
        )
        return ", ".join(part for part in parts if part)

    def set_up(
        self, model: str, folder: Path, images: bool = False
    ) -> tuple[dict[str, Any], str | None]:
        """Return `LLM`'s arguments and the adapter's path, and write their files to `folder`."""
        if self.is_plain:
            return {}, None
        if self == Variant(stored=self.stored):
            return _published_engine(load_config(model), folder, images), None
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
