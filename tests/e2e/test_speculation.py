"""In fp32, greedy output with drafts is the model's own."""

import json

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import DECODER, ENGINE

pytestmark = pytest.mark.slow

# With so few tokens, even a seeded drafter is often right and often wrong.
SMALL = {**TINY, "vocab_size": 6}


def check(model, /, **speculation):
    arguments = "--speculative-config", json.dumps({**speculation, "num_speculative_tokens": 2})
    with serve(model, "--dtype", "float32", *ENGINE, *arguments) as server:
        completions = complete(server, random_prompts([70, 9, 30], 6), 16, echo=False)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")
        report = server.call("report")
    assert (report["model"], report["async_scheduling"]) == (DECODER, True)
    assert_equal_in_fp32(model, completions)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for tokens, _ in completions:
        assert (
            reference(torch.tensor([tokens[:-1]])).logits[0, -16:].argmax(1).tolist()
            == tokens[-16:]
        )


def seeded(**shapes):
    return {
        f"{name.replace('__', '.')}.weight": torch.randn(shape) * shape[-1] ** -0.5
        + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def test_ngram(tmp_path):
    check(
        build_model(tmp_path, "qwen3", **SMALL),
        method="ngram",
        prompt_lookup_min=1,
        prompt_lookup_max=3,
    )


def test_eagle3(tmp_path):
    model = build_model(tmp_path / "model", "llama", **(SMALL | {"num_hidden_layers": 7}))
    settings = SMALL | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
    AutoConfig.for_model("llama", **settings).save_pretrained(tmp_path / "drafter")
    layer = seeded(
        self_attn__q_proj=(128, 192), self_attn__k_proj=(64, 192), self_attn__v_proj=(64, 192),
        self_attn__o_proj=(96, 128), mlp__gate_proj=(160, 96), mlp__up_proj=(160, 96),
        mlp__down_proj=(96, 160), hidden_norm=(96,), input_layernorm=(96,),
        post_attention_layernorm=(96,),
    )  # fmt: skip
    weights = {f"midlayer.{name}": weight for name, weight in layer.items()}
    weights |= seeded(fc=(96, 288), norm=(96,), lm_head=(6, 96))
    safetensors.torch.save_file(weights, tmp_path / "drafter/model.safetensors")
    check(model, method="eagle3", model=str(tmp_path / "drafter"))


def test_deepseeks_own_drafter(tmp_path):
    """It is stored as one more layer, and runs in vLLM's code on our MLA and experts."""
    settings = SMALL | FAMILIES["deepseek_v3"].tiny | {"num_nextn_predict_layers": 1}
    settings |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    model = build_model(tmp_path, "deepseek_v3", **settings)
    weights = safetensors.torch.load_file(model / "model.safetensors")
    last = {n.split(".", 3)[3]: w.clone() for n, w in weights.items() if ".layers.1." in n}
    last |= seeded(
        enorm=(96,), hnorm=(96,), eh_proj=(96, 192), shared_head__norm=(96,),
        shared_head__head=(6, 96), embed_tokens=(6, 96),
    )  # fmt: skip
    weights |= {f"model.layers.2.{name}": weight for name, weight in last.items()}
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    check(model, method="mtp")
