"""With drafts, on either path, a request gets the tokens that its seed gives without them."""

import collections
import itertools
import json
from functools import partial
from unittest import mock

import pytest
import scipy.stats
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb
from vllm import EngineArgs, SamplingParams
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tests.e2e import drafters, forked, variants
from tests.e2e.catalogue import FAMILIES
from tests.e2e.drafters import QWEN3_5, VOCABULARY
from tests.e2e.expected_tokens import assert_seeded_tokens
from tests.e2e.fleet import needs_vllm_0_36
from tests.e2e.random_schedule import (
    ENGINE,
    add_tokenizer,
    compile_vllms_kernels,
    counters,
    make_schedule,
    play,
)
from tests.e2e.seeded import assert_equal_in_fp32, build_model, random_prompts
from tests.support import ON_GPU
from vllm_plugin.compat.drafters import is_plain_chain
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.ops import reference

# The room for each: several KV-cache groups, or a state after each draft, take more blocks.
CASES = {
    "n-gram": (drafters.build_ngram, 11),
    "EAGLE-3": (drafters.build_eagle3, 11),
    "EAGLE-3 with its own ids": (partial(drafters.build_eagle3, own_ids=(1, 3, 4, 6, 7)), 11),
    "DeepSeek": (drafters.build_deepseek, 11),
    "Qwen3.5": (drafters.build_qwen3_5, 32),
    "Gemma 4": (drafters.build_gemma4, 20),
    "draft model": (drafters.build_draft_model, 11),
    "DFlash": (drafters.build_dflash, 11),
    "DFlash on Qwen3.5": (partial(drafters.build_dflash, model_type="qwen3_5_text", **QWEN3_5), 48),
}
PROMPTS = random_prompts([14, 5], VOCABULARY)


def engine(folder, name, drafts=2, **changes):
    build, blocks = CASES[name]
    model, speculation = build(folder)
    settings = {"speculative_config": speculation | {"num_speculative_tokens": drafts}}
    settings = ENGINE | settings | {"num_gpu_blocks_override": blocks} | changes
    return model, forked.engine(add_tokenizer(model, VOCABULARY), **settings)


def in_transformers(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)


def proposals(llm, fast):
    """The drafts after each step of two requests, which are padded to three."""
    runner, seen = forked.runner(llm), []
    sample, states = runner.sample_tokens, runner.req_states

    def sample_and_look(grammars):
        output = sample(grammars)
        indices = [index for _, index in sorted(states.req_id_to_index.items())]
        seen.append(states.draft_tokens[indices].tolist())
        return output

    settings = {"temperature": 1.0, "max_tokens": 20}
    arrivals = {0: [(str(name), prompt, settings) for name, prompt in enumerate(PROMPTS)]}
    with mock.patch.object(runner, "sample_tokens", sample_and_look):
        play(llm, (arrivals, {}), fast)
    return seen[:6]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_random_schedule_gets_the_tokens_of_its_seeds(tmp_path, name):
    model, started = engine(tmp_path, name)
    with started as call:
        requests, counts = call(play, make_schedule(VOCABULARY, 24, drafters.REJECTED))
        assert call(compile_vllms_kernels, tmp_path) != set()
        # Wrong drafts would change no answer, and only be useless.
        replayed, on_vllms_path = call(proposals, True), call(proposals, False)
        late = call(variants.compiled)
    assert assert_seeded_tokens(in_transformers(model), requests) > 150
    assert {cause for cause in counts if " " in cause} == {"a prompt, with drafts"}
    assert counts["fast"] > 15
    assert counts["num_preemptions"] > 0
    assert 0 < counts["spec_decode_num_accepted_tokens"] < counts["spec_decode_num_draft_tokens"]
    assert replayed == on_vllms_path
    assert len({tuple(row) for step in replayed for row in step}) > 1
    assert not late, "\n".join(late)


def chains_of_three(llm):
    """For the fast step and for vLLM's path: the drafts of five steps, and each pass's logits."""
    runner, found = forked.runner(llm), []
    assert is_plain_chain(runner.speculator)
    sample, states = runner.sample_tokens, runner.req_states
    passes = torch.zeros(3, len(PROMPTS), VOCABULARY, device=runner.device)

    def note(head, inputs, logits):
        """It only launches, so a replay repeats it."""
        passes.copy_(passes.roll(-1, 0))
        passes[-1, : len(logits), : logits.shape[1]].copy_(logits[: len(PROMPTS)])

    def sample_and_look(grammars):
        output = sample(grammars)
        indices = [index for _, index in sorted(states.req_id_to_index.items())]
        drafts, by_either_order = states.draft_tokens[indices], passes.sum(1)
        found[-1].append((drafts.tolist(), by_either_order.cpu()))
        return output

    for module in runner.get_draft_model().modules():
        if isinstance(module, LogitsProcessor):
            module.register_forward_hook(note)
    settings = {"temperature": 1.0, "max_tokens": 12}
    arrivals = {0: [(str(name), prompt, settings) for name, prompt in enumerate(PROMPTS)]}
    with mock.patch.object(runner, "sample_tokens", sample_and_look):
        for fast in True, False:
            found.append([])
            assert bool(play(llm, (arrivals, {}), fast)[1]["fast"]) == fast
    return [list(zip(*steps[:5], strict=True)) for steps in found]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EAGLE-3 with its own ids", "Qwen3.5", "DeepSeek"])
def test_a_chain_of_three_passes_proposes_what_vllms_loop_does(tmp_path, name):
    with engine(tmp_path, name, drafts=3, enforce_eager=True)[1] as call:
        (drafts, logits), (vllms_drafts, vllms_logits) = call(chains_of_three)
    assert drafts == vllms_drafts
    torch.testing.assert_close(logits, vllms_logits, rtol=0, atol=2e-5)
    assert torch.stack(logits).std(0).amax(1).min() > 0.01  # Each pass's differ from step to step.


def test_drafts_with_rules_and_at_the_end_of_the_context(tmp_path):
    kinds = [
        {"temperature": 1.0, "regex": "(ab|cca){2}b", "logprobs": 2, "max_tokens": 9},
        {"temperature": 1.0, "frequency_penalty": 0.4, "bad_words": ["aba"], "max_tokens": 40},
    ]
    arrivals = {0: list(zip("01", PROMPTS, kinds, strict=True))}
    model, started = engine(tmp_path, "n-gram", max_model_len=32)
    with started as call:
        requests, counts = call(play, (arrivals, {}))
    assert_seeded_tokens(in_transformers(model), requests)
    assert len(PROMPTS[1] + requests["1"]["tokens"]) == 32
    assert counts["fast"] > counts["drafts at the end of the context"] > 0
    assert counts["spec_decode_num_accepted_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5", "DFlash on Qwen3.5", "EAGLE-3"])
@pytest.mark.parametrize("caching", [False, True])
def test_a_prompt_of_one_token_that_is_padded_with_drafts(tmp_path, name, caching):
    """The scheduler pads one that joins a batch in which every request decodes."""
    settings = {"temperature": 0, "logprobs": 0}
    arrivals = {
        0: [("0", [3, 5, 7], settings | {"max_tokens": 24})],
        3: [("1", [4], settings | {"max_tokens": 8})],
    }
    model, started = engine(tmp_path, name, enable_prefix_caching=caching)
    with started as call:
        requests, _ = call(play, (arrivals, {}))
    assert assert_seeded_tokens(in_transformers(model), requests) == 32


def score_a_padded_prompt(llm):
    engine, results = llm.llm_engine, []
    engine.add_request("0", {"prompt_token_ids": [3, 5, 7]}, SamplingParams(ignore_eos=True))
    results += engine.step() + engine.step()
    engine.add_request("1", {"prompt_token_ids": [4]}, SamplingParams(prompt_logprobs=0))
    while engine.has_unfinished_requests():
        results += engine.step()
    return [each.prompt_logprobs for each in results if each.request_id == "1"][-1]


@pytest.mark.slow
def test_its_placeholders_get_no_log_probabilities(tmp_path):
    with engine(tmp_path, "n-gram")[1] as call:
        assert call(score_a_padded_prompt) == [None]


MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (MIXED, "only some layers are causal, with --disable-hybrid"),
        (MIXED | {"is_causal": False}, "a sliding window that is not causal"),
        ({"architectures": ["DFlashLagunaForCausalLM"]}, "the drafter DFlashLaguna"),
        ("qwen3_moe", "a draft model with experts"),
        ("deepseek_v3", "takes for an MTP drafter"),
        ("mamba2", "a draft model with linear attention"),
    ],
)
def test_drafters_that_cannot_run_are_refused_by_name(tmp_path, changes, cause):
    model, speculation = drafters.build_dflash(tmp_path)
    if isinstance(changes, str):
        sizes = drafters.SMALL | (
            FAMILIES[changes].tiny if changes in FAMILIES else {"num_heads": 6}
        )
        drafter = build_model(tmp_path / "other", changes, **sizes)
        speculation = {"method": "draft_model", "model": str(drafter)}
    else:
        path = tmp_path / "drafter/config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes | {"sliding_window": 16}))
    settings = {"speculative_config": speculation | {"num_speculative_tokens": 2}}
    settings |= {"skip_tokenizer_init": True, "disable_hybrid_kv_cache_manager": True}
    with pytest.raises(UnsupportedError, match=cause):
        EngineArgs(str(model), **settings).create_engine_config()


def sample_twice_from_the_last_seed(llm):
    params = SamplingParams(n=2, seed=2**63 - 1, max_tokens=3, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[1]}, params)
    return [len(output.token_ids) for output in result.outputs]


@pytest.mark.slow
def test_the_largest_seed_serves_several_answers(tmp_path):
    with engine(tmp_path, "n-gram")[1] as call:
        assert call(sample_twice_from_the_last_seed) == [3, 3]


@pytest.mark.slow
@needs_vllm_0_36
@pytest.mark.parametrize(
    ("name", "option"),
    [("Qwen3.5", "prefill_skip_draft_verification"), ("DFlash", "prefill_context_kv_only")],
)
def test_a_prefill_instance_that_verifies_no_drafts(tmp_path, name, option):
    model, speculation = CASES[name][0](tmp_path)
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 24}
    settings = {"speculative_config": speculation | {"num_speculative_tokens": 2, option: True}}
    settings |= {"kv_transfer_config": connector, "enable_prefix_caching": True}
    with forked.engine(model, max_num_batched_tokens=32, **settings) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[1:], 6))


def sample_many(llm, prompt, count, settings):
    requests = [SamplingParams(seed=seed, ignore_eos=True, **settings) for seed in range(count)]
    results = llm.generate([{"prompt_token_ids": prompt}] * count, requests)
    return [tuple(result.outputs[0].token_ids) for result in results], counters(llm)


@pytest.mark.slow
def test_sampled_speculation_follows_the_models_distribution(tmp_path):
    """The first token comes from the prompt's step; the test is of the two that were drafted."""
    prompt, count, settings = (
        [3, 4, 5, 3, 4],
        4000 if ON_GPU else 256,
        {"temperature": 1.3, "top_k": 3},
    )
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 80}
    model, started = engine(tmp_path, "n-gram", **sizes)
    with started as call:
        outputs, counts = call(sample_many, prompt, count, settings | {"max_tokens": 3})
    transformers = in_transformers(model)

    def next_probabilities(*tokens):
        logits = transformers(torch.tensor([[*prompt, *tokens]])).logits[0, -1]
        return reference.filtered_probabilities(logits, **settings)

    expected = torch.zeros(VOCABULARY, VOCABULARY, dtype=torch.float64)
    for first, second in itertools.product(range(VOCABULARY), repeat=2):
        start = next_probabilities()[first] * next_probabilities(first)[second]
        expected[second] += count * start * next_probabilities(first, second)
    seen = collections.Counter(VOCABULARY * second + third for _, second, third in outputs)
    expected = expected.flatten()
    seen = expected.new_tensor([seen[pair] for pair in range(len(expected))])
    assert not seen[expected == 0].any()
    pool = expected <= max(5, expected[expected > 0].min())  # the rare pairs, and at least one
    pooled = [[*each[~pool].tolist(), each[pool].sum().item()] for each in (seen, expected)]
    assert scipy.stats.chisquare(*pooled).pvalue > 0.001
    assert counts["fast"] > 0
    assert 0 < counts["spec_decode_num_accepted_tokens"] < counts["spec_decode_num_draft_tokens"]


def first_draft_logits(llm, prompt):
    drafter, seen = forked.runner(llm).get_draft_model(), []
    compute = drafter.compute_logits
    drafter.compute_logits = lambda states: seen.append(compute(states)) or seen[-1]
    settings = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    (result,) = llm.generate([{"prompt_token_ids": prompt}], settings)
    return result.outputs[0].token_ids[0], seen[0].cpu()


@pytest.mark.slow
def test_dflash_drafts_what_its_definition_gives(tmp_path):
    """Its block of masks attends to itself both ways, and to keys made from the model's states."""
    model, started = engine(tmp_path, "DFlash", drafts=3, enforce_eager=True)
    with started as call:
        token, logits = call(first_draft_logits, prompt := PROMPTS[0])
    target, weights = in_transformers(model), load_file(tmp_path / "drafter/model.safetensors")
    drafter = in_transformers(tmp_path / "drafter").model
    states = torch.cat(
        target(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1:3], 2
    )
    context = states @ weights["fc.weight"].T
    context = torch.rms_norm(context, [96], weights["hidden_norm.weight"], 1e-6)
    rotation, cache = drafter.rotary_emb(context, torch.arange(len(prompt))[None]), DynamicCache()
    for index, attention in enumerate(layer.self_attn for layer in drafter.layers):
        keys = attention.k_norm(attention.k_proj(context).unflatten(2, (2, 32))).transpose(1, 2)
        values = attention.v_proj(context).unflatten(2, (2, 32)).transpose(1, 2)
        cache.update(apply_rotary_pos_emb(keys, keys, *rotation)[0], values, index)
    block = target.get_input_embeddings()(torch.tensor([[token, 0, 0, 0]]))
    sees_all = torch.zeros(1, 1, 4, len(prompt) + 4)
    output = drafter(inputs_embeds=block, past_key_values=cache, attention_mask=sees_all)
    expected = target.lm_head(output.last_hidden_state)[0, 1:]
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)
