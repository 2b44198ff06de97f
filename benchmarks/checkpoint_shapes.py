"""The tensors in a dense Llama's or Qwen3's checkpoint, or its EAGLE-3 drafter's, by its config."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

# The model types that `seeded_checkpoint` makes, in the format that their config names.
IMAGE_FAMILIES = "qwen3_vl", "qwen3_5", "qwen3_5_moe"
PUBLISHED_FAMILIES = *IMAGE_FAMILIES, "gemma4", "gpt_oss"
_DRAFT_VOCABULARY = 32_000
_KEPT_IN_DRAFTER = (
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def load_config(model: str) -> Config:
    """Read the config of a folder, or of a name on the Hugging Face Hub."""
    local = Path(model, "config.json")
    path = local if local.exists() else Path(hf_hub_download(model, "config.json"))
    config: Config = json.loads(path.read_text())
    return config


def read_config(model: str) -> Config:
    """Read a config that `module_shapes` understands, or exit."""
    config = load_config(model)
    others = "tie_word_embeddings", "attention_bias", "mlp_bias", "quantization_config"
    if config["model_type"] not in ("llama", "qwen3") or any(map(config.get, others)):
        raise SystemExit(
            f"Cannot seed a checkpoint of {model}. Pass as --model an unquantised Llama or dense "
            "Qwen3, without biases or tied embeddings."
        )
    return {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | config


def drafter_config(target: Config) -> Config:
    """Make an EAGLE-3 drafter's config: one of the target's layers, with a smaller vocabulary."""
    return {name: target[name] for name in _KEPT_IN_DRAFTER} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": min(_DRAFT_VOCABULARY, target["vocab_size"] // 2),
        "tie_word_embeddings": False,
    }


def _layer(config: Config, prefix: str, attention_inputs: int) -> Shapes:
    hidden, intermediate, head = (
        config["hidden_size"],
        config["intermediate_size"],
        config["head_dim"],
    )
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, attention_inputs),
        "self_attn.k_proj": (keys, attention_inputs),
        "self_attn.v_proj": (keys, attention_inputs),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    if config["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def module_shapes(config: Config) -> Shapes:
    """Return the shape of each module's weight."""
    hidden = config["hidden_size"]
    if "draft_vocab_size" in config:  # It shares the target's embedding.
        return _layer(config, "midlayer", 2 * hidden) | {
            "midlayer.hidden_norm": (hidden,),
            "fc": (hidden, 3 * hidden),
            "norm": (hidden,),
            "lm_head": (config["draft_vocab_size"], hidden),
        }
    shapes: Shapes = {"model.embed_tokens": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= _layer(config, f"model.layers.{index}", hidden)
    return shapes | {"model.norm": (hidden,), "lm_head": (config["vocab_size"], hidden)}
