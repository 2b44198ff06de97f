"""In fp32, greedy output with drafts is the model's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE
from tests.e2e.test_parallel import needs
from tests.support import ON_GPU

pytestmark = pytest.mark.slow

# With so few tokens, even a seeded drafter is often right and often wrong.
SMALL = {**TINY, "vocab_size": 6}
LOOKUP = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
PROMPTS = random_prompts([70, 9, 30, *(range(2, 40) if ON_GPU else ())], 6)


def drafting(method, **settings):
    speculation = {"method": method, "num_speculative_tokens": 2, **settings}
    return "--speculative-config", json.dumps(speculation)


def tokens_alone(server, prompts, **settings):
    """Without log-probabilities, greedy requests take the short check of their drafts."""
    choices = server.client.completions.create(
        model="model", prompt=prompts, max_tokens=16, **{"temperature": 0} | settings,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    ).choices  # fmt: skip
    return [prompt + choice.token_ids for prompt, choice in zip(prompts, choices, strict=True)]


def assert_greedy(model, completions):
    assert_equal_in_fp32(model, completions)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for tokens, _ in completions:
        best = reference(torch.tensor([tokens[:-1]])).logits[0, -16:].argmax(1)
        assert best.tolist() == tokens[-16:]


def check(model, /, *arguments, served=None, **speculation):
    arguments += drafting(**speculation)
    with serve(served or model, "--dtype", "float32", *ENGINE, *arguments) as server:
        completions = complete(server, PROMPTS, 16, echo=False)
        assert_greedy(model, completions)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")
        assert server.call("draft_checks", worker=-1) == {}
        assert tokens_alone(server, PROMPTS[1:]) == [tokens for tokens, _ in completions[1:]]
        assert server.call("draft_checks", worker=-1)["short"] > 0
        report = server.call("report")
        if ON_GPU:
            server.call("forbid_waiting")
            complete(server, PROMPTS[:6], 16, echo=False)
            tokens_alone(server, PROMPTS[:6])
    assert (report["fused"], report["async_scheduling"]) == (True, True)
    assert report["compiles"] == {}


def seeded(**shapes):
    return {
        f"{name.replace('__', '.')}.weight": torch.randn(shape) * shape[-1] ** -0.5
        + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def build_eagle3(folder):
    """A model, and the settings that name its drafter."""
    model = build_model(folder / "model", "llama", **(SMALL | {"num_hidden_layers": 7}))
    settings = SMALL | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
    AutoConfig.for_model("llama", **settings).save_pretrained(folder / "drafter")
    layer = seeded(
        self_attn__q_proj=(128, 192), self_attn__k_proj=(64, 192), self_attn__v_proj=(64, 192),
        self_attn__o_proj=(96, 128), mlp__gate_proj=(160, 96), mlp__up_proj=(160, 96),
        mlp__down_proj=(96, 160), hidden_norm=(96,), input_layernorm=(96,),
        post_attention_layernorm=(96,),
    )  # fmt: skip
    weights = {f"midlayer.{name}": weight for name, weight in layer.items()}
    weights |= seeded(fc=(96, 288), norm=(96,), lm_head=(6, 96))
    safetensors.torch.save_file(weights, folder / "drafter/model.safetensors")
    return model, {"method": "eagle3", "model": str(folder / "drafter")}


def build_deepseek(folder, **sizes):
    """Its drafter is stored as one more layer, and runs in vLLM's code on our MLA and experts."""
    settings = SMALL | FAMILIES["deepseek_v3"].tiny | {"num_nextn_predict_layers": 1}
    settings |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"} | sizes
    model, width = build_model(folder, "deepseek_v3", **settings), settings["hidden_size"]
    weights = safetensors.torch.load_file(model / "model.safetensors")
    last = {n.split(".", 3)[3]: w.clone() for n, w in weights.items() if ".layers.1." in n}
    last |= seeded(
        enorm=(width,), hnorm=(width,), eh_proj=(width, 2 * width), shared_head__norm=(width,),
        shared_head__head=(6, width), embed_tokens=(6, width),
    )  # fmt: skip
    weights |= {f"model.layers.2.{name}": weight for name, weight in last.items()}
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def test_ngram(tmp_path):
    check(build_model(tmp_path, "qwen3", **SMALL), **LOOKUP)


def test_eagle3(tmp_path):
    model, drafter = build_eagle3(tmp_path)
    check(model, **drafter)


def test_sampled_and_biased_requests_keep_vllms_check(tmp_path):
    model = build_model(tmp_path, "qwen3", **SMALL)
    with serve(model, "--dtype", "float32", *ENGINE, *drafting(**LOOKUP)) as server:
        (forced,) = tokens_alone(server, PROMPTS[1:2], logit_bias={"4": 100})
        tokens_alone(server, PROMPTS[1:2], temperature=1, seed=0)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
        assert server.call("draft_checks") == {}
    assert forced[-16:] == [4] * 16


@pytest.mark.gpu
def test_one_graph_of_all_draft_steps_drafts_what_eager_steps_do(tmp_path):
    """A stale plan would change no answer, and only make the later drafts useless."""
    model, drafter = build_eagle3(tmp_path)
    arguments = "--dtype", "float32", *ENGINE, *drafting(**drafter, num_speculative_tokens=3)

    def drafts(*flags):
        with serve(model, *arguments, *flags) as server:
            server.call("watch_drafts")
            for prompt in PROMPTS[:12]:
                tokens_alone(server, [prompt])
            assert "cannot update draft decode metadata" not in server.log
            return server.call("drafts")

    with ThreadPoolExecutor(2) as pool:
        replayed, eager = pool.submit(drafts), pool.submit(drafts, "--enforce-eager")
    assert len({tuple(row) for row in eager.result()}) > 3
    assert replayed.result() == eager.result()


@pytest.mark.parametrize("stages", ["7", pytest.param("3,4", marks=needs(2))])
def test_eagle3_reads_the_states_that_it_was_trained_on(tmp_path, stages):
    """Wrong ones would change no answer, and only make the drafts useless."""
    model, drafter = build_eagle3(tmp_path)
    (prompt,) = random_prompts([30], 6)
    arguments = "--dtype", "float32", *ENGINE, *drafting(**drafter), "-pp", len(stages.split(","))
    with serve(model, *arguments, VLLM_PP_LAYER_PARTITION=stages) as server:
        server.call("watch_drafter")
        complete(server, [prompt], 2, echo=False)
        given = torch.tensor(server.call("drafters_states", worker=-1)[:30])
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    states = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(given, torch.cat(states[2:5], 2)[0], rtol=0, atol=2e-4)


def test_deepseeks_own_drafter(tmp_path):
    check(build_deepseek(tmp_path), method="mtp")
