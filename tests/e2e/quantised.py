"""Quantised checkpoints of a seeded model, each beside a plain one with the same values.

The compressed-tensors library rounds the weights, packs its own formats and reads them back. AWQ
and GPTQ are packed by vLLM's helpers, ModelOpt's differ in names, and gpt-oss's MXFP4 is read back
by Transformers. test_quantisers.py has checkpoints that the tools themselves write.
"""

import json
import re
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from vllm_plugin.compat.releases import is_older_than

MATRICES = r"_proj\w*$|\.w[123]$"
BY_TENSOR = {"type": "float", "num_bits": 8, "strategy": "tensor"}
BY_CHANNEL = BY_TENSOR | {"strategy": "channel"}
IN_BLOCKS = BY_TENSOR | {"strategy": "block", "block_structure": [128, 128]}
BY_TOKEN = BY_TENSOR | {"strategy": "token", "dynamic": True}
BY_GROUP = BY_TOKEN | {"strategy": "group", "group_size": 128}
NVFP4 = BY_TENSOR | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn}
MXFP8 = BY_TENSOR | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
MXFP4, INT8 = MXFP8 | {"num_bits": 4}, {"type": "int"}


def int4(group, symmetric):
    sharing = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"type": "int", "num_bits": 4, "symmetric": symmetric, **sharing}


def int8(group, symmetric):
    return int4(group, symmetric) | {"num_bits": 8}


# The method, the weights' settings and the inputs'.
CHECKPOINTS = {
    "fp8 by tensor": ("fp8", BY_TENSOR, BY_TENSOR),
    "fp8 in blocks": ("fp8", IN_BLOCKS, None),
    "compressed fp8 by tensor": ("compressed-tensors", BY_TENSOR, BY_TENSOR),
    "compressed fp8 by channel": ("compressed-tensors", BY_CHANNEL, BY_TOKEN),
    "compressed fp8 in blocks": ("compressed-tensors", IN_BLOCKS, BY_GROUP),
    "compressed fp8 weights alone": ("compressed-tensors", BY_CHANNEL, None),
    "compressed int4": ("compressed-tensors", int4(128, True), None),
    "compressed int4 with zero points": ("compressed-tensors", int4(32, False), None),
    "compressed int4 by channel": ("compressed-tensors", int4(0, False), None),
    "awq": ("awq", int4(64, False), None),
    "gptq": ("gptq", int4(32, True), None),
    "gptq by channel": ("gptq", int4(0, True), None),
    "gptq in eight bits": ("gptq", int8(64, True), None),
    "gptq in eight bits by channel": ("gptq", int8(0, True), None),
    "compressed w8a16": ("compressed-tensors", int8(128, True), None),
    "compressed w8a16 with zero points": ("compressed-tensors", int8(32, False), None),
    "compressed w8a8": ("compressed-tensors", BY_CHANNEL | INT8, BY_TOKEN | INT8),
    "compressed w8a8 by tensor": ("compressed-tensors", BY_TENSOR | INT8, BY_TENSOR | INT8),
    "compressed nvfp4": ("compressed-tensors", NVFP4, None),
    "compressed mxfp4": ("compressed-tensors", MXFP4, None),
    "compressed mxfp8": ("compressed-tensors", MXFP8, None),
    "modelopt fp8": ("modelopt", BY_TENSOR, BY_TENSOR),
    "modelopt nvfp4": ("modelopt", NVFP4, None),
    "fp8_per_tensor": ("online", BY_TENSOR, None),
    "fp8_per_channel": ("online", BY_CHANNEL, None),
    "fp8_per_block": ("online", IN_BLOCKS, None),
}
if not is_older_than("0.35.0"):
    CHECKPOINTS["modelopt int8"] = "modelopt", int8(32, True), None


def _format(weights, inputs):
    if weights["type"] == "int":
        return "int-quantized" if inputs else "pack-quantized"
    named = {"nvfp4-pack": NVFP4, "mxfp4-pack": MXFP4, "mxfp8": MXFP8}
    return next((name for name, each in named.items() if each == weights), "float") + "-quantized"


def _scheme(name):
    method, weights, inputs = CHECKPOINTS[name]
    return method, QuantizationScheme(
        targets=["Linear"],
        weights=QuantizationArgs(**weights),
        input_activations=inputs and QuantizationArgs(**inputs),
        format=_format(weights, inputs),
    )


def _ranges(weight, args):
    rows, group = args.block_structure or (1, args.group_size or weight.shape[1])
    if args.strategy == "tensor":
        return weight.min(), weight.max()
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % group, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, group)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def quantise_matrix(name, weight):
    """The checkpoint's tensors by their suffixes, and the values that they stand for."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack

    method, scheme = _scheme(name)
    bits, is_nvfp4, given = scheme.weights.num_bits, "nvfp4" in name, {}
    if is_nvfp4:
        given["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(
        *_ranges(weight, scheme.weights), scheme.weights, *given.values()
    )
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    given |= {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    stored = compressor.compress(given, scheme)
    if scheme.weights.block_structure:  # Version 0.17's `decompress` guesses the blocks' size.
        values = dequantize(stored["weight"], scale, args=scheme.weights)
    elif is_nvfp4:  # `decompress` would round to bf16.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        scales = {"scale": scale.float(), "global_scale": stored["weight_global_scale"]}
        values = dequantize(codes, **scales, args=scheme.weights)
    else:
        values = compressor.decompress(stored, scheme)["weight"].to(weight.dtype)
    if method in ("awq", "gptq"):
        middle = 1 << bits - 1
        codes = quantize(weight, scale, zero, scheme.weights, dtype=torch.int8).T.int() + middle
        zeros = zero.T.int() + middle - int(method == "gptq")  # GPTQ stores one less.
        stored = {"scales": scale.T, "qzeros": awq_pack(zeros, bits, *zeros.shape)}
        stored["qweight"] = (awq_pack if method == "awq" else gptq_pack)(codes, bits, *codes.shape)
    if method == "gptq":
        stored["g_idx"] = torch.arange(len(codes)).int() // (len(codes) // scale.shape[1])
    if method == "modelopt" and is_nvfp4:
        stored["weight"] = stored.pop("weight_packed")
        stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale").reshape(())
        stored["input_scale"] = torch.tensor(0.002)
    if name == "modelopt int8":
        codes = quantize(weight, scale, zero, scheme.weights, dtype=torch.int8)
        stored = {"weight": codes, "weight_scale": scale}
    elif method == "fp8" and scheme.weights.block_structure:
        stored["weight_scale_inv"] = stored.pop("weight_scale")
    elif method in ("fp8", "modelopt") and not is_nvfp4:
        stored["weight_scale"] = scale.reshape(())
    if scheme.input_activations and not scheme.input_activations.dynamic:
        stored["input_scale"] = torch.full_like(stored["weight_scale"], 0.05)
    return {"weight": weight} if method == "online" else stored, values


def settings_of(name, left_out=(), **more):
    """`quantization_config`, or None where a flag asks for the format."""
    method, scheme = _scheme(name)
    weights, left_out = scheme.weights, ["lm_head", *left_out]
    integers = {"quant_method": method, "bits": weights.num_bits}
    integers["group_size"] = weights.group_size or -1
    if method == "compressed-tensors":
        config = QuantizationConfig(
            config_groups={"group_0": scheme}, format=scheme.format, ignore=left_out,
            quantization_status="compressed", **more,
        )  # fmt: skip
        return config.model_dump(mode="json")
    return {
        "awq": integers | {"zero_point": True, "version": "gemm"},
        "gptq": integers | {"sym": True, "desc_act": False},
        "modelopt": {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4" if weights.num_bits == 4 else "FP8",
            **({"quant_algo": "INT8_PB_WO", "group_size": 32} if name == "modelopt int8" else {}),
            "ignore": left_out,
            **more,
        },
        "fp8": {
            "quant_method": "fp8",
            "activation_scheme": "static" if scheme.input_activations else "dynamic",
            "weight_block_size": weights.block_structure,
            "ignored_layers": left_out,
        },
    }.get(method)


def save_pair(model, stored, values, settings):
    folder = shutil.copytree(model, model.with_name(f"{model.name}-quantised"))
    for place, tensors in (folder, stored), (model, values):
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((model / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def quantise_model(model, name, left_out=(), extra=(), modules=MATRICES, **settings):
    """Returns the new checkpoint, and leaves its values in `model`."""
    values, stored = load_file(model / "model.safetensors"), dict(extra)
    for key, weight in values.items():
        module = key.removesuffix(".weight")
        if module != key and module not in left_out and re.search(modules, module):
            tensors, values[key] = quantise_matrix(name, weight)
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
        else:
            stored[key] = weight
    return save_pair(model, stored, values, settings_of(name, left_out, **settings))


def quantise_gpt_oss(model):
    """The same for MXFP4, with random codes that are large enough to meet the clamp."""
    values, stored = load_file(model / "model.safetensors"), {}
    for key, weight in values.items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, depth // 32, 16), dtype=torch.uint8)
            least = 122 if "gate_up" in key else 118
            scales = torch.randint(least, least + 3, blocks.shape[:3], dtype=torch.uint8)
            stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            values[key] = convert_moe_packed_tensors(blocks, scales).to("cpu", weight.dtype)
        else:
            stored[key] = weight
    return save_pair(model, stored, values, {"quant_method": "mxfp4"})
