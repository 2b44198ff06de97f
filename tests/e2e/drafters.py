"""Seeded models with a drafter of each kind. Each builder returns the model and the settings.

With so few tokens, even a seeded drafter is often right and often wrong.
"""

import safetensors.torch
import torch
from transformers import AutoConfig

from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import TINY, build_model
from vllm_plugin.compat.releases import is_older_than

VOCABULARY = 8
SMALL = {**TINY, "vocab_size": VOCABULARY}
LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
REJECTED = ("min_p", "logit_bias") if is_older_than("0.35.0") else ()  # by vLLM, with drafts
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mamba_ssm_dtype": "float32",
}


def seeded(**shapes):
    return {
        f"{name.replace('__', '.')}.weight": torch.randn(shape) * shape[-1] ** -0.5
        + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def _load(model):
    return safetensors.torch.load_file(model / "model.safetensors")


def _save(weights, model):
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})


def _layer(weights, index):
    return {n.split(".", 3)[3]: w.clone() for n, w in weights.items() if f".layers.{index}." in n}


def build_ngram(folder):
    return build_model(folder, "qwen3", **SMALL), LOOKUP


def build_eagle3(folder, own_ids=()):
    """`own_ids` are the model's tokens that make up a smaller vocabulary of the drafter's."""
    model = build_model(folder / "model", "llama", **(SMALL | {"num_hidden_layers": 7}))
    settings = SMALL | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
    settings["draft_vocab_size"] = size = len(own_ids) or VOCABULARY
    AutoConfig.for_model("llama", **settings).save_pretrained(folder / "drafter")
    layer = seeded(
        self_attn__q_proj=(128, 192), self_attn__k_proj=(64, 192), self_attn__v_proj=(64, 192),
        self_attn__o_proj=(96, 128), mlp__gate_proj=(160, 96), mlp__up_proj=(160, 96),
        mlp__down_proj=(96, 160), hidden_norm=(96,), input_layernorm=(96,),
        post_attention_layernorm=(96,),
    )  # fmt: skip
    weights = {f"midlayer.{name}": weight for name, weight in layer.items()}
    if own_ids:
        weights["d2t"] = torch.tensor(own_ids) - torch.arange(size)
    _save(weights | seeded(fc=(96, 288), norm=(96,), lm_head=(size, 96)), folder / "drafter")
    return model, {"method": "eagle3", "model": str(folder / "drafter")}


def build_deepseek(folder, **sizes):
    """Its drafter is stored as one more layer, and runs in vLLM's code on our MLA and experts."""
    settings = SMALL | FAMILIES["deepseek_v3"].tiny | {"num_nextn_predict_layers": 1}
    settings |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"} | sizes
    model, width = build_model(folder, "deepseek_v3", **settings), settings["hidden_size"]
    weights = _load(model)
    last = _layer(weights, 1) | seeded(
        enorm=(width,), hnorm=(width,), eh_proj=(width, 2 * width), shared_head__norm=(width,),
        shared_head__head=(VOCABULARY, width),
    )  # fmt: skip
    # DeepSeek stores a copy. Before vLLM 0.36, a drafter on a later stage reads it.
    last["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    _save(weights | {f"model.layers.2.{name}": weight for name, weight in last.items()}, model)
    return model, {"method": "mtp"}


def build_qwen3_5(folder, model_type="qwen3_5_text", **changes):
    model = build_model(folder, model_type, **SMALL | QWEN3_5 | changes, mtp_num_hidden_layers=1)
    weights = _load(model)
    drafter = {f"layers.0.{name}": weight for name, weight in _layer(weights, 1).items()}
    drafter |= seeded(
        fc=(96, 192), norm=(96,), pre_fc_norm_hidden=(96,), pre_fc_norm_embedding=(96,)
    )
    _save(weights | {f"mtp.{name}": weight for name, weight in drafter.items()}, model)
    return model, {"method": "mtp"}


def build_gemma4(folder):
    """Its drafter has no keys of its own, and reads the model's."""
    settings = SMALL | {"global_head_dim": 64, "sliding_window": 20}
    settings |= {"layer_types": ["sliding_attention", "full_attention"]}
    settings |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    model = build_model(folder / "model", "gemma4_text", **settings)
    text = AutoConfig.for_model("gemma4_text", **settings | {"hidden_size": 64}).to_dict()
    build_model(folder / "drafter", "gemma4_assistant", text_config=text, backbone_hidden_size=96)
    return model, {"method": "mtp", "model": str(folder / "drafter")}


def build_draft_model(folder):
    model = build_model(folder / "model", "qwen3", **SMALL)
    settings = SMALL | {"num_hidden_layers": 1, "hidden_size": 64}
    drafter = build_model(folder / "drafter", "llama", **settings)
    return model, {"method": "draft_model", "model": str(drafter)}


def build_dflash(folder, model_type="qwen3", **changes):
    """The drafter has Qwen3's layers, and borrows the model's embedding and head."""
    model = build_model(folder / "model", model_type, **SMALL | {"num_hidden_layers": 3} | changes)
    drafter = build_model(folder / "drafter", "qwen3", **SMALL)
    weights = {name.removeprefix("model."): weight for name, weight in _load(drafter).items()}
    del weights["embed_tokens.weight"], weights["lm_head.weight"]
    _save(weights | seeded(fc=(96, 192), hidden_norm=(96,)), drafter)
    settings = {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 1]}}
    settings |= {"architectures": ["DFlashDraftModel"]}
    AutoConfig.for_model("qwen3", **SMALL | settings).save_pretrained(drafter)
    return model, {"method": "dflash", "model": str(drafter)}
