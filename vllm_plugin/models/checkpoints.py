"""How checkpoints' weight names map onto the decoder's."""

from collections.abc import Iterable, Iterator

import torch
from vllm.model_executor.models.utils import WeightsMapper

# Each fused product, with its parts in a checkpoint and vLLM's id for each part.
_FUSED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}
PACKED_MODULES = {fused: list(parts) for fused, parts in _FUSED.items()}
STACKING = WeightsMapper(
    orig_to_new_stacked={
        f".{part}": (f".{fused}", shard)
        for fused, parts in _FUSED.items()
        for part, shard in parts.items()
    }
)

# Mistral's own format, consolidated.safetensors, which vLLM prefers where a model has both.
_MISTRAL_OUTER = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_MISTRAL_LAYER = {
    "attention_norm.weight": "input_layernorm.weight",
    "attention.wq.weight": "self_attn.q_proj.weight",
    "attention.wk.weight": "self_attn.k_proj.weight",
    "attention.wv.weight": "self_attn.v_proj.weight",
    "attention.wo.weight": "self_attn.o_proj.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "feed_forward.w1.weight": "mlp.gate_proj.weight",
    "feed_forward.w3.weight": "mlp.up_proj.weight",
    "feed_forward.w2.weight": "mlp.down_proj.weight",
}


def in_transformers_format(
    weights: Iterable[tuple[str, torch.Tensor]], head_size: int
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in weights:
        if name.startswith("layers."):
            _, index, inner = name.split(".", 2)
            if inner in ("attention.wq.weight", "attention.wk.weight"):
                # That format rotates channels (2i, 2i + 1), and the decoder (i, i + half).
                pairs = weight.unflatten(0, (-1, head_size))
                weight = torch.cat([pairs[:, 0::2], pairs[:, 1::2]], dim=1).flatten(0, 1)
            name = f"model.layers.{index}.{_MISTRAL_LAYER.get(inner, inner)}"
        elif name == "embed_tokens.weight":  # saved from the model without its head
            name = f"model.{name}"
        yield _MISTRAL_OUTER.get(name, name), weight
