"""How a checkpoint stores one layer, read from its settings. What we cannot run is refused here."""

import re
from typing import Any, NamedTuple, NoReturn

import torch

from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.ops.matmul.formats.base import CHUNK
from vllm_plugin.ops.matmul.formats.int4 import INT4_GROUPS
from vllm_plugin.ops.matmul.formats.mxfp4 import MXFP4_GROUP
from vllm_plugin.ops.matmul.formats.mxfp8 import MXFP8_GROUP
from vllm_plugin.ops.matmul.formats.nvfp4 import NVFP4_GROUP
from vllm_plugin.refusals.formats import refuse_quantisation


class Scheme(NamedTuple):
    layout: str  # one of those in `layouts.stored_tensors`
    rows: int = 1  # outputs that share a scale; 0 for all
    group: int = 0  # inputs that share a scale; 0 for all
    zeros: bool = False
    quantised_inputs: bool = False  # in the weight's own format, for a large batch
    scale_name: str = "weight_scale"
    bits: int = 4  # of a code that shares an int32 with others

    @property
    def packs_integers(self) -> bool:
        return self.layout in ("awq", "gptq", "packed")

    @property
    def packs_outputs(self) -> bool:
        """Whether one of its tensors has something other than a row for each output or block."""
        return self.layout in ("awq", "gptq") or self.zeros


GPT_OSS = Scheme("gpt_oss", group=MXFP4_GROUP)
_MXFP4, _MXFP8 = Scheme("mxfp4", group=MXFP4_GROUP), Scheme("mxfp8", group=MXFP8_GROUP)
MODELOPT_INT8 = "INT8_PB_WO"
_MODELOPT = {
    "FP8": Scheme("fp8", 0, 0, quantised_inputs=True),
    "W8A16_FP8": Scheme("fp8", 0, 0),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", 1, 0, quantised_inputs=True),
    "FP8_PB_WO": Scheme("fp8", CHUNK, CHUNK, quantised_inputs=True),
    "NVFP4": Scheme("modelopt_nvfp4", group=NVFP4_GROUP),
    "W4A16_NVFP4": Scheme("modelopt_nvfp4", group=NVFP4_GROUP),
    "MXFP8": _MXFP8,
}
ONLINE = {
    "fp8_per_tensor": Scheme("online", 0, 0, quantised_inputs=True),
    "fp8_per_channel": Scheme("online", 1, 0, quantised_inputs=True),
    "fp8_per_block": Scheme("online", CHUNK, CHUNK, quantised_inputs=True),
}
_COMPRESSED, _PACKED = "compressed-tensors", "pack-quantized"
_GPTQ_FORMATS = None, "gptq", "gptq_v2"
_E4M3 = r"(torch\.)?(fp8|float8|((fp8|float8|f8)[_-]?)?e4m3(fn)?)"  # as checkpoints spell it


def _refuse(method: str, name: str, value: Any) -> NoReturn:
    refuse_quantisation(f"{method} quantisation with {name}={value}")


def _require(method: str, settings: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuse a setting whose value is not allowed. One that is absent counts as None."""
    for name, values in allowed.items():
        value = settings.get(name)
        if (value.lower() if isinstance(value, str) else value) not in values:
            _refuse(method, name, value)


def fp8_scheme(settings: dict[str, Any]) -> Scheme:
    _require("fp8", settings, weight_block_size=(None, [CHUNK, CHUNK], (CHUNK, CHUNK)))
    for name in "fmt", "store_dtype", "expert_dtype":
        if not re.fullmatch(_E4M3, str(settings.get(name) or "fp8"), re.IGNORECASE):
            _refuse("fp8", name, settings[name])
    if settings.get("weight_block_size"):
        return Scheme("fp8", CHUNK, CHUNK, quantised_inputs=True, scale_name="weight_scale_inv")
    return Scheme("fp8", 0, 0, quantised_inputs=True)


def awq_scheme(settings: dict[str, Any]) -> Scheme:
    older = {"w_bit": "bits", "q_group_size": "group_size"}  # which vLLM prefers
    settings = settings | {new: settings[old] for old, new in older.items() if old in settings}
    _require(
        "awq", settings, bits=(4,), group_size=(-1, *INT4_GROUPS), zero_point=(True,),
        version=(None, "gemm"), format=(None, "gemm"),
    )  # fmt: skip
    return Scheme("awq", group=max(settings["group_size"], 0), zeros=True)


def gptq_scheme(settings: dict[str, Any], changes: dict[str, Any] | None = None) -> Scheme:
    """Read GPTQ's settings, with the `changes` that a `dynamic` rule makes for some layers."""
    method, settings = "dynamic gptq" if changes else "gptq", settings | (changes or {})
    _require(
        method, settings, bits=(4, 8), group_size=(-1, *INT4_GROUPS), sym=(True,),
        checkpoint_format=_GPTQ_FORMATS, format=_GPTQ_FORMATS, is_marlin_format=(None, False),
        pack_dtype=(None, "int32", "torch.int32"),
    )  # fmt: skip
    if settings["group_size"] > 0:  # The order of inputs matters only to groups.
        _require(method, settings, desc_act=(None, False))
    return Scheme("gptq", group=max(settings["group_size"], 0), bits=settings["bits"])


def auto_round_scheme(settings: dict[str, Any]) -> Scheme | None:
    """Read AutoRound's settings, or one layer's on top of them. None is an unquantised layer."""
    method, packing = "auto-round", str(settings.get("packing_format") or "").lower()
    if settings.get("bits", 0) >= 16:
        return None
    _require(method, settings, rotation_config=(None, {}), hadamard_config=(None, {}))
    if str(settings.get("data_type")).lower().startswith("mx_fp"):
        _require(method, settings, bits=(4, 8), group_size=(MXFP4_GROUP,))
        _require(method, settings, packing_format=(None, "auto_round:llm_compressor"))
        return _MXFP4 if settings["bits"] == 4 else _MXFP8
    _require(
        method, settings, data_type=(None, "int"), group_size=(-1, *INT4_GROUPS),
        packing_format=(None, "auto_round:auto_gptq", "auto_round:auto_awq"),
        act_bits=(None, 16, 32),
    )  # fmt: skip
    group = max(settings["group_size"], 0)
    if packing.endswith("awq"):
        _require(f"{method} (AWQ packing)", settings, bits=(4,))
        return Scheme("awq", group=group, zeros=True)
    _require(method, settings, bits=(4, 8), sym=(None, True))
    return Scheme("gptq", group=group, bits=settings["bits"])


def modelopt_scheme(settings: dict[str, Any]) -> Scheme:
    """Read ModelOpt's settings, or those of one layer of a mixed-precision checkpoint."""
    algorithm = str(settings.get("quant_algo")).upper()
    _require("ModelOpt", settings, weight_scale_encoding=(None,), pre_quant_scale=(None, False))
    if algorithm == MODELOPT_INT8 and not is_older_than("0.35.0"):
        _require("ModelOpt", settings, group_size=(*INT4_GROUPS, *map(str, INT4_GROUPS)))
        return Scheme("grouped_int8", group=int(settings["group_size"]))
    if (scheme := _MODELOPT.get(algorithm)) is None:
        _refuse("ModelOpt", "quant_algo", settings.get("quant_algo"))
    if scheme.group:
        _require("ModelOpt", settings, group_size=(None, scheme.group, str(scheme.group)))
    return scheme


def modelopt_schemes(config: dict[str, Any]) -> list[Scheme]:
    """Check a ModelOpt checkpoint's settings, nested or flat, and list the formats in it."""
    settings = config | config.get("quantization", {})
    caches = None, "fp8", "nvfp4"  # An NVFP4 cache's scales are those that an FP8 one needs.
    _require("ModelOpt", settings, kv_cache_quant_algo=caches, moe_quant_algo=(None,))
    if isinstance(cache := settings.get("kv_cache_scheme"), dict):
        _require("KV cache", cache, type=("float",), num_bits=(4, 8))
    else:
        _require("ModelOpt", settings, kv_cache_scheme=caches)
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        return [modelopt_scheme(settings)]
    return [modelopt_scheme(layer) for layer in settings.get("quantized_layers", {}).values()]


def compressed_scheme(target: dict[str, Any], checkpoint_format: str) -> Scheme:
    """Read one of a compressed-tensors checkpoint's groups of layers, as vLLM has parsed it."""
    weights, inputs = target["weights"].model_dump(mode="json"), target["input_activations"]
    stored = {"format": target.get("format") or checkpoint_format, "input_activations": inputs}
    _require(_COMPRESSED, target, output_activations=(None,))
    _require(_COMPRESSED, weights, num_bits=(4, 8), actorder=(None, False, "weight", "static"))
    is_in_groups = weights["strategy"] in ("group", "tensor_group")
    if weights["type"] == "float" and (is_in_groups or weights["num_bits"] == 4):
        return _compressed_microscaled(weights, stored)
    if weights["type"] == "int" and (weights["num_bits"] == 4 or stored["format"] == _PACKED):
        _require(_COMPRESSED, weights, strategy=("group", "channel"))
        _require(_COMPRESSED, weights, group_size=(None, -1, *INT4_GROUPS))
        _require(_COMPRESSED, stored, input_activations=(None,), format=(_PACKED,))
        group, zeros = max(weights["group_size"] or 0, 0), not weights["symmetric"]
        return Scheme("packed", group=group, zeros=zeros, bits=weights["num_bits"])
    layout, sharing = "int8", {"tensor": (0, 0), "channel": (1, 0)}
    if weights["type"] == "float":
        layout, sharing["block"] = "fp8", (CHUNK, CHUNK)
    _require(_COMPRESSED, weights, strategy=tuple(sharing), symmetric=(True,))
    _require(_COMPRESSED, weights, block_structure=(None, [CHUNK, CHUNK]))
    _require(_COMPRESSED, stored, format=(f"{weights['type']}-quantized", "naive-quantized"))
    if inputs:
        given = inputs.model_dump(mode="json")
        _require(f"{_COMPRESSED} input", given, type=(weights["type"],), num_bits=(8,))
    return Scheme(layout, *sharing[weights["strategy"]], quantised_inputs=inputs is not None)


def _compressed_microscaled(weights: dict[str, Any], stored: dict[str, Any]) -> Scheme:
    """Read NVFP4, MXFP4 or MXFP8. Their inputs keep the model's dtype, whatever is asked."""
    scheme, stored_as = _MXFP8, "mxfp8-quantized"
    if weights["strategy"] == "tensor_group":
        _require(_COMPRESSED, weights, num_bits=(4,))
        scheme, stored_as = Scheme("nvfp4", group=NVFP4_GROUP), "nvfp4-pack-quantized"
    elif weights["num_bits"] == 4:
        scheme, stored_as = _MXFP4, "mxfp4-pack-quantized"
    _require(_COMPRESSED, weights, group_size=(scheme.group,), symmetric=(True,))
    _require(_COMPRESSED, stored, format=(stored_as,))
    return scheme


def check_compressed(settings: dict[str, Any]) -> None:
    """Refuse what a compressed-tensors checkpoint may ask for beside its groups of layers."""
    if any((settings.get("transform_config") or {}).values()):
        refuse_quantisation("compressed-tensors checkpoints with a transform_config")
    if (sparsity := settings.get("sparsity_config") or {}).get("targets"):
        _require("sparsity_config in compressed-tensors", sparsity, format=("dense",))
    if cache := settings.get("kv_cache_scheme"):
        _require("KV cache", cache, type=("float",), num_bits=(8,), strategy=("tensor",))
    for name, group in (settings.get("config_groups") or {}).items():
        targets = group.get("targets") or []
        is_for_the_cache = len(targets) == 1 and targets[0].endswith("Attention")
        if not (group.get("weights") or is_for_the_cache):
            refuse_quantisation(f"the compressed-tensors group {name}, which quantises no weights")


def check_dtype(scheme: Scheme, dtype: torch.dtype) -> None:
    """Refuse a model's dtype that cannot hold the format's scales."""
    if scheme.layout in ("mxfp4", "mxfp8") and dtype == torch.float16:
        refuse_quantisation(f"{scheme.layout.upper()} in float16", "Pass --dtype bfloat16")


def check_shape(scheme: Scheme, name: str, parts: list[int], k: int, is_sharded: bool) -> None:
    """Refuse a rank's shard that the format cannot hold. `is_sharded` says that ranks divide K."""
    multiple = 8 if scheme.packs_integers and scheme.bits == 4 else 16
    if scheme.group and (is_sharded or scheme.rows == 1):  # Only a block may be cut short.
        multiple = scheme.group
    if k % multiple:
        refuse_quantisation(
            f"quantising {name}, whose {k} inputs on each rank are no multiple of {multiple}",
            "Lower --tensor-parallel-size" if is_sharded else None,
        )
    if scheme.packs_integers and any(part % 8 for part in parts):
        what = f"INT{scheme.bits} in {name}, whose {parts} outputs are not multiples of 8"
        refuse_quantisation(what)
