"""Adapters that share a batch, against Transformers with the same weights merged."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import requests
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.e2e import forked, replayed, seeded_vision
from tests.e2e.architectures import build, prepare_child
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import (
    TINY,
    assert_equal_in_fp32,
    build_model,
    complete,
    random_prompts,
    save_seeded,
    transformers_log_probabilities,
)
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, build_family
from tests.e2e.test_fusions import keep_log, log
from tests.e2e.test_gemma4 import EXPERTS as GEMMA4_EXPERTS
from tests.e2e.test_gemma4 import GEMMA4
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5, TWO_KEY_HEADS
from tests.e2e.test_parallel import EP, needs
from tests.e2e.test_quantised_layouts import build as build_quantisable
from tests.e2e.test_vision import ENGINE as VISION_ENGINE
from tests.e2e.test_vision import PROMPTS as PICTURES
from tests.e2e.test_vision import rope
from tests.support import ON_GPU
from vllm_plugin import ops
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.fusions.blocks.adapters import LinearAdapters

slow = pytest.mark.slow
DENSE = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]
DELTA_NET = [*(f"in_proj_{part}" for part in ("qkv", "z", "b", "a", "qkvz", "ba")), "out_proj"]
EVERYTHING = [*DENSE, *DELTA_NET, "gate", "shared_expert_gate", "experts", "w1", "w2", "w3"]
ENDS = ["embed_tokens", "lm_head"]
WITH_ENDS = {} if is_older_than("0.36.0") else {"enable_lora_embedding_modules": True}
PROMPTS = random_prompts([7, 11, 3], TINY["vocab_size"])


def _factors(rank, n, k, experts=()):
    return torch.randn(*experts, rank, k) * k**-0.5, torch.randn(*experts, n, rank) * rank**-0.5 / 4


def make_adapter(model, folder, rank, targets):
    """Writes it in PEFT's format, and returns a copy of the model with it merged."""
    weights, adapter = safetensors.torch.load_file(model / "model.safetensors"), {}
    is_transposed = json.loads((model / "config.json").read_text())["model_type"] == "gpt_oss"
    for name, weight in weights.items():
        module, _, tensor = f"base_model.model.{name}".rpartition(".")
        if (leaf := module.rpartition(".")[2]) not in targets or weight.ndim == 1:
            continue
        if weight.ndim == 3:  # Stacked experts. PEFT wraps the module once for each tensor.
            weight = weight.mT if is_transposed else weight
            a, b = _factors(rank, *weight.shape[1:], experts=weight.shape[:1])
            module += ".base_layer" * (tensor == "gate_up_proj")
            stored = {
                "lora_A.weight": a.flatten(0, 1),
                "lora_B.weight": b.permute(1, 2, 0).flatten(1),
            }
        elif leaf == "embed_tokens":
            a, b = _factors(rank, *(weight := weight.T).shape)
            stored = {"lora_embedding_A": a, "lora_embedding_B": b}
        elif tensor == "weight":
            a, b = _factors(rank, *weight.shape)
            stored = {"lora_A.weight": a, "lora_B.weight": b}
        else:
            continue
        adapter |= {f"{module}.{key}": value.contiguous() for key, value in stored.items()}
        weight += 2 * b @ a
    merged = shutil.copytree(model, folder / "merged")
    safetensors.torch.save_file(weights, merged / "model.safetensors", {"format": "pt"})
    safetensors.torch.save_file(adapter, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def check(folder, model, *arguments, served=None, dtype="float32"):
    """A server loads two adapters, and runs them beside the base model. Says if it was fused."""
    merged = {
        "model": model,
        "wide": make_adapter(model, folder / "wide", 8, EVERYTHING),
        "narrow": make_adapter(model, folder / "narrow", 4, ["v_proj", "o_proj", "in_proj_z"]),
    }
    arguments += "--dtype", dtype, *ENGINE, "--enable-lora", "--max-loras", 2
    prompts = random_prompts([40], TINY["vocab_size"])
    with serve(served or model, *arguments, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1) as server:
        for name in "wide", "narrow":
            adapter = {"lora_name": name, "lora_path": str(folder / name)}
            requests.post(f"{server.url}/v1/load_lora_adapter", json=adapter).raise_for_status()
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda name: complete(server, prompts, 4, model=name), merged))
        report = server.call("report")

    assert "lora_shrink_kernel" in report["launches"] or ON_GPU  # There, graphs launch it.
    assert not [name for name in report["compiles"] if name.startswith("vllm_plugin")]
    for name, completions in zip(merged, answers, strict=True):
        if dtype == "float32":
            assert_equal_in_fp32(merged[name], completions)
            continue
        exact, rounded = (
            transformers_log_probabilities(merged[name], completions, each)
            for each in (torch.float32, getattr(torch, dtype))
        )
        # An adapter's product is rounded apart from the base's, so there are twice the roundings.
        assert (completions[0][1] - exact).abs().mean() <= 2 * (rounded - exact).abs().mean()
    return report["fused"]


@slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_two_adapters_and_the_base_model_at_once(tmp_path, dtype):
    assert check(tmp_path, build_model(tmp_path / "model", "qwen3", **TINY), dtype=dtype)


def adapter_request(folder, number, **options):
    return folder and LoRARequest(f"adapter {number}", number, str(folder), **options)


def play(llm, adapters, on_the_fast_step=True, events=(), new_tokens=5):
    """A request for each adapter, or None, which ends one step after the one before it.

    `events` maps a step to an adapter that is loaded before it. Returns the completions, with the
    new tokens' log-probabilities, and the number of fast steps.
    """
    engine, runner, events = llm.llm_engine, forked.runner(llm), dict(events)
    for index, (adapter, prompt) in enumerate(zip(adapters, PROMPTS, strict=False)):
        params = SamplingParams(
            temperature=0, max_tokens=new_tokens + index, ignore_eos=True, logprobs=1
        )
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params, lora_request=adapter)
    results, step, graphs = {}, 0, runner.fast_step.graphs
    with (
        mock.patch.object(graphs, "run", wraps=graphs.run) as fast_steps,
        mock.patch.object(runner, "fast_step", runner.fast_step if on_the_fast_step else None),
    ):
        while engine.has_unfinished_requests():
            if step in events:
                engine.add_lora(events[step])
            results |= {result.request_id: result for result in engine.step()}
            step += 1
    completions = []
    for _, result in sorted(results.items()):
        (output,) = result.outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        values = torch.tensor([at[token].logprob for token, at in steps])
        completions.append(([*result.prompt_token_ids, *output.token_ids], values))
    return completions, fast_steps.call_count


def replay_graphs(llm):
    if not ON_GPU:
        replayed.capture(forked.runner(llm), [2, 4])


def assert_merged(models, completions):
    for model, completion in zip(models, completions, strict=True):
        assert_equal_in_fp32(model, [completion])


def check_both_paths(folder, model, targets=EVERYTHING, few=("v_proj",), **settings):
    """Two adapters and the base model in one batch. Says if the layers were fused."""
    wide, narrow = folder / "wide", folder / "narrow"
    models = make_adapter(model, wide, 8, targets), model, make_adapter(model, narrow, 4, few)
    adapters = adapter_request(wide, 1), None, adapter_request(narrow, 2)
    with forked.engine(model, enable_lora=True, max_loras=2, **settings) as call:
        call(replay_graphs)
        (fast, fast_steps), (vllms, none) = (call(play, adapters, each) for each in (True, False))
        is_fused = call(forked.is_fused)
    assert fast_steps >= 3 > none
    assert [tokens for tokens, _ in fast] == [tokens for tokens, _ in vllms]
    assert_merged(models, fast)
    assert_merged(models, vllms)
    return is_fused


def test_adapters_that_are_loaded_evicted_and_swapped_between_fast_steps(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    kinds = {"a": (8, DENSE + ENDS), "b": (4, ["v_proj", "up_proj"]), "c": (16, DENSE)}
    merged = {name: make_adapter(model, tmp_path / name, *kind) for name, kind in kinds.items()}
    a, b, c = (adapter_request(tmp_path / name, number) for number, name in enumerate(kinds, 1))
    settings = {"enable_lora": True, "max_loras": 2, "max_num_batched_tokens": 64, **WITH_ENDS}
    with forked.engine(model, **settings) as call:
        assert call(forked.is_fused)
        call(replay_graphs)
        # c takes the slot of one that is running, which must come back.
        completions, fast_steps = call(play, [a, None, b], True, {3: c}, 5)
        assert fast_steps >= 5
        assert_merged([merged["a"], model, merged["b"]], completions)
        # The same number now means other weights.
        swapped = adapter_request(tmp_path / "c", 2, load_inplace=True)
        completions, _ = call(play, [None, b], True, {0: swapped}, 2)
        assert_merged([model, merged["c"]], completions)


def alternate(llm, adapter):
    """vLLM's path sees the same batch twice, with other requests' fast steps in between."""
    runner = forked.runner(llm)
    with mock.patch.object(runner, "fast_step", None):
        llm.generate({"prompt_token_ids": [5]}, SamplingParams(max_tokens=1), lora_request=adapter)
    with torch.inference_mode():
        runner.fast_step.graphs.warm_up()
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    (result,) = llm.generate({"prompt_token_ids": [5]}, params, lora_request=adapter)
    (token,), (at,) = result.outputs[0].token_ids, result.outputs[0].logprobs
    return [5, token], torch.tensor([at[token].logprob])


@slow
def test_vllms_path_does_not_trust_slots_that_a_fast_step_has_overwritten(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    merged = make_adapter(model, tmp_path / "a", 8, DENSE)
    with forked.engine(model, enable_lora=True) as call:
        assert_equal_in_fp32(merged, [call(alternate, adapter_request(tmp_path / "a", 1))])


@slow
@pytest.mark.parametrize("is_fused", [True, False])
def test_adapters_on_the_embedding_and_the_head(tmp_path, is_fused):
    model = build_model(tmp_path / "model", "qwen3", **TINY | {"vocab_size": 330})
    settings = {"additional_config": {"fuse_layers": is_fused}, **WITH_ENDS}
    assert check_both_paths(tmp_path, model, DENSE, ENDS, **settings) == is_fused


@slow
def test_each_draft_has_its_requests_adapter(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    lookup = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    lookup["prompt_lookup_min"] = 1
    assert check_both_paths(tmp_path, model, DENSE + ENDS, speculative_config=lookup, **WITH_ENDS)


@slow
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("phi3", ["qkv_proj", "gate_up_proj"]),  # Each is one matrix on disk.
        ("gpt_bigcode", ["c_attn", "c_fc", "c_proj"]),
        ("gemma2", DENSE),
        ("mixtral", EVERYTHING),
        ("qwen3_moe", EVERYTHING),
        ("qwen2_moe", [*DENSE, "gate"]),
    ],
)
def test_families(tmp_path, model_type, targets):
    model = build_family(tmp_path / "model", model_type)
    assert check_both_paths(tmp_path, model, targets, targets[:1])


@slow
def test_experts_whose_layers_are_not_fused(tmp_path):
    model, unfused = build_family(tmp_path / "model", "qwen3_moe"), {"fuse_layers": False}
    assert not check_both_paths(tmp_path, model, additional_config=unfused)


@slow
@pytest.mark.parametrize(
    ("model_type", "settings", "few"),
    [
        ("qwen3_5_text", QWEN3_5, ["in_proj_z", "in_proj_a"]),
        ("qwen3_5_moe_text", QWEN3_5 | EXPERTS, ["in_proj_qkv"]),
        ("qwen3_next", QWEN3_5 | EXPERTS | TWO_KEY_HEADS, ["in_proj_ba"]),
        ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS, ["k_proj"]),
    ],
)
def test_recent_models(tmp_path, model_type, settings, few):
    if model_type == "gemma4_text" and is_older_than("0.35.0"):
        pytest.skip("vLLM 0.34 cannot load an adapter for Gemma 4's stacked experts")
    model = build_model(tmp_path / "model", model_type, **settings)
    assert check_both_paths(tmp_path, model, few=few)


@slow
def test_gpt_oss_whose_rows_of_gate_and_up_alternate(tmp_path):
    model = build("GptOssForCausalLM", tmp_path / "model")
    assert check_both_paths(tmp_path, model, before=prepare_child)


@slow
@needs(2)
@pytest.mark.parametrize("arguments", [[], [EP]], ids=["sliced experts", "whole experts"])
def test_qwen3_next_on_two_ranks(tmp_path, arguments):
    model = build_model(tmp_path / "model", "qwen3_next", **QWEN3_5 | EXPERTS | TWO_KEY_HEADS)
    assert check(tmp_path, model, "-tp", 2, *arguments)


@slow
def test_quantised_experts_are_refused_unless_they_are_spared(tmp_path):
    model = build_quantisable(tmp_path, "qwen3_moe")
    served, attention = quantise_model(model, "gptq"), DENSE[:4]
    refusal = pytest.raises(UnsupportedError, match=r"quantised experts\. Pass --lora-target-mod")
    with refusal, forked.engine(served, enable_lora=True, lora_target_modules=["experts"]):
        pass
    merged = make_adapter(model, tmp_path / "a", 8, attention)
    settings = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"]}
    with forked.engine(served, **settings) as call:
        completions, _ = call(play, [adapter_request(tmp_path / "a", 1), None])
    assert_merged([merged, model], completions)


def edit_adapter(folder, edit):
    file = folder / "adapter_model.safetensors"
    safetensors.torch.save_file(dict(edit(safetensors.torch.load_file(file).items())), file)


def load(llm, adapter):
    llm.llm_engine.add_lora(adapter)


def with_a_spare_layer(scale):
    """Copies the second layer's parts for a third, which the model lacks."""

    def edit(tensors):
        yield from tensors
        yield from ((n.replace(".1.", ".2."), scale * t) for n, t in tensors if "layers.1." in n)

    return edit


@slow
def test_an_adapter_that_does_not_fit_the_model_is_refused(tmp_path):
    """PEFT names Mixtral's router as Transformers' model does, and vLLM as the checkpoint does."""
    model = build_family(tmp_path / "model", "mixtral")
    edits = {
        "renamed": lambda each: ((n.replace("block_sparse_moe", "mlp"), t) for n, t in each),
        "deeper": with_a_spare_layer(1),
        "untrained": with_a_spare_layer(0),
        "narrower": lambda each: ((n, t[:, :64].contiguous()) for n, t in each),
    }
    for name, edit in edits.items():
        make_adapter(model, tmp_path / name, 8, ["v_proj", "gate"])
        edit_adapter(tmp_path / name, edit)
    adapters = (adapter_request(tmp_path / name, number) for number, name in enumerate(edits, 1))
    renamed, deeper, untrained, narrower = adapters
    with forked.engine(model, enable_lora=True) as call:
        with pytest.raises(UnsupportedError, match=r"model\.layers\.0\.mlp\.gate and 1 more"):
            call(load, renamed)
        with pytest.raises(UnsupportedError, match=r"model\.layers\.2\."):
            call(load, deeper)
        with pytest.raises(UnsupportedError, match=r"another width, as in .*\.v_proj"):
            call(load, narrower)
        assert_merged([tmp_path / "untrained" / "merged"], call(play, [untrained])[0])


@slow
def test_an_adapter_for_half_of_the_stacked_experts_is_refused(tmp_path):
    model = build("GptOssForCausalLM", tmp_path / "model")
    make_adapter(model, tmp_path / "a", 8, ["experts"])
    edit_adapter(tmp_path / "a", lambda each: ((n, t) for n, t in each if "base_layer" not in n))
    with (
        forked.engine(model, before=prepare_child, enable_lora=True) as call,
        pytest.raises(UnsupportedError, match="only one of the stacked experts'"),
    ):
        call(load, adapter_request(tmp_path / "a", 1))


@slow
@needs(2)
def test_each_pipeline_stage_takes_its_own_part_of_an_adapter(tmp_path):
    check(tmp_path, build_model(tmp_path / "model", "qwen3", **TINY), "-pp", 2)


@slow
def test_qwen3_5_with_images_and_an_adapter_on_its_tower_too(tmp_path):
    model = seeded_vision.build_qwen(tmp_path / "model", "qwen3_5", QWEN3_5 | rope(2, 1, 1))
    targets = [*DENSE, *DELTA_NET, "qkv", "linear_fc1", "linear_fc2"]
    merged = make_adapter(model, tmp_path / "a", 8, targets)
    arguments = "--enable-lora", "--enable-tower-connector-lora", "--max-num-batched-tokens", 100
    with serve(model, *VISION_ENGINE, *arguments, f"--lora-modules=a={tmp_path / 'a'}") as server:
        completions = server.client.chat.completions
        create = completions.create
        completions.create = lambda **request: create(**request | {"model": "a"})
        answers = seeded_vision.chat(server, PICTURES[-1:])
        report = server.call("report")
    assert report["fused"]
    assert report["graphs"]["whole step"] > 0
    seeded_vision.assert_scores_equal(merged, answers)


def classify(llm, adapters):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[: len(adapters)]]
    return [result.outputs.probs for result in llm.classify(prompts, lora_request=adapters)]


@slow
def test_a_classifier_whose_adapter_brings_its_own_head(tmp_path):
    config = AutoConfig.for_model("qwen3", num_labels=3, pad_token_id=0, **TINY)
    model = save_seeded(AutoModelForSequenceClassification.from_config(config), tmp_path / "model")
    merged, head = make_adapter(model, tmp_path / "a", 8, DENSE), torch.randn(3, 96) / 8
    for file, name in (
        (tmp_path / "a" / "adapter_model.safetensors", "base_model.model.score.weight"),
        (merged / "model.safetensors", "score.weight"),
    ):
        tensors = safetensors.torch.load_file(file) | {name: head}
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    file = tmp_path / "a" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": ["score"]}))
    with forked.engine(model, enable_lora=True, max_num_batched_tokens=128) as call:
        answers = call(classify, [adapter_request(tmp_path / "a", 1), None])
    for folder, prompt, answer in zip((merged, model), PROMPTS, answers, strict=False):
        reference = AutoModelForSequenceClassification.from_pretrained(folder)
        expected = reference(torch.tensor([prompt])).logits[0].softmax(0)
        assert answer == pytest.approx(expected.tolist(), abs=1e-4)


def swap_gate_and_up():
    def swapped(self, x):
        return ops.Adapters(self.a[::-1], self.b, self.batch.token_slots[: len(x)])

    keep_log()
    for_tokens = LinearAdapters.for_tokens
    LinearAdapters.for_tokens = lambda self, x: (swapped if len(self.a) == 2 else for_tokens)(
        self, x
    )


@slow
def test_fused_layers_that_are_wrong_only_with_an_adapter_are_not_used(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    merged = make_adapter(model, tmp_path / "a", 8, DENSE)
    with forked.engine(model, before=swap_gate_and_up, enable_lora=True) as call:
        assert not call(forked.is_fused)
        assert "with an adapter" in call(log)
        assert_merged([merged], call(play, [adapter_request(tmp_path / "a", 1)])[0])
