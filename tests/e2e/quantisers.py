"""Quantises a model with llm-compressor, ModelOpt or AutoRound, in an environment that has them.

    python quantisers.py RECIPE MODEL FOLDER

FOLDER gets the tool's checkpoint as `quantised`, and the tool's own reading of it as `dequantised`.
The tools pin other releases of Transformers than vLLM, so this imports nothing of the project.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION = (
    "The river rises in the hills and runs east for two hundred miles before it meets the sea. "
    "Barges carried grain along it until the railway came, and the towns on its banks still hold "
    "their markets beside the old quays. def area(r): return 3.14159 * r ** 2"
)
ROUTERS = ["re:.*mlp.gate$", "re:.*shared_expert_gate$"]


def calibration_ids(source):
    if (source / "tokenizer.json").exists():
        return AutoTokenizer.from_pretrained(source)(CALIBRATION, return_tensors="pt").input_ids
    return torch.randint(3, json.loads((source / "config.json").read_text())["vocab_size"], (1, 64))


def stored_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def by_module(tensors):
    modules = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        modules.setdefault(module, {})[suffix] = tensor
    return modules


def llm_compressor(model, source, folder, preset, weights=(), inputs=()):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from torch.utils.data import DataLoader

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= weights
    if inputs:
        scheme["input_activations"] |= inputs
    groups = {"group_0": QuantizationScheme(**scheme)}
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", *ROUTERS])
    ids = calibration_ids(source)[0]
    batches = DataLoader([{"input_ids": ids, "attention_mask": torch.ones_like(ids)}])
    processor = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    oneshot(model=model, recipe=recipe, dataset=batches, processor=processor, pipeline="basic")
    model.save_pretrained(folder, save_compressed=True)

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = QuantizationScheme(**settings["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(scheme.format or settings["format"])
    values = {}
    for module, stored in by_module(stored_tensors(folder)).items():
        if "weight_scale" in stored:
            if stored["weight_scale"].element_size() > 1:  # or the values would be rounded
                stored["weight_scale"] = stored["weight_scale"].float()
            values[module] = compressor.decompress(stored, scheme)["weight"]
    return values


def _modelopt_values(stored):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    codes, scale = stored["weight"], stored["weight_scale"]
    if "weight_scale_2" in stored:
        tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        scales = {"scale": scale, "double_scale": stored["weight_scale_2"]}
        return tensor.dequantize(**scales, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    if scale.ndim > 1:
        tensor = FP8QTensor(codes.shape, torch.float32, codes)
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return from_quantized_weight(codes, scale.reshape(-1, 1), "fp8", torch.float32)


def modelopt(model, source, folder, preset, cache=None, four_bits=()):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn import TensorQuantizer

    # Simulating block formats needs CUDA. Calibration and export only read the quantisers' ranges.
    TensorQuantizer._fake_quantize = lambda self, inputs: inputs
    settings = copy.deepcopy(getattr(mtq, preset))
    rules = settings["quant_cfg"]
    if four_bits:
        nvfp4 = mtq.NVFP4_DEFAULT_CFG["quant_cfg"]
        weights = next(r for r in nvfp4 if r["quantizer_name"] == "*weight_quantizer")
        for pattern in four_bits:
            rules.append(weights | {"quantizer_name": f"{pattern}weight_quantizer", "enable": True})
            rules.append({"quantizer_name": f"{pattern}input_quantizer", "enable": False})
    if cache:
        rules += getattr(mtq, f"{cache}_KV_CFG")["quant_cfg"]
    ids = calibration_ids(source)
    mtq.quantize(model, settings, lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=folder)
    modules = by_module(stored_tensors(folder)).items()
    return {name: _modelopt_values(stored) for name, stored in modules if "weight_scale" in stored}


def auto_round(model, source, folder, export="auto_round", **settings):
    from auto_round import AutoRound

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    nearest = {"iters": 0, "disable_opt_rtn": True, "amp": False}  # which would round to bf16
    tool = AutoRound(model, tokenizer, device_map="cpu", **nearest, **settings)
    rounded, layers = tool.quantize()
    values = {
        name: rounded.get_submodule(name).weight.detach().clone()
        for name, layer in layers.items()
        if layer["bits"] < 16
    }
    tool.save_quantized(str(folder), format=export)
    return values


STATIC = {"strategy": "tensor", "dynamic": False, "symmetric": False, "observer": "minmax"}
EIGHT_BIT_ATTENTION = {".*self_attn.*": {"bits": 8}, "model.layers.1.mlp.down_proj": {"bits": 16}}
RECIPES = {
    "llm-compressor NVFP4": (llm_compressor, {"preset": "NVFP4"}),
    "llm-compressor NVFP4A16": (llm_compressor, {"preset": "NVFP4A16"}),
    "llm-compressor MXFP4": (llm_compressor, {"preset": "MXFP4A16"}),
    "llm-compressor MXFP8": (llm_compressor, {"preset": "MXFP8"}),
    "llm-compressor W8A16": (llm_compressor, {"preset": "W8A16", "weights": {"group_size": 64}}),
    "llm-compressor W8A8": (llm_compressor, {"preset": "W8A8"}),
    "llm-compressor W8A8 static": (llm_compressor, {"preset": "W8A8", "inputs": STATIC}),
    "llm-compressor W4A16": (
        llm_compressor, {"preset": "W4A16_ASYM", "weights": {"group_size": 64}},
    ),
    "ModelOpt NVFP4": (modelopt, {"preset": "NVFP4_DEFAULT_CFG"}),
    "ModelOpt NVFP4 cache": (modelopt, {"preset": "NVFP4_DEFAULT_CFG", "cache": "NVFP4"}),
    "ModelOpt FP8": (modelopt, {"preset": "FP8_DEFAULT_CFG", "cache": "FP8"}),
    "ModelOpt FP8 by channel": (modelopt, {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
    "ModelOpt FP8 in blocks": (modelopt, {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
    "ModelOpt MXFP8": (modelopt, {"preset": "MXFP8_DEFAULT_CFG"}),
    "ModelOpt mixed": (
        modelopt,
        {"preset": "FP8_DEFAULT_CFG", "cache": "FP8", "four_bits": ["*mlp*proj*", "*lm_head*"]},
    ),
    "AutoRound": (auto_round, {"group_size": 64, "layer_config": EIGHT_BIT_ATTENTION}),
    "AutoRound AWQ": (auto_round, {"group_size": 64, "sym": False, "export": "auto_awq"}),
    "AutoRound MXFP4": (auto_round, {"scheme": "MXFP4"}),
    "AutoRound GPTQ": (auto_round, {"bits": 8, "group_size": 64, "export": "auto_gptq"}),
    "AutoRound head": (auto_round, {"group_size": 64, "quant_lm_head": True}),
}  # fmt: skip


def main(recipe, source, folder):
    torch.manual_seed(0)
    tool, settings = RECIPES[recipe]
    dtype = torch.float32 if tool is auto_round else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    values = tool(model, source, folder / "quantised", **settings)
    # The tools save what they leave unquantised in a dtype of their own.
    kept = stored_tensors(folder / "quantised")
    tensors = {name: kept.get(name, each) for name, each in stored_tensors(source).items()}
    tensors |= {f"{module}.weight": weight for module, weight in values.items()}
    (plain := folder / "dequantised").mkdir()
    shutil.copy(source / "config.json", plain)
    tensors = {name: each.float().contiguous() for name, each in tensors.items()}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
