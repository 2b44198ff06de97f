"""How checkpoints' weight names map onto the decoder's."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.models.utils import WeightsMapper

from vllm_plugin.models.description import Family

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
    # That, and Mixtral
    r"\.(feed_forward|block_sparse_moe)\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    # Granite
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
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


def with_our_names(
    weights: _Weights, config: Any, family: Family
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in weights:
        if re.search(r"\.attention\.w[qk]\.weight", name):
            # Mistral's format rotates channels (2i, 2i + 1), and the decoder (i, i + half).
            pairs = weight.unflatten(0, (-1, family.head_size))
            weight = torch.cat([pairs[:, 0::2], pairs[:, 1::2]], dim=1).flatten(0, 1)
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if layer and int(layer[1]) >= config.num_hidden_layers:
            continue  # DeepSeek-V3 keeps its drafter there.
        if ".attn.c_attn." in name:
            yield from _split_bigcode_attention(name, weight, family)
        elif not name.endswith((".attn.bias", ".attn.masked_bias")):  # causal masks
            yield name, weight
