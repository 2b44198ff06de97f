"""vLLM's quantisation configs, which know what a checkpoint leaves out, with our methods.

Importing this registers them. A worker imports it when it unpickles the engine's config.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptFp8Config,
    ModelOptMixedPrecisionConfig,
    ModelOptMxFp8Config,
    ModelOptNvFp4Config,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_plugin.compat.quantised_names import (
    check_reordered_rows,
    listing_stored_parts,
    modelopt_algorithm,
)
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.layers.quantised import schemes
from vllm_plugin.layers.quantised.methods import QuantisedExpertsMethod, QuantisedLinearMethod
from vllm_plugin.layers.quantised.plain import StoredTensors, plain_modules, stays_plain
from vllm_plugin.layers.quantised.schemes import Scheme
from vllm_plugin.ops.shapes import FLOAT_DTYPES
from vllm_plugin.refusals.formats import refuse_quantisation

_STACK_OF_EXPERTS = r"(.*?\.)??experts(?=\.|$)"
_STACKED_PARTS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("gate_proj", "up_proj", "down_proj"): ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"): ("w13", "w2"),
}
_VISION_TOWERS = "vision_tower", "vision_model", "vit_large_projector"  # ModelOpt may not list them


def _common(found: set[Scheme | None], prefix: str) -> Scheme | None:
    """Returns the one format of the matrices that a layer fuses or stacks."""
    if len(found) > 1:
        refuse_quantisation(f"different formats among the matrices of {prefix}")
    return found.pop()


def _head_is_tied() -> bool:
    """Tells whether the model multiplies by its embedding, and loads no head."""
    model = get_current_vllm_config().model_config
    configs = (model.hf_config, model.hf_text_config) if model else ()
    return any(vars(config).get("tie_word_embeddings") for config in configs)


class OnOurKernels:
    scheme: Scheme  # of most layers

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @functools.cached_property
    def stored(self) -> StoredTensors:
        return StoredTensors()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)  # type: ignore[misc]
        self.stored.renamings.append(hf_to_vllm_mapper)

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        """Returns the layer's format, or None if it is not quantised."""
        raise NotImplementedError

    def scheme_of_experts(self, layer: Any, prefix: str, parts: tuple[str, ...]) -> Scheme | None:
        """Returns the experts' format. `parts` names an expert's projections, `down` last."""
        return self.scheme_of(layer, prefix)

    def scheme_of_head(self, layer: Any, prefix: str) -> Scheme | None:
        """Returns the head's format. Most checkpoints cannot have one."""
        return None

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_plain = stays_plain(layer, prefix, self.stored, is_online=isinstance(self, Online))
        if isinstance(layer, LinearBase):
            with listing_stored_parts(self, prefix):
                scheme = None if is_plain else self.scheme_of(layer, prefix)
            if scheme is None:
                return UnquantizedLinearMethod()
            check_reordered_rows(prefix, packs_outputs=scheme.packs_outputs)
            return QuantisedLinearMethod(scheme)
        if isinstance(layer, RoutedExperts):
            names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            parts = tuple(filter(None, names))
            scheme = None if is_plain else self.scheme_of_experts(layer, prefix, parts)
            return None if scheme is None else QuantisedExpertsMethod(scheme, layer.moe_config)
        if isinstance(layer, ParallelLMHead):
            scheme = self.scheme_of_head(layer, prefix)
            return None if scheme is None or _head_is_tied() else QuantisedLinearMethod(scheme)
        return self.other_method(layer, prefix)

    def other_method(self, layer: Any, prefix: str) -> Any:
        """For embeddings, and for attention, whose method loads the KV cache's scales."""
        return BaseKVCacheMethod(self) if isinstance(layer, (Attention, MLAAttention)) else None


@register_quantization_config("fp8")
class Fp8(OnOurKernels, Fp8Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        scheme, self = schemes.fp8_scheme(config), super().from_config(config)
        self.scheme = scheme
        return self

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        fused, mode = self.packed_modules_mapping, self.ignored_layers_match_mode
        skipped = is_layer_skipped(prefix, self.ignored_layers, fused, match_mode=mode)
        return None if skipped else self.scheme


@register_quantization_config("awq")
@register_quantization_config("awq_marlin")
@register_quantization_config("auto_awq")
class Awq(OnOurKernels, AutoAWQConfig):
    modules_to_not_convert: list[str]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        scheme, self = schemes.awq_scheme(config), super().from_config(config)
        self.scheme = scheme
        return self

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """vLLM would also list a module with a tensor of its own, and so every layer within it."""
        if not self.modules_to_not_convert:
            self.modules_to_not_convert = plain_modules(model_name, revision)

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        left_out, fused = self.modules_to_not_convert, self.packed_modules_mapping
        skipped = is_layer_skipped(prefix, left_out, fused, match_mode="substring")
        return None if skipped else self.scheme

    def scheme_of_head(self, layer: Any, prefix: str) -> Scheme | None:
        return self.scheme_of(layer, prefix) if self.lm_head_quantized else None


@register_quantization_config("gptq")
@register_quantization_config("gptq_marlin")
@register_quantization_config("auto_gptq")
class Gptq(OnOurKernels, AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        for pattern, changes in (config.get("dynamic") or {}).items():
            if not pattern.startswith("-:"):
                schemes.gptq_scheme(config, changes)
        scheme, self = schemes.gptq_scheme(config), super().from_config(config)
        self.scheme = scheme
        return self

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        listed = gptq_utils.is_layer_gptq_quantized(
            prefix, self.modules_in_block_to_quantize, self.packed_modules_mapping
        )
        parent, dot, fused = prefix.rpartition(".")
        parts = [parent + dot + part for part in self.packed_modules_mapping.get(fused, ())]
        return self._scheme_by_rules(prefix, parts) if listed else None

    def scheme_of_head(self, layer: Any, prefix: str) -> Scheme | None:
        return self._scheme_by_rules(prefix, []) if self.lm_head_quantized else None

    def scheme_of_experts(self, layer: Any, prefix: str, parts: tuple[str, ...]) -> Scheme | None:
        """Follows the list of quantised modules, unless it names no experts at all."""
        names = gptq_utils.flatten_list(self.modules_in_block_to_quantize)
        stacks = {found[0] for name in names if (found := re.match(_STACK_OF_EXPERTS, name))}
        # A name may be relative to its layer, and some models give the prefix of the whole block.
        listed = any(f".{prefix}".endswith(f".{s}") or s.startswith(f"{prefix}.") for s in stacks)
        first = [f"{prefix}.0.{part}" for part in parts]
        return self._scheme_by_rules(prefix, first) if listed or not stacks else None

    def _scheme_by_rules(self, prefix: str, parts: list[str]) -> Scheme | None:
        """Applies the first `dynamic` rule that matches each part, or failing that the layer.

        A quantiser's rules name parts as the checkpoint does, and vLLM renames no patterns.
        """
        parts = parts or [prefix]
        if all(self.stored.has_plain(f"{part}.weight") for part in parts):
            return None
        for names in map(self.stored.name_of_packed, parts), parts, [prefix]:
            rules = [gptq_utils.get_dynamic_override(self, name) for name in names]
            if any(rule is not None for rule in rules):
                break
        settings = self.full_config
        found = {None if rule is False else schemes.gptq_scheme(settings, rule) for rule in rules}
        return _common(found, prefix)


@register_quantization_config("inc")
class AutoRound(OnOurKernels, INCConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        scheme = schemes.auto_round_scheme(config)
        for pattern, changes in (config.get("extra_config") or {}).items():
            own = schemes.auto_round_scheme(config | changes)
            if own and scheme and own.packs_integers != scheme.packs_integers:
                refuse_quantisation(f"auto-round quantisation with another data_type for {pattern}")
        self = super().from_config(config)
        self.scheme, self._settings = scheme, config
        return self

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if self.stored.has_plain(f"{prefix}.weight"):
            return None
        own = zip(("bits", "group_size", "sym"), self.get_layer_config(layer, prefix), strict=True)
        return schemes.auto_round_scheme(self._settings | dict(own))

    def scheme_of_experts(self, layer: Any, prefix: str, parts: tuple[str, ...]) -> Scheme | None:
        named = prefix in (self.extra_config or {})
        names = [prefix] if named else [f"{prefix}.0.{part}" for part in parts]
        return _common({self.scheme_of(layer, name) for name in names}, prefix)

    def scheme_of_head(self, layer: Any, prefix: str) -> Scheme | None:
        return self.scheme_of(layer, prefix)


class ModelOpt(OnOurKernels):
    """What the configs of ModelOpt's formats share. Each also subclasses vLLM's own."""

    is_layer_excluded: Callable[[str], bool]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        found, self = schemes.modelopt_schemes(config), super().from_config(config)  # type: ignore[misc]
        self.scheme = found[0]
        return self

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        is_in_tower = any(tower in prefix for tower in _VISION_TOWERS)
        return None if is_in_tower or self.is_layer_excluded(prefix) else self.scheme

    def scheme_of_head(self, layer: Any, prefix: str) -> Scheme | None:
        """A checkpoint without a list of exclusions still has a plain head."""
        scheme = self.scheme_of(layer, prefix)
        return None if scheme is None or self.stored.has_plain(f"{prefix}.weight") else scheme


@register_quantization_config("modelopt")
class ModelOptFp8(ModelOpt, ModelOptFp8Config):
    pass


@register_quantization_config("modelopt_fp4")
class ModelOptNvfp4(ModelOpt, ModelOptNvFp4Config):
    pass


@register_quantization_config("modelopt_mxfp8")
class ModelOptMxfp8(ModelOpt, ModelOptMxFp8Config):
    pass


if not is_older_than("0.35.0"):
    from vllm.model_executor.layers.quantization.modelopt import ModelOptInt8Config

    @register_quantization_config("modelopt_int8")
    class ModelOptInt8(ModelOpt, ModelOptInt8Config):
        pass


@register_quantization_config("modelopt_mixed")
class ModelOptMixed(ModelOpt, ModelOptMixedPrecisionConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        algorithm = None if self.is_layer_excluded(prefix) else modelopt_algorithm(self, prefix)
        settings = {"quant_algo": algorithm}
        if not is_older_than("0.35.0") and algorithm == schemes.MODELOPT_INT8:
            settings["group_size"] = self.layer_group_size(prefix)
        return schemes.modelopt_scheme(settings) if algorithm else None

    def other_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, VocabParallelEmbedding) and self.scheme_of(layer, prefix):
            refuse_quantisation(f"a quantised {prefix}")
        return super().other_method(layer, prefix)


@register_quantization_config("compressed-tensors")
class CompressedTensors(OnOurKernels, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        schemes.check_compressed(config)
        # What passed that check changes nothing: the tensors are stored dense and untransformed.
        self = super().from_config(config | {"sparsity_config": None, "transform_config": None})
        targets = self.target_scheme_map.values()
        found = [schemes.compressed_scheme(target, self.quant_format) for target in targets]
        self.scheme = found[0] if found else None
        return self

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        target = self.get_scheme_dict(layer, prefix)
        return schemes.compressed_scheme(target, self.quant_format) if target else None

    def scheme_of_experts(self, layer: Any, prefix: str, parts: tuple[str, ...]) -> Scheme | None:
        """Asks for the first expert's matrices, or if no list names those, for their stacks."""
        self._add_fused_moe_to_target_scheme_map()
        first = [f"{prefix}.0.{part}" for part in parts]
        found = {self.scheme_of(layer, name) for name in first}
        ignored = (should_ignore_layer(n, self.ignore, self.packed_modules_mapping) for n in first)
        if found == {None} and not any(ignored):
            stacks = _STACKED_PARTS.get(parts, parts)
            found = {self.scheme_of(layer, f"{prefix}.{stack}") for stack in stacks}
        return _common(found, prefix)

    def scheme_of_head(self, layer: Any, prefix: str) -> Scheme | None:
        """To the quantiser a head is a `Linear`, which vLLM's is not."""
        scheme, linear = self.scheme_of(layer, prefix), self.target_scheme_map.get("Linear")
        is_ignored = should_ignore_layer(prefix, self.ignore, self.packed_modules_mapping)
        if scheme is None and linear and not is_ignored and self.stored.has_scales(prefix):
            return schemes.compressed_scheme(linear, self.quant_format)
        return scheme

    def other_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, VocabParallelEmbedding):
            return CompressedTensorsConfig.get_quant_method(self, layer, prefix)
        if self.scheme_of(layer, prefix) is not None:
            refuse_quantisation(f"a quantised {prefix}")
        return None


@register_quantization_config("gpt_oss_mxfp4")
class GptOss(OnOurKernels, GptOssMxfp4Config):
    scheme = schemes.GPT_OSS

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        return self.scheme if isinstance(layer, RoutedExperts) else None


class Online(OnOurKernels, OnlineQuantizationConfig):
    def __init__(self, args: Any, name: str) -> None:
        super().__init__(args)
        self.scheme = schemes.ONLINE[name]

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, LinearBase) and layer.input_size % 16:  # as in some vision towers
            return None
        fused = self.packed_modules_mapping
        skipped = should_ignore_layer(prefix, self.ignored_layers, fused, use_fnmatch=True)
        return None if skipped else self.scheme


def adopt_quantisation(config: VllmConfig) -> None:
    """vLLM builds its online config by class, not by a name that could be registered."""
    given, name, cache = config.quant_config, config.model_config.quantization, config.cache_config
    if type(given) is OnlineQuantizationConfig:
        name = "fp8_per_tensor" if name == "fp8" else name
        usual = resolve_quantization_config(name, {"ignore": given.args.ignore})
        if name in schemes.ONLINE and given.args == usual:
            config.quant_config = given = Online(given.args, name)
    if not isinstance(given, OnOurKernels) or config.quant_config.online_quantization_config:
        refuse_quantisation("this --quantization-config", "Keep only its `ignore` list")
    if (config.model_config.model_arch_config.quantization_config or {}).get("moe_sparsity_config"):
        refuse_quantisation("checkpoints with a moe_sparsity_config")
    if (
        isinstance(given, CompressedTensors)
        and given.kv_cache_scheme
        and cache.cache_dtype == "auto"
    ):
        cache.cache_dtype = "fp8"  # as vLLM's attention layer would, later
