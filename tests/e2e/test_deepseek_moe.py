"""DeepSeek-MoE, which Transformers lacks, against a plain forward pass."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from tests.e2e.seeded import complete
from tests.e2e.server import serve
from tests.e2e.test_families import DECODER, ENGINE, PROMPTS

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


def seeded_weights():
    shapes = {"model.embed_tokens": (320, 128), "lm_head": (320, 128), "model.norm": (128,)}
    mlps = {"0.mlp": 160, "1.mlp.shared_experts": 96} | {f"1.mlp.experts.{e}": 48 for e in range(6)}
    in_layers = {"1.mlp.gate": (6, 128)}
    for name, inner in mlps.items():
        in_layers |= {f"{name}.{part}_proj": (inner, 128) for part in ("gate", "up")}
        in_layers[f"{name}.down_proj"] = (128, inner)
    for layer in range(2):
        in_layers |= {f"{layer}.self_attn.{part}_proj": (128, 128) for part in "qkvo"}
        in_layers |= {f"{layer}.{at}_layernorm": (128,) for at in ("input", "post_attention")}
    shapes |= {f"model.layers.{name}": shape for name, shape in in_layers.items()}
    torch.manual_seed(0)
    return {
        f"{name}.weight": torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def log_probabilities(weights, tokens, shared=True):
    def weight(name):
        return weights[f"{name}.weight"].double()

    def norm(x, name):
        return F.rms_norm(x, (128,), weight(name), 1e-6)

    def mlp(x, name):
        inner = F.silu(x @ weight(f"{name}.gate_proj").T) * (x @ weight(f"{name}.up_proj").T)
        return inner @ weight(f"{name}.down_proj").T

    def rotate(x):
        angles = torch.arange(x.shape[1])[:, None] * 5000 ** (-torch.arange(16).double() / 16)
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    stream = weight("model.embed_tokens")[tokens[:-1]]
    for at in "model.layers.0", "model.layers.1":
        x = norm(stream, f"{at}.input_layernorm")
        q, k, v = (
            (x @ weight(f"{at}.self_attn.{part}_proj").T).view(-1, 4, 32).transpose(0, 1)
            for part in "qkv"
        )
        heads = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        stream = stream + heads.transpose(0, 1).flatten(1) @ weight(f"{at}.self_attn.o_proj").T
        x = norm(stream, f"{at}.post_attention_layernorm")
        if at.endswith("0"):
            stream = stream + mlp(x, f"{at}.mlp")
            continue
        scores = (x @ weight(f"{at}.mlp.gate").T).softmax(1)
        scores *= scores >= scores.topk(2).values[:, -1:]
        stream = stream + sum(scores[:, [e]] * mlp(x, f"{at}.mlp.experts.{e}") for e in range(6))
        stream = stream + shared * mlp(x, f"{at}.mlp.shared_experts")
    everything = (norm(stream, "model.norm") @ weight("lm_head").T).log_softmax(1)
    return everything.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].float()


@pytest.mark.slow
def test_it_equals_a_plain_forward_pass_with_the_shared_experts(tmp_path):
    weights = seeded_weights()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "configuration.py").write_text(CONFIG_CODE)
    arguments = "--dtype", "float32", "--trust-remote-code", *ENGINE
    with serve(tmp_path, *arguments, HF_MODULES_CACHE=tmp_path / "modules") as server:
        completions = complete(server, PROMPTS, 5)
        assert server.call("report")["model"] == DECODER
    for tokens, served in completions:
        torch.testing.assert_close(served, log_probabilities(weights, tokens), rtol=0, atol=2e-4)
        assert (served - log_probabilities(weights, tokens, shared=False)).abs().max() > 0.01
