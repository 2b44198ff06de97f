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
INT4_GROUP, NVFP4_FORMAT = 128, "nvfp4-pack-quantized"
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
_NVFP4 = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "tensor_group"}


def _compressed(stored_as: str, weights: Config, inputs: Config | None = None) -> Config:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


# The `quantization_config` of each format that no flag of vLLM's makes from bf16 weights.
CHECKPOINTS = {
    "int4": _compressed(
        "pack-quantized", _INT8 | {"num_bits": 4, "strategy": "group", "group_size": INT4_GROUP}
    ),
    "nvfp4": _compressed(NVFP4_FORMAT, _NVFP4 | {"group_size": 16}),
    "w8a8": _compressed(
        "int-quantized",
        _INT8 | {"strategy": "channel"},
        _INT8 | {"strategy": "token", "dynamic": True},
    ),
}
_MLPS = CHECKPOINTS["nvfp4"]["config_groups"]["group_0"] | {"targets": [r"re:.*mlp\..*_proj$"]}
NVFP4_MLPS = CHECKPOINTS["nvfp4"] | {"config_groups": {"group_0": _MLPS}}  # experts included
_WEIGHTS = {
    "fp8": "FP8 weights",
    "fp8_per_tensor": "FP8 weights",
    "fp8_per_channel": "FP8 weights by channel",
    "fp8_per_block": "FP8 weights in blocks",
    "int4": f"INT4 weights in groups of {INT4_GROUP}",
    "nvfp4": "NVFP4 weights",
    "w8a8": "INT8 weights and inputs",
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


def fixed_cache(gib: float | None) -> dict[str, Any]:
    """Return the arguments with which an engine can start beside others, or none without a size."""
    return (
        {"kv_cache_memory_bytes": int(gib * 2**30), "gpu_memory_utilization": 0.05} if gib else {}
    )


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
    def add_format_flags(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--quantization", choices=_WEIGHTS, help="as vLLM's, or a seeded checkpoint's")
        add("--kv-cache-dtype", choices=("auto", "fp8"), default="auto", help="as vLLM's")

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        Variant.add_format_flags(parser)
        add = parser.add_argument
        add("--drafts", type=int, choices=range(8), default=0, help="a step, from EAGLE-3 or MTP")
        add("--lora", action="store_true", help="puts one adapter on every request")

    @property
    def is_plain(self) -> bool:
        return self == Variant()

    @property
    def limits(self) -> Limits:
        uses_fp8 = "fp8" in (self.quantization or self.stored or "") or self.kv_cache_dtype == "fp8"
        # In W8A8 too, only stock vLLM quantises a small batch's inputs.
        return FP8_LIMITS if uses_fp8 or self.quantization == "w8a8" else BF16_LIMITS

    def describe(self) -> str:
        parts = (
            _WEIGHTS[self.quantization] if self.quantization else _STORED[self.stored or "bf16"],
            self.kv_cache_dtype == "fp8" and "FP8 cache",
            self.drafts and f"{'MTP' if self.stored else 'EAGLE-3'} with {self.drafts} drafts",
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
        config = load_config(model)
        if self == Variant("nvfp4", stored="bf16") and config["model_type"].startswith("qwen3_5"):
            overrides = {"hf_overrides": {"quantization_config": NVFP4_MLPS}}
            return _published_engine(config, folder, images) | overrides, None
        if self == Variant(drafts=self.drafts, stored="bf16") and config["model_type"] == "qwen3_5":
            drafts = {"method": "mtp", "num_speculative_tokens": self.drafts}
            return _published_engine(config, folder, images) | {"speculative_config": drafts}, None
        config = read_config(model)
        engine: dict[str, Any] = {"load_format": SEEDED_FORMAT}
        engine["kv_cache_dtype"] = self.kv_cache_dtype
        if self.quantization in CHECKPOINTS:
            engine["hf_overrides"] = {"quantization_config": CHECKPOINTS[self.quantization]}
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
