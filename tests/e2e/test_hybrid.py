"""Qwen3.5 and Qwen3-Next: attention and the gated delta net, in one cache."""

from unittest import mock

import pytest
import torch

from tests.e2e import forked
from tests.e2e.drafters import LOOKUP, build_qwen3_5
from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve
from tests.e2e.test_families import UNFUSED
from tests.e2e.test_speculation import drafting
from tests.support import ON_GPU
from vllm_plugin import ops

pytestmark = pytest.mark.slow

QWEN3_5 = TINY | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",  # as Qwen's checkpoints have it
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 48}
ENGINE = ["--skip-tokenizer-init", "--max-num-batched-tokens", 100, "--max-num-seqs", 4]
PROMPTS = random_prompts([170, 1, 7, 61], TINY["vocab_size"])
TWO_KEY_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
WIDER_SHARED = {"shared_expert_intermediate_size": 64}  # It cannot join the other experts.
RECURRENT = {"update_states_kernel", *["scan_chunks_kernel"] * (not ON_GPU)}


@pytest.mark.parametrize(
    ("model_type", "settings", "arguments"),
    [
        pytest.param("qwen3_5_text", {}, [], id="dense"),
        pytest.param("qwen3_5_text", {}, UNFUSED, id="unfused"),
        pytest.param("qwen3_next", EXPERTS | TWO_KEY_HEADS | WIDER_SHARED, [], id="Qwen3-Next"),
        pytest.param(
            "qwen3_5_moe_text", EXPERTS | TWO_KEY_HEADS, ["-tp", 2], id="two ranks",
            marks=pytest.mark.interpreter,
        ),
    ],
)  # fmt: skip
def test_states_carry_over_chunks_and_prefix_hits(tmp_path, model_type, settings, arguments):
    model = build_model(tmp_path, model_type, **QWEN3_5 | settings)
    with serve(model, "--dtype", "float32", *ENGINE, *arguments) as server:
        completions = complete(server, PROMPTS, 5)
        completions += complete(server, [PROMPTS[0] + PROMPTS[2]], 3, echo=False)
        assert server.metric("prefix_cache_hits_total") > 0
        report = server.call("report")
    assert_equal_in_fp32(model, completions)
    assert report["fused"] == (arguments != UNFUSED)
    assert report["graphs"]["whole step"] > 0
    assert ON_GPU or report["launches"].keys() >= RECURRENT


def test_fast_steps_cross_blocks_and_a_preempted_request_resumes(tmp_path):
    settings = QWEN3_5 | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = build_model(tmp_path, "qwen3_5_text", **settings)
    shared, *tails = random_prompts([32, 9, 14, 5], TINY["vocab_size"])
    small = ["--block-size", 16, "--num-gpu-blocks-override", 18, "--max-model-len", 96]
    with serve(model, "--dtype", "float32", *ENGINE, *small) as server:
        prompts = [shared + tail for tail in tails]
        completions = complete(server, prompts, 44, echo=False, together=True)
        assert server.metric("num_preemptions_total") > 0
        assert server.call("report")["graphs"]["whole step"] > 40
    assert_equal_in_fp32(model, completions)


def test_without_prefix_caching_and_with_the_other_layout_of_history(tmp_path):
    model = build_model(tmp_path, "qwen3_5_text", **QWEN3_5)
    variables = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    with forked.engine(model, variables, max_model_len=200) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[1:]))


def test_qwen3_next_with_a_tied_head_and_other_sizes(tmp_path):
    heads = {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 2}
    others = {"tie_word_embeddings": True, "norm_topk_prob": False, "mlp_only_layers": [0]}
    model = build_model(tmp_path, "qwen3_next", **QWEN3_5 | EXPERTS | heads | others)
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[2:3]))


def ids_of_each_token(llm):
    with mock.patch.object(ops, "fused_experts", wraps=ops.fused_experts) as experts:
        completions = forked.complete(llm, PROMPTS[2:3])
    return completions, {call.args[4].shape[1] for call in experts.call_args_list}


@pytest.mark.parametrize(("shared", "ids"), [({}, 3), (WIDER_SHARED, 2)])
def test_a_shared_expert_like_the_others_runs_among_them(tmp_path, shared, ids):
    model = build_model(tmp_path, "qwen3_5_moe_text", **QWEN3_5 | EXPERTS | shared)
    with forked.engine(model, enforce_eager=True) as call:
        completions, counts = call(ids_of_each_token)
    assert counts == {ids}
    assert_equal_in_fp32(model, completions)


def test_experts_and_the_models_own_drafter(tmp_path):
    model, _ = build_qwen3_5(tmp_path, "qwen3_5_moe_text", **QWEN3_5 | EXPERTS | {"vocab_size": 6})
    with serve(model, "--dtype", "float32", *ENGINE, *drafting("mtp")) as server:
        completions = complete(server, random_prompts([120, 9, 30], 6), 12, echo=False)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")
    assert_equal_in_fp32(model, completions)


def test_bf16_with_drafts_needs_no_compiled_kernel(tmp_path):
    model = build_model(tmp_path, "qwen3_5_text", torch.bfloat16, **QWEN3_5)
    prompts = random_prompts([300, 200, 9] * (10 if ON_GPU else 1), TINY["vocab_size"])
    with serve(model, *ENGINE, *drafting(**LOOKUP)) as server:
        completions = complete(server, prompts, 6)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
        assert server.call("report")["compiled_modules"] == []
    assert_as_close_as_transformers_bf16(model, completions)
