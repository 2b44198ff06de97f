"""DeepSeek-MoE, which Transformers lacks, against a plain forward pass."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from tests.e2e.seeded import assert_errors_alike, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, PROMPTS
from tests.e2e.test_gpu import ENGINE as GPU_ENGINE
from tests.support import DEVICE

CONFIG = {
    "architectures": ["DeepseekForCausalLM"], "model_type": "deepseek",
    "auto_map": {"AutoConfig": "configuration.Config"}, "hidden_size": 128, "vocab_size": 320,
    "intermediate_size": 160, "moe_intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 512,
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_routed_experts": 6, "n_shared_experts": 2,
    "num_experts_per_tok": 2, "norm_topk_prob": False, "scoring_func": "softmax",
    "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 5000, "rope_scaling": None,
    "attention_bias": False, "tie_word_embeddings": False,
}  # fmt: skip
# As the real checkpoint's, it is a class of its own, from before `rope_parameters`.
CONFIG_CODE = """
from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "deepseek"

    def __init__(self, rope_theta=10000.0, rope_scaling=None, **settings):
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        super().__init__(**settings)
"""


# DeepSeek-MoE-16B's
REAL_WIDTHS = CONFIG | {
    "hidden_size": 2048, "intermediate_size": 10_944, "moe_intermediate_size": 1408,
    "num_attention_heads": 16, "num_key_value_heads": 16, "n_routed_experts": 64,
    "num_experts_per_tok": 6, "vocab_size": 50_304, "max_position_embeddings": 4096,
}  # fmt: skip


def build(folder, config, dtype):
    outer, small = config["hidden_size"], config["moe_intermediate_size"]
    embedding, experts = (config["vocab_size"], outer), config["n_routed_experts"]
    shapes = {"model.embed_tokens": embedding, "lm_head": embedding, "model.norm": (outer,)}
    mlps = {"0.mlp": config["intermediate_size"], "1.mlp.shared_experts": 2 * small}
    mlps |= {f"1.mlp.experts.{e}": small for e in range(experts)}
    in_layers = {"1.mlp.gate": (experts, outer)}
    for name, inner in mlps.items():
        in_layers |= {f"{name}.{part}_proj": (inner, outer) for part in ("gate", "up")}
        in_layers[f"{name}.down_proj"] = (outer, inner)
    for layer in range(2):
        in_layers |= {f"{layer}.self_attn.{part}_proj": (outer, outer) for part in "qkvo"}
        in_layers |= {f"{layer}.{at}_layernorm": (outer,) for at in ("input", "post_attention")}
    shapes |= {f"model.layers.{name}": shape for name, shape in in_layers.items()}
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5 + (len(shape) == 1)
        weights[f"{name}.weight"] = values.to(dtype)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "configuration.py").write_text(CONFIG_CODE)
    return weights


def log_probabilities(config, weights, tokens, dtype=torch.float64, shared=True):
    heads, precise = config["num_attention_heads"], torch.promote_types(dtype, torch.float32)
    tokens, pairs = torch.tensor(tokens, device=DEVICE), config["hidden_size"] // heads // 2

    def weight(name):
        return weights[f"{name}.weight"].to(dtype)

    def norm(x, name):
        return F.rms_norm(x, x.shape[1:], weight(name), 1e-6)

    def mlp(x, name):
        inner = F.silu(x @ weight(f"{name}.gate_proj").T) * (x @ weight(f"{name}.up_proj").T)
        return inner @ weight(f"{name}.down_proj").T

    def rotate(x):
        frequencies = 5000 ** (-torch.arange(pairs, device=DEVICE).double() / pairs)
        angles = torch.arange(x.shape[1], device=DEVICE)[:, None] * frequencies
        turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1).to(dtype)

    stream = weight("model.embed_tokens")[tokens[:-1]]
    for at in "model.layers.0", "model.layers.1":
        x = norm(stream, f"{at}.input_layernorm")
        q, k, v = (
            (x @ weight(f"{at}.self_attn.{part}_proj").T).unflatten(1, (heads, -1)).transpose(0, 1)
            for part in "qkv"
        )
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        stream = stream + mixed.transpose(0, 1).flatten(1) @ weight(f"{at}.self_attn.o_proj").T
        x = norm(stream, f"{at}.post_attention_layernorm")
        if at.endswith("0"):
            stream = stream + mlp(x, f"{at}.mlp")
            continue
        scores = (x.to(precise) @ weight(f"{at}.mlp.gate").to(precise).T).softmax(1)
        scores *= scores >= scores.topk(config["num_experts_per_tok"]).values[:, -1:]
        routed = sum(s[:, None] * mlp(x, f"{at}.mlp.experts.{e}") for e, s in enumerate(scores.T))
        stream = stream + (routed.to(dtype) + shared * mlp(x, f"{at}.mlp.shared_experts"))
    logits = norm(stream, "model.norm") @ weight("lm_head").T
    return logits.to(precise).log_softmax(1).gather(1, tokens[1:, None])[:, 0].float().cpu()


def served_answers(folder, prompts, new_tokens, *arguments):
    modules = {"HF_MODULES_CACHE": folder / "modules"}
    with serve(folder, "--trust-remote-code", *arguments, **modules) as server:
        completions = complete(server, prompts, new_tokens)
        assert server.call("report")["fused"]
    return completions


@pytest.mark.slow
def test_it_equals_a_plain_forward_pass_with_the_shared_experts(tmp_path):
    plain = partial(log_probabilities, CONFIG, build(tmp_path, CONFIG, torch.float32))
    for tokens, served in served_answers(tmp_path, PROMPTS, 5, "--dtype", "float32", *ENGINE):
        torch.testing.assert_close(served, plain(tokens), rtol=0, atol=2e-4)
        assert (served - plain(tokens, shared=False)).abs().max() > 0.01


@pytest.mark.gpu
def test_at_real_widths_it_is_as_close_as_a_plain_pass_in_bf16(tmp_path):
    plain = partial(log_probabilities, REAL_WIDTHS, build(tmp_path, REAL_WIDTHS, torch.bfloat16))
    prompts = random_prompts([1900, 1100, 300, 33], 50_000)
    completions = served_answers(tmp_path, prompts, 100, "--skip-tokenizer-init", *GPU_ENGINE)
    exact, rounded = (
        torch.cat([plain(tokens, dtype) for tokens, _ in completions])
        for dtype in (torch.float64, torch.bfloat16)
    )
    served = torch.cat([values for _, values in completions])
    assert_errors_alike(served, rounded, exact)
