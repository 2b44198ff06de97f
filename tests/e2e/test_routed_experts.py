"""`--enable-return-routed-experts` names the experts that Transformers routes each token to."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from tests.e2e.drafters import LOOKUP
from tests.e2e.fleet import capture_graphs, needs_vllm_0_36
from tests.e2e.forked import engine, is_fused, runner
from tests.e2e.seeded import build_model, random_prompts
from tests.e2e.test_families import build_family
from tests.e2e.test_gemma4 import EXPERTS as GEMMA4_EXPERTS
from tests.e2e.test_gemma4 import GEMMA4
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5
from tests.e2e.test_reload import UNFUSED

pytestmark = [pytest.mark.slow, needs_vllm_0_36]

VOCABULARY = 12  # so few tokens that some drafts stand
SETTINGS = {"qwen3_5_moe_text": QWEN3_5 | EXPERTS, "gemma4_text": GEMMA4 | GEMMA4_EXPERTS}
PROMPTS = random_prompts([19, 4], VOCABULARY)
DRAFTS = {"speculative_config": LOOKUP | {"num_speculative_tokens": 2}}


def generate(llm, prompts):
    """Each request's tokens and experts. Some of its steps must be fast ones."""
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    graphs = runner(llm).fast_step.graphs
    with mock.patch.object(graphs, "run", wraps=graphs.run) as run:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    assert run.call_count > 0
    outputs = [(result.prompt_token_ids, result.outputs[0]) for result in results]
    return [([*prompt, *out.token_ids], out.routed_experts) for prompt, out in outputs]


def routing_in_transformers(model, tokens):
    """By layer, each token's experts."""
    reference = AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    chosen = {}
    for name, module in reference.named_modules():
        if name.endswith(".experts"):
            layer = int(name.split(".")[2])
            module.register_forward_pre_hook(lambda _, x, at=layer: chosen.update({at: x[1]}))
    with torch.inference_mode():
        reference(torch.tensor([tokens]))
    return chosen


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("deepseek_v3", {}, id="after a dense layer"),
        pytest.param("qwen3_moe", UNFUSED, id="unfused"),
        pytest.param("qwen3_moe", DRAFTS, id="drafts"),
        pytest.param("qwen3_5_moe_text", {}, id="with a shared expert among them"),
        pytest.param("gemma4_text", {}, id="Gemma 4"),
    ],
)
def test_the_experts_are_transformers(tmp_path, model_type, settings):
    if model_type in SETTINGS:
        model = build_model(tmp_path, model_type, **SETTINGS[model_type])
    else:
        model = build_family(tmp_path, model_type, vocab_size=VOCABULARY)
    flags = {"enable_return_routed_experts": True, "enable_prefix_caching": True}
    with engine(model, max_num_batched_tokens=128, **flags, **settings) as call:
        call(capture_graphs)
        answers = call(generate, PROMPTS)
        answers += call(generate, [answers[0][0]])  # on cached blocks
        assert call(is_fused) == (settings is not UNFUSED)
    for tokens, experts in answers:
        expected = routing_in_transformers(model, tokens[:-1])
        assert expected
        for layer, ids in expected.items():
            returned = torch.tensor(experts[:, layer].tolist())
            assert returned.sort().values.tolist() == ids.sort().values.tolist()
