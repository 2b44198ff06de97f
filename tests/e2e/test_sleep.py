"""Sleep frees the weights and the KV cache, and graphs from before it give the right answers."""

import itertools
from unittest import mock

import pytest
import requests
import torch
from safetensors.torch import load_file, save_file

from tests.e2e import seeded
from tests.e2e.drafters import build_eagle3
from tests.e2e.fleet import FROM_THIS_PROCESS, capture_graphs, needs_vllm_0_36, send_weights
from tests.e2e.forked import complete, engine, runner
from tests.e2e.own_memory import count_from_now_on, memory_in_use
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE
from tests.e2e.test_quantised_layouts import PROMPTS, build, online
from tests.e2e.test_reload import (
    addresses,
    assert_answers_as,
    case,
    decode,
    reload_path,
    reload_tensors,
    two_checkpoints,
    with_other_weights,
)

pytestmark = needs_vllm_0_36
slow = pytest.mark.slow
SLEEPER = {"enable_sleep_mode": True, **FROM_THIS_PROCESS}
MEASURED = {"before": count_from_now_on, **SLEEPER}
MIB = 1 << 20


def sleep(llm, level):
    llm.sleep(level)


def wake(llm, *tags):
    llm.wake_up(list(tags) or None)


def weights_that_cannot_sleep(llm):
    weights = runner(llm).get_model().named_parameters()
    storages = ((name, each.untyped_storage()) for name, each in weights)
    return [name for name, each in storages if each.nbytes() and "owner" not in vars(each)]


def train(call, checkpoint):
    """One round of a trainer that shares the device."""
    call(sleep, 2)
    call(wake, "weights")
    call(send_weights, checkpoint)
    call(wake, "kv_cache")


@pytest.mark.parametrize(
    ("model_type", "name", "settings"),
    [
        case("qwen3", None, marks=()),
        case("deepseek_v3", None),
        case("deepseek_v3", "compressed int4 with zero points"),
        case("qwen3_moe", "fp8_per_block", **online("fp8_per_block")),
        case("qwen3_5_moe_text", None),  # Its fused layers join weights.
        case("qwen3_5_moe_text", "fp8 in blocks"),
        case("qwen2", None, enable_lora=True),  # with a tied head
        case("gemma2", None),  # Transformers' code
    ],
)
def test_both_levels(tmp_path, model_type, name, settings):
    (old, old_checkpoint), (new, checkpoint) = two_checkpoints(tmp_path, model_type, name)
    with engine(old_checkpoint, **SLEEPER, **settings) as call:
        call(capture_graphs)
        first = call(addresses)
        assert call(weights_that_cannot_sleep) == []
        call(sleep, 1)
        call(wake)
        assert_answers_as(old, call(decode)[0], settings)
        train(call, checkpoint)
        completions, fast_steps = call(decode)
        assert call(addresses) == first
    assert_answers_as(new, completions, settings)
    assert fast_steps > 0


@slow
def test_twenty_rounds_answer_as_transformers_with_flat_memory(tmp_path):
    """A round that kept a copy of the weights or of the cache would add 8 MiB or more."""
    models = [build(tmp_path, "qwen3", intermediate_size=3072)]
    with engine(models[0], **MEASURED) as call:
        call(capture_graphs)
        used = []
        for round_ in range(20):
            models.append(with_other_weights(models[0]).rename(tmp_path / str(round_)))
            call(sleep, 1)
            call(wake)
            train(call, models[-1])
            seeded.assert_equal_in_fp32(models[-1], call(complete, PROMPTS))
            used.append(call(memory_in_use))
    assert min(used[-5:]) - max(used[:5]) < 8 * MIB


def fill_the_cache(llm):
    """A CPU gives a page memory only once it is written. Returns the bytes of weights and cache."""
    caches = {each.untyped_storage() for each in runner(llm).kv_caches}
    for cache in caches:
        cache.fill_(1)
    return sum(map(len, caches)), sum(each.nbytes for each in runner(llm).model.parameters())


@slow
def test_sleep_frees_the_cache_and_the_weights(tmp_path):
    model = build(tmp_path, "qwen3", intermediate_size=32768)
    with engine(model, kv_cache_memory_bytes=128 * MIB, **MEASURED) as call:
        cache, weights = call(fill_the_cache)
        awake = call(memory_in_use)
        call(sleep, 2)
        assert awake - call(memory_in_use) > 0.95 * (cache + weights) > 200 * MIB


@pytest.mark.gpu
def test_sleep_frees_nine_tenths_of_an_engine_with_the_default_cache(tmp_path):
    """That is vLLM's extensible cache. Of a larger share of the card, even more is freed."""
    (old, _), (new, _) = two_checkpoints(tmp_path, "qwen3", None)
    with engine(old, kv_cache_memory_bytes=None, gpu_memory_utilization=0.25, **MEASURED) as call:
        held = call(memory_in_use)
        call(sleep, 1)
        assert call(memory_in_use) < 0.1 * held
        call(wake)
        seeded.assert_equal_in_fp32(old, call(complete, PROMPTS))
        train(call, new)
        seeded.assert_equal_in_fp32(new, call(complete, PROMPTS))


def sleep_while_another_process_allocates(llm):
    """The worker's device is posed as a card, whose free memory falls at each reading."""
    worker = llm.llm_engine.model_executor.driver_worker
    readings = ((free, 80 << 30) for free in itertools.count(40 << 30, -MIB))
    with (
        mock.patch.object(worker, "device", torch.device("cuda")),
        mock.patch.object(torch.accelerator, "get_memory_info", side_effect=readings),
    ):
        llm.sleep(1)


@slow
def test_another_process_on_the_card_cannot_fail_a_sleep(tmp_path):
    model = build(tmp_path, "qwen3")
    with engine(model, **SLEEPER) as call:
        call(sleep_while_another_process_allocates)
        call(wake)
        seeded.assert_equal_in_fp32(model, call(complete, PROMPTS))


@slow
def test_discarded_weights_never_answer(tmp_path):
    model = build(tmp_path, "qwen3")
    with engine(model, **SLEEPER) as call:
        call(sleep, 2)
        with pytest.raises(RuntimeError, match="weights are asleep"):
            call(reload_path, None)
        call(wake)
        with pytest.raises(ValueError, match=r"lacks model.layers.1.self_attn.k_proj.weight"):
            call(send_weights, model, "1.self_attn.k_proj")
        call(reload_path, None)
        seeded.assert_equal_in_fp32(model, call(complete, PROMPTS))
        call(sleep, 2)
        call(wake)
        with pytest.raises(ValueError, match="lacks"):
            call(send_weights, model, "1.self_attn.k_proj")
        with pytest.raises(RuntimeError, match="level 2 discarded"):
            call(complete, PROMPTS)
    with engine(model, variables={"VLLM_RELOAD_MODE": "layerwise"}, **SLEEPER) as call:
        call(sleep, 2)
        call(wake)
        call(reload_tensors, model, "model.layers")
        with pytest.raises(RuntimeError, match=r"level 2 discarded model.embed_tokens.weight"):
            call(complete, PROMPTS)


def load_directly(llm, checkpoint, without):
    """As trainers do that hold the engine's model."""
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        if without not in name:
            runner(llm).get_model().load_weights([(name, tensor)])


@slow
@pytest.mark.parametrize(
    ("part", "matrix"), [("1.self_attn.k_proj", "qkv_proj"), ("1.mlp.experts.5.up", "w13_weight")]
)
def test_a_discarded_part_of_a_matrix_never_answers(tmp_path, part, matrix):
    model = build(tmp_path, "qwen3_moe")
    with engine(model, **SLEEPER) as call:
        call(sleep, 2)
        call(wake)
        call(load_directly, model, part)
        with pytest.raises(RuntimeError, match=rf"level 2 discarded model.layers.1.\S+{matrix}"):
            call(complete, PROMPTS)


@slow
@pytest.mark.parametrize("settings", [{}, {"enable_lora": True}], ids=["directly", "by layer"])
def test_a_tied_head_that_the_first_checkpoint_stored_need_not_come_again(tmp_path, settings):
    """Qwen3-0.6B stores one. Neither `named_parameters` nor `save_pretrained` gives it."""
    old = build(tmp_path, "qwen3", tie_word_embeddings=True)
    new, tensors = with_other_weights(old), load_file(old / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, old / "model.safetensors", {"format": "pt"})
    with engine(old, **SLEEPER, **settings) as call:
        train(call, new)
        seeded.assert_equal_in_fp32(new, call(complete, PROMPTS, 1))
        call(reload_path, new)


def drafters_weights(llm):
    layers = runner(llm).get_draft_model().model.layers
    return [each.detach().cpu().clone() for each in layers.parameters()]


@slow
def test_parameters_can_be_preserved(tmp_path):
    model, speculation = build_eagle3(tmp_path)
    speculation |= {"num_speculative_tokens": 2}
    flags = {"speculative_config": speculation, "sleep_preserve_parameter_names": ["draft.*"]}
    with engine(model, **SLEEPER, **flags) as call:
        before = call(drafters_weights)
        train(call, model)
        torch.testing.assert_close(call(drafters_weights), before, rtol=0, atol=0)
        seeded.assert_equal_in_fp32(model, call(complete, [[3, 4, 5, 3]]))


@slow
@pytest.mark.interpreter
def test_a_server_on_two_ranks(tmp_path):
    (old, _), (new, _) = two_checkpoints(tmp_path, "qwen3", None)
    prompts = seeded.random_prompts([40], seeded.TINY["vocab_size"])
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(new)}}
    with serve(old, "--dtype", "float32", *ENGINE, "--enable-sleep-mode", "-tp", 2) as server:
        seeded.complete(server, prompts, 1, echo=False)  # Its blocks must not be used again.
        requests.post(f"{server.url}/sleep?level=2").raise_for_status()
        requests.post(f"{server.url}/wake_up").raise_for_status()
        requests.post(f"{server.url}/collective_rpc", json=reload).raise_for_status()
        seeded.assert_equal_in_fp32(new, seeded.complete(server, prompts, 3, echo=False))
