"""How a checkpoint stores one layer, read from its settings. What we cannot run is refused here."""

import re
from typing import Any, NamedTuple, NoReturn

from vllm_plugin.ops.matmul.formats.base import CHUNK
from vllm_plugin.ops.matmul.formats.int4 import INT4_GROUPS
from vllm_plugin.ops.matmul.formats.mxfp4 import MXFP4_GROUP
from vllm_plugin.refusals.formats import refuse_quantisation


class Scheme(NamedTuple):
    layout: str  # "fp8", "online" (unquantised on disk), "awq", "gptq", "packed" or "mxfp4"
    rows: int = 1  # outputs that share a scale; 0 for all
    group: int = 0  # inputs that share a scale; 0 for all
    zeros: bool = False
    fp8_inputs: bool = False
    scale_name: str = "weight_scale"

    @property
    def kind(self) -> str:
        return {"fp8": "fp8", "online": "fp8", "mxfp4": "mxfp4"}.get(self.layout, "int4")


MXFP4 = Scheme("mxfp4", group=MXFP4_GROUP)
ONLINE = {
    "fp8_per_tensor": Scheme("online", 0, 0, fp8_inputs=True),
    "fp8_per_channel": Scheme("online", 1, 0, fp8_inputs=True),
    "fp8_per_block": Scheme("online", CHUNK, CHUNK, fp8_inputs=True),
}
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
        return Scheme("fp8", CHUNK, CHUNK, fp8_inputs=True, scale_name="weight_scale_inv")
    return Scheme("fp8", 0, 0, fp8_inputs=True)


def awq_scheme(settings: dict[str, Any]) -> Scheme:
    older = {"w_bit": "bits", "q_group_size": "group_size"}  # which vLLM prefers
    settings = settings | {new: settings[old] for old, new in older.items() if old in settings}
    _require(
        "awq", settings, bits=(4,), group_size=(-1, *INT4_GROUPS), zero_point=(True,),
        version=(None, "gemm"), lm_head=(None, False),
    )  # fmt: skip
    return Scheme("awq", group=max(settings["group_size"], 0), zeros=True)


def gptq_scheme(settings: dict[str, Any], changes: dict[str, Any] | None = None) -> Scheme:
    """Read GPTQ's settings, with the `changes` that a `dynamic` rule makes for some layers."""
    method, settings = "dynamic gptq" if changes else "gptq", settings | (changes or {})
    _require(
        method, settings, bits=(4,), group_size=(-1, *INT4_GROUPS), sym=(True,),
        checkpoint_format=(None, "gptq", "gptq_v2"), is_marlin_format=(None, False),
        pack_dtype=(None, "int32", "torch.int32"), lm_head=(None, False),
    )  # fmt: skip
    if settings["group_size"] > 0:  # The order of inputs matters only to groups.
        _require(method, settings, desc_act=(None, False))
    return Scheme("gptq", group=max(settings["group_size"], 0))


def compressed_scheme(target: dict[str, Any], checkpoint_format: str) -> Scheme:
    """Read one of a compressed-tensors checkpoint's groups of layers, as vLLM has parsed it."""
    method, weights = "compressed-tensors", target["weights"].model_dump(mode="json")
    stored = {"format": target.get("format") or checkpoint_format}
    _require(method, target, output_activations=(None,))
    if weights["type"] == "int":
        _require(method, weights, num_bits=(4,), strategy=("group", "channel"))
        _require(method, weights, group_size=(None, -1, *INT4_GROUPS))
        _require(method, weights, actorder=(None, False, "weight", "static"))
        _require(method, target | stored, input_activations=(None,), format=("pack-quantized",))
        group = max(weights["group_size"] or 0, 0)
        return Scheme("packed", group=group, zeros=not weights["symmetric"])
    sharing = {"tensor": (0, 0), "channel": (1, 0), "block": (CHUNK, CHUNK)}
    _require(method, weights, num_bits=(8,), strategy=tuple(sharing), symmetric=(True,))
    _require(method, weights, block_structure=(None, [CHUNK, CHUNK]))
    _require(method, stored, format=("float-quantized", "naive-quantized"))
    if inputs := target["input_activations"]:
        _require(f"{method} input", inputs.model_dump(mode="json"), type=("float",), num_bits=(8,))
    return Scheme("fp8", *sharing[weights["strategy"]], fp8_inputs=inputs is not None)


def check_compressed(settings: dict[str, Any]) -> None:
    """Refuse what a compressed-tensors checkpoint may ask for beside its groups of layers."""
    if any((settings.get("transform_config") or {}).values()):
        refuse_quantisation("compressed-tensors checkpoints with a transform_config")
    if (sparsity := settings.get("sparsity_config") or {}).get("targets"):
        _require("sparsity_config in compressed-tensors", sparsity, format=("dense",))
    if cache := settings.get("kv_cache_scheme"):
        _require("KV cache", cache, type=("float",), num_bits=(8,), strategy=("tensor",))


def check_shape(scheme: Scheme, name: str, parts: list[int], k: int, is_sharded: bool) -> None:
    """Refuse a rank's shard that the format cannot hold. `is_sharded` says that ranks divide K."""
    multiple = {"fp8": 16, "int4": scheme.group or 8, "mxfp4": MXFP4_GROUP}[scheme.kind]
    if is_sharded and scheme.group:
        multiple = scheme.group
    if k % multiple:
        refuse_quantisation(
            f"quantising {name}, whose {k} inputs on each rank are no multiple of {multiple}",
            "Lower --tensor-parallel-size" if is_sharded else None,
        )
    if scheme.kind == "int4" and any(part % 8 for part in parts):
        refuse_quantisation(f"INT4 in {name}, whose {parts} outputs are not multiples of 8")
