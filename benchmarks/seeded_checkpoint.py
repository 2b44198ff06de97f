"""Seeded checkpoints of Qwen3.5, Qwen3-VL, Gemma 4 and gpt-oss, in their published layouts.

The embedding is the largest part of the residual, so each token picks its own experts.
"""

import math
import re
import zlib
from collections.abc import Iterator

import torch
import transformers

from benchmarks.checkpoint_shapes import Config, Shapes
from benchmarks.variants import NVFP4_FORMAT

Tensors = Iterator[tuple[str, torch.Tensor]]

LINEAR_SCALE = 1.28  # a weight's standard deviation is 0.02 at K = 4,096
# About two layers' outputs. On a residual that starts near 0, the first layers magnify FP8's
# rounding until correct engines differ by 0.5 of the logprobs' standard deviation.
EMBEDDING_STD = 4.0
# Rounding changes some tokens' last expert. At full size that changes later layers' choices, until
# bf16 alone breaks the limit of agreement. At these sizes, wrong experts still break it.
_EXPERTS_OUTPUT = {"gemma4": 0.15, "gpt_oss": 0.25, "qwen3_5_moe": 0.25}
_FP8_EXPERTS_FACTOR = 2  # or wrong experts would pass FP8's wider limit
_FP8_BLOCK, _FP8_MAX = 128, 448
_MXFP4_GROUP, _NVFP4_GROUP, _E2M1_RMS, _E8M0_BIAS = 32, 16, 2.93, 127
_EXPERTS = "experts.gate_up_proj", "experts.down_proj"
_FP8_LINEAR = re.compile(r"language_model.*(_proj|in_proj_qkv|in_proj_z)\.weight$")
_NVFP4_LINEAR = re.compile(r"language_model.*mlp\..*_proj(\.weight)?$")


def tensor_shapes(config: Config, towers: bool) -> Shapes:
    """Return the shapes in Transformers' model, with or without its image and audio towers."""
    kind = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(config))
    return {
        name: tuple(tensor.shape)
        for name, tensor in model.state_dict().items()
        if (towers or not re.search("visual|vision|audio", name))
        and not (name == "lm_head.weight" and model.config.tie_word_embeddings)
    }


def _drafter_shapes(shapes: Shapes) -> Shapes:
    """Return what Qwen3.5's MTP reads: its own layer, the embedding and the head."""
    layer = next(name for name in shapes if ".self_attn." in name).partition("self_attn")[0]
    own = {f"mtp.layers.0.{n.removeprefix(layer)}": s for n, s in shapes.items() if layer in n}
    (hidden,) = own["mtp.layers.0.input_layernorm.weight"]
    norms = "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"
    own |= {f"mtp.{name}.weight": (hidden,) for name in norms}
    own["mtp.fc.weight"] = hidden, 2 * hidden
    return own | {n: s for n, s in shapes.items() if "embed_tokens" in n or "lm_head" in n}


def _gemma_moments(name: str, shape: tuple[int, ...]) -> tuple[float, float] | None:
    if name.endswith("embed_tokens.weight"):  # The model multiplies it by sqrt(hidden size).
        return 0, EMBEDDING_STD * shape[1] ** -0.5
    if name.endswith("model.norm.weight"):  # With one sign, the tied head would repeat its input.
        return 0, LINEAR_SCALE / EMBEDDING_STD
    if name.endswith("k_norm.weight"):  # Attention has no scale of its own.
        return shape[0] ** -0.5, 0.002
    if "post_attention" in name:  # At 1, a prompt's mean value would choose the experts.
        return 0.25, 0.005
    if "post_feedforward_layernorm_2" in name:  # It follows the experts.
        return _EXPERTS_OUTPUT["gemma4"], 0.005
    return None


def _moments(family: str, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Return the mean and the standard deviation of a tensor's values."""
    if family == "gemma4" and (own := _gemma_moments(name, shape)):
        return own
    if name.endswith("embed_tokens.weight"):
        return 0, EMBEDDING_STD
    if name.endswith("A_log"):  # Some heads forget within a few tokens, and others hardly at all.
        return -3, 2
    if name.endswith("bias"):
        return 0, 0.02
    if len(shape) == 1:
        adds_one = family.startswith("qwen3_5") and not re.search("linear_attn|visual", name)
        return 0 if adds_one else 1, 0.02
    inputs = shape[-1] if name.endswith(_EXPERTS) else math.prod(shape[1:])
    size = _EXPERTS_OUTPUT[family] if name.endswith("experts.down_proj") else 1
    return 0, size * LINEAR_SCALE * inputs**-0.5


def _block_fp8(name: str, shape: tuple[int, ...], std: float, random: torch.Generator) -> Tensors:
    values = torch.empty(shape, dtype=torch.bfloat16, device=random.device)
    values.normal_(0, _FP8_MAX / 3, generator=random).clamp_(-_FP8_MAX, _FP8_MAX)
    blocks = *shape[:-2], *(math.ceil(size / _FP8_BLOCK) for size in shape[-2:])
    scales = torch.empty(blocks, dtype=torch.float32, device=random.device)
    scales.uniform_(0.7, 1.3, generator=random).mul_(3 * std / _FP8_MAX)
    yield from _by_matrix(name, {"": values.to(torch.float8_e4m3fn), "_scale_inv": scales})


def _by_matrix(name: str, tensors: dict[str, torch.Tensor]) -> Tensors:
    """Name a weight's tensors by their suffixes. Each expert's matrices are stored apart."""
    for suffix, tensor in tensors.items():
        if not name.endswith(_EXPERTS):
            yield name + suffix, tensor
            continue
        experts, _, fused = name.rpartition(".")
        parts = fused.split("_")[:-1]
        for part, matrices in zip(parts, tensor.chunk(len(parts), 1), strict=True):
            for index, matrix in enumerate(matrices):
                yield f"{experts}.{index}.{part}_proj.weight{suffix}", matrix


def random_nvfp4(name: str, shape: tuple[int, ...], std: float, random: torch.Generator) -> Tensors:
    """Draw a weight in compressed-tensors' NVFP4. Matrices of one `std` share a global scale."""
    *rows, k = shape
    codes = torch.empty(*rows, k // 2, dtype=torch.uint8, device=random.device)
    scales = torch.empty(*rows, k // _NVFP4_GROUP, dtype=torch.float32, device=random.device)
    matrices = (rows[0], 1 + ("gate_up" in name)) if name.endswith(_EXPERTS) else (1,)
    tensors = {
        "_packed": codes.random_(256, generator=random),
        "_scale": scales.uniform_(180, 332, generator=random).to(torch.float8_e4m3fn),
        "_global_scale": scales.new_full(matrices, 256 * _E2M1_RMS / std),
    }
    return _by_matrix(name, tensors)


def _mxfp4(name: str, shape: tuple[int, ...], std: float, random: torch.Generator) -> Tensors:
    experts, k, n = shape
    codes = torch.empty(
        experts, n, k // _MXFP4_GROUP, _MXFP4_GROUP // 2, dtype=torch.uint8, device=random.device
    )
    yield f"{name}_blocks", codes.random_(256, generator=random)
    most = _E8M0_BIAS + round(math.log2(std / _E2M1_RMS))
    scales = codes.new_empty(codes.shape[:3])
    yield f"{name}_scales", scales.random_(most - 1, most + 1, generator=random)


def checkpoint_tensors(config: Config, towers: bool, device: str, drafter: bool = False) -> Tensors:
    """Generate each tensor from its name. Quantised ones are random codes and scales."""
    settings = config.get("quantization_config", {})
    method, is_nvfp4 = settings.get("quant_method"), settings.get("format") == NVFP4_FORMAT
    shapes = tensor_shapes(config, towers)
    for name, shape in (_drafter_shapes(shapes) if drafter else shapes).items():
        random = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        mean, std = _moments(config["model_type"], name, shape)
        if method == "fp8" and name.endswith("experts.down_proj"):
            std *= _FP8_EXPERTS_FACTOR
        if method == "mxfp4" and name.endswith(_EXPERTS):
            yield from _mxfp4(name, shape, std, random)
        elif method == "fp8" and (name.endswith(_EXPERTS) or _FP8_LINEAR.search(name)):
            yield from _block_fp8(name, shape, std, random)
        elif is_nvfp4 and _NVFP4_LINEAR.search(name):
            yield from random_nvfp4(name, shape, std, random)
        else:
            values = torch.empty(shape, dtype=torch.bfloat16, device=device)
            yield name, values.normal_(mean, std, generator=random)
