"""How checkpoints' weight names map onto the decoder's."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.models.utils import WeightsMapper

from vllm_plugin.models.description import Family
from vllm_plugin.ops.matmul.formats.base import CHUNK

_Weights = Iterable[tuple[str, torch.Tensor]]

# Each fused product, with its parts in a checkpoint and vLLM's id for each part.
_FUSED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "fused_qkv_a_proj": {"q_a_proj": 0, "kv_a_proj_with_mqa": 1},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}
PACKED_MODULES = {fused: list(parts) for fused, parts in _FUSED.items()}


def _stacking(attention: str | None) -> WeightsMapper:
    """Routed experts stack their own parts."""
    blocks = {"self_attn": attention, "mlp": "gate_up_proj", "shared_experts": "gate_up_proj"}
    return WeightsMapper(
        orig_to_new_stacked={
            f".{block}.{part}": (f".{block}.{fused}", shard)
            for block, fused in blocks.items()
            if fused
            for part, shard in _FUSED[fused].items()
        }
    )


STACKING = _stacking("qkv_proj")


def stacking(family: Family) -> WeightsMapper:
    if family.latent is None:
        return STACKING
    return _stacking("fused_qkv_a_proj" if family.latent.query_rank else None)


# Patterns and their replacements, applied in this order.
_RENAMES = {
    # Mistral's own format, consolidated.safetensors, which vLLM prefers where a model has both
    r"^tok_embeddings\.": "embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.attention\.(q|k|v|kv)_fake_quantizer\.qscale_act$": r".self_attn.\1_scale",
    r"\.qscale_act$": ".input_scale",
    # That, and Mixtral
    r"\.(feed_forward|block_sparse_moe)\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    # Granite
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.mlp\.input_linear\.input_scale": ".mlp.experts.0.gate_proj.input_scale",
    r"\.mlp\.output_linear\.input_scale": ".mlp.experts.0.down_proj.input_scale",
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
    # GPTBigCode
    r"^transformer\.": "",
    r"^wte\.": "embed_tokens.",
    r"^wpe\.": "embed_positions.",
    r"^ln_f\.": "norm.",
    r"^h\.": "layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.mlp\.c_proj\.": ".mlp.down_proj.",
    # Those, and any that was saved from the model without its head
    r"^(embed_tokens|embed_positions|norm|layers)\.": r"model.\1.",
}


def _split_bigcode_attention(name: str, weight: torch.Tensor, family: Family) -> _Weights:
    """Each KV head's queries, then its key and its value."""
    heads = weight.unflatten(0, (family.kv_heads, -1, family.head_size))
    for letter, part in zip("qkv", heads.split([heads.shape[1] - 2, 1, 1], 1), strict=True):
        yield name.replace(".attn.c_attn.", f".self_attn.{letter}_proj."), part.flatten(0, 2)


def _reorder_mistral_heads(
    name: str, weight: torch.Tensor, outputs: int, size: int
) -> torch.Tensor:
    """Moves rotated pairs from Mistral's channels (2i, 2i + 1) to the decoder's (i, i + half)."""
    if weight.ndim and len(weight) == outputs:  # codes, and scales by channel or group
        pairs = weight.unflatten(0, (-1, size))
        return torch.cat([pairs[:, 0::2], pairs[:, 1::2]], dim=1).flatten(0, 1)
    # A block's scale holds for any order of its rows, but only if no head crosses blocks.
    is_shared = weight.numel() == 1 or ("scale" in name and CHUNK % size == 0)
    if not is_shared and not name.endswith(".weight_shape"):
        raise ValueError(
            f"{name} has the shape {list(weight.shape)}, but in Mistral's own format it needs a "
            f"row for each of the {outputs} outputs. Serve the model in Transformers' format."
        )
    return weight


def with_our_names(
    weights: _Weights, config: Any, family: Family
) -> Iterator[tuple[str, torch.Tensor]]:
    settings = getattr(config, "quantization_config", None) or {}
    scale_name = ".weight_scale_inv" if settings.get("weight_block_size") else ".weight_scale"
    for name, weight in weights:
        if rotated := re.search(r"\.attention\.w([qk])\.(q?weight|qscale_weight)", name):
            heads = config.num_attention_heads if rotated[1] == "q" else family.kv_heads
            weight = _reorder_mistral_heads(
                name, weight, heads * family.head_size, family.head_size
            )
        name = name.replace(".qscale_weight", scale_name)
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if layer and int(layer[1]) >= config.num_hidden_layers:
            continue  # DeepSeek-V3 keeps its drafter there.
        if not weight.numel():
            continue  # Transformers saves zero shared experts so.
        if ".attn.c_attn." in name:
            yield from _split_bigcode_attention(name, weight, family)
        elif not re.search(r"^bias$|\.attn\.(masked_)?bias$", name):  # causal masks
            yield name, weight
