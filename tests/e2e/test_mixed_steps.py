"""Prompts that join decodes on the fast step, against Transformers in fp32."""

from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from vllm import SamplingParams
from vllm.config import ModelConfig, ParallelConfig
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from tests.e2e import forked, seeded_vision, simulated, variants
from tests.e2e.random_schedule import counters
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.seeded_vision import LETTERS, assert_scores_equal, letters, picture
from tests.e2e.test_hybrid import QWEN3_5
from tests.e2e.test_lora import DENSE, adapter_request, make_adapter
from tests.e2e.test_vision import build_qwen3_vl
from vllm_plugin.compat.graph_sizes import largest_graph
from vllm_plugin.layers.experts import TritonRouter
from vllm_plugin.worker.step.mixed import MixedSteps

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated")]

MEDIA = "a prompt with images or audio"
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VISION = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}}


@pytest.fixture(scope="module")
def with_graphs(tmp_path_factory):
    """Starts an engine on the simulated device, with graphs of the given numbers of tokens."""
    machine = simulated.vendors_machine(tmp_path_factory.mktemp("machine"))
    machine |= {"SIMULATED_FEATURES": "graphs,pinned_views"}

    def start(model, sizes, **settings):
        settings |= {"compilation_config": {"cudagraph_capture_sizes": sizes}}
        return simulated.engine(machine, model, disable_log_stats=False, **settings)

    return start


def play(llm, arrivals):
    """Each arrival is a step, a prompt, its sampling parameters and its adapter.

    Returns their results; each mixed step's tokens by request, and its size with the padding; and
    the engine's counters.
    """
    engine, results, mixed, before = llm.llm_engine, {}, [], counters(llm)
    run = MixedSteps.run

    def noting(self, batch, **options):
        mixed.append((batch.num_scheduled_tokens.tolist(), batch.num_tokens_after_padding))
        return run(self, batch, **options)

    with mock.patch.object(MixedSteps, "run", noting), variants.watching():
        step = 0
        while step <= arrivals[-1][0] or engine.has_unfinished_requests():
            for name, (at, prompt, params, adapter) in enumerate(arrivals):
                if at == step:
                    engine.add_request(str(name), prompt, params, lora_request=adapter)
            for result in engine.step() if engine.has_unfinished_requests() else ():
                results[int(result.request_id)] = result
            step += 1
    return [results[name] for name in range(len(arrivals))], mixed, counters(llm) - before


def greedy(tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, **settings)


def completion(result):
    """All of its tokens, and the log-probabilities that it was given."""
    (output,) = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids]
    given = [*(result.prompt_logprobs or ())[1:], *output.logprobs]
    scored = zip(tokens[-len(given) :], given, strict=True)
    return tokens, torch.tensor([at[token].logprob for token, at in scored])


def join_an_image(call, model, image_text):
    """A text prompt of 5 tokens arrives while a request with an image decodes."""
    first, second = [letters(3), picture(32, 40), letters(2, 1)], [letters(5, 2)]
    text = first[0] + image_text + first[2]
    with_image = {"prompt": text, "multi_modal_data": {"image": first[1]}}
    arrivals = [(0, with_image, greedy(7), None), (3, second[0], greedy(3), None)]
    results, mixed, counts = call(play, arrivals)
    answers = []
    for prompt, result in zip((first, second), results, strict=True):
        answers.append((prompt, result.outputs[0].token_ids, completion(result)[1].tolist()))
    assert_scores_equal(model, answers)
    assert (counts[MEDIA], counts["fast"]) == (1, 6)
    return mixed


def test_a_text_prompt_joins_a_decode_whose_positions_an_image_has_shifted(tmp_path):
    model = build_qwen3_vl(tmp_path, deepstack=[0, 1])
    with forked.engine(model, max_num_batched_tokens=64, disable_log_stats=False, **VISION) as call:
        assert [tokens for tokens, _ in join_an_image(call, model, QWEN_IMAGE)] == [[1, 5]]


@pytest.mark.interpreter
def test_a_graph_that_has_held_an_image_adds_none_of_it_to_a_text_prompt(tmp_path, with_graphs):
    model = build_qwen3_vl(tmp_path, deepstack=[0, 1])
    with with_graphs(model, [2, 32], max_num_batched_tokens=64, **VISION) as call:
        assert join_an_image(call, model, QWEN_IMAGE) == [([1, 5], 32)]


def image_token_last(**special):
    words = [*LETTERS, *("\n" * count for count in range(1, 5)), "<bos>", "<eos>", "<pad>"]
    words += "123"  # The image's token is then 64, beyond the padding of the embedding's rows too.
    vocabulary = {word: token for token, word in enumerate([*words, *special.values()])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[])),
        extra_special_tokens=special, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>",
    )  # fmt: skip
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    return tokenizer


@pytest.mark.interpreter
def test_an_image_token_outside_the_vocabulary_may_be_left_in_the_padding(tmp_path, with_graphs):
    text = TINY | {"vocab_size": 64, "query_pre_attn_scalar": 32}
    with mock.patch.object(seeded_vision, "_tokenizer", image_token_last):
        model = seeded_vision.build_gemma3(tmp_path, text)
    assert transformers.AutoConfig.from_pretrained(model).image_token_index == text["vocab_size"]
    with with_graphs(model, [2, 16], max_num_batched_tokens=64, **VISION) as call:
        assert join_an_image(call, model, "<boi>") == [([1, 5], 16)]


def route_no_padding():
    """Have the router drop the rows that vLLM marks as padding, as some models' own do."""
    route = TritonRouter.route

    def masked(self, logits, **more):
        weights, ids = route(self, logits, **more)
        if (is_padding := get_moe_padding_mask(len(logits))) is not None:
            weights = weights * ~is_padding[:, None]
        return weights, ids

    TritonRouter.route = masked


@pytest.mark.interpreter
def test_a_graph_takes_no_prompt_token_for_padding(tmp_path, with_graphs):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    model = build_model(tmp_path, "qwen3_moe", **TINY | experts)
    settings = {"before": route_no_padding, "additional_config": {"fuse_layers": False}}
    with with_graphs(model, [1, 16], **settings) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([14], TINY["vocab_size"])))


@pytest.mark.interpreter
def test_single_prompt_tokens_and_evicted_adapters_in_a_hybrids_graphs(tmp_path, with_graphs):
    small = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = build_model(tmp_path / "model", "qwen3_5_text", **QWEN3_5 | small)
    merged = [model, *(make_adapter(model, tmp_path / name, 8, DENSE) for name in "ab")]
    adapters = [None, adapter_request(tmp_path / "a", 1), adapter_request(tmp_path / "b", 2)]
    # The step, the prompt's length, the new tokens and the adapter. There is one slot for adapters.
    plan = [(0, 17, 4, 1), (3, 1, 8, 0), (6, 16, 2, 2), (10, 1, 2, 1), (14, 1, 2, 0)]
    prompts = random_prompts([length for _, length, _, _ in plan], TINY["vocab_size"])
    arrivals = [
        (step, {"prompt_token_ids": prompt}, greedy(new, prompt_logprobs=0), adapters[adapter])
        for prompt, (step, _, new, adapter) in zip(prompts, plan, strict=True)
    ]
    settings = {"enable_lora": True, "max_loras": 1, "before": variants.start_as_on_a_gpu}
    with with_graphs(model, [4, 16], **settings) as call:
        results, mixed, _ = call(play, arrivals)
        late = call(variants.compiled)
    for result, (*_, adapter) in zip(results, plan, strict=True):
        assert_equal_in_fp32(merged[adapter], [completion(result)])
    assert mixed[:3] == [([16], 16), ([1], 4), ([1, 1], 4)]
    assert not late, "\n".join(late)


def test_a_model_without_layers_gets_the_fewest_graphs(tmp_path):
    settings = TINY | {"num_hidden_layers": 0, "architectures": ["Qwen3ForCausalLM"]}
    transformers.AutoConfig.for_model("qwen3", **settings).save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    config = SimpleNamespace(model_config=model, parallel_config=ParallelConfig())
    assert largest_graph(config) == 2048
