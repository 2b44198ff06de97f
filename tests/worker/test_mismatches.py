"""Which tensors of a checkpoint may be left over, from the names that a loader read."""

import pytest

from vllm_plugin.worker.checkpoint.mismatches import Layers, Reading, excess

USED = [
    "layers.0.self_attn.k_proj.weight",
    "layers.0.mlp.up_proj.weight",
    "layers.1.mlp.up_proj.weight",
    "lm_head.bias",
    "lm_head.decoder.weight",
]


def named(left_over, are_text_only=True):
    reading = Reading(dict.fromkeys(USED + left_over, (4,)), set(USED), set(), set(), set(), {})
    return [line.split()[0] for line in excess([reading], Layers(2, are_text_only))]


@pytest.mark.parametrize(
    "left_over",
    [
        ["layers.2.mlp.experts.0.up_proj.weight", "layers.2.mlp.gate.weight"],
        ["layers.1.mlp.shared_experts.up_proj.weight"],
        ["layers.1.mlp.up_proj.bias"],
    ],
)
def test_what_would_change_the_answers_is_named(left_over):
    assert named(left_over) == left_over


@pytest.mark.parametrize(
    "left_over",
    [
        ["layers.2.mlp.up_proj.weight", "layers.2.eh_proj.weight"],
        ["layers.1.self_attn.k_proj.weight"],
        ["lm_head.decoder.bias"],
        ["layers.0.attn.bias", "pooler.dense.weight"],
    ],
    ids=["a drafter", "a layer that shares its KV", "a tied bias", "a mask and a pooler"],
)
def test_the_rest_may_be_left_over(left_over):
    assert named(left_over) == []


def test_a_multimodal_layer_may_hold_another_modalitys_weights():
    assert named(["layers.1.mlp.up_proj.lora_A.speech.weight"], are_text_only=False) == []
