"""Vision-language models give Transformers' fp32 log-probabilities after images."""

import pytest

from tests.e2e import seeded_vision
from tests.e2e.seeded import TINY
from tests.e2e.seeded_vision import assert_scores_equal, chat, letters, picture
from tests.e2e.server import serve
from tests.e2e.test_gemma4 import GEMMA4, SHARED_LAYERS
from tests.e2e.test_hybrid import QWEN3_5

pytestmark = pytest.mark.slow

ENGINE = ["--dtype", "float32", "--max-num-seqs", 4, "--limit-mm-per-prompt", '{"video": 0}']
ENGINE += ["--chat-template-content-format", "openai", "--block-size", 16]
PROMPTS = [
    [letters(40), picture(48, 40), letters(9, 1), picture(24, 56), letters(3, 2)],
    [picture(32, 32), letters(2, 3)],
    [letters(70, 4)],
    [letters(20, 5), picture(40, 40), letters(1, 6)],
]


def rope(*sections):
    kind = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    return {"rope_parameters": kind | {"mrope_section": list(sections)}}


def launches_for(server, prompt):
    """The launches of the attention kernel that a prompt and its first token take."""
    before = server.call("report")["launches"].get("attention_kernel", 0)
    chat(server, [prompt], new_tokens=1)
    return server.call("report")["launches"].get("attention_kernel", 0) - before


def check(model, chunk, *arguments, before=None, encoder_layers=None, reference=None):
    arguments = *ENGINE, "--max-num-batched-tokens", chunk, *arguments
    with serve(model, *arguments, PYTHONPROFILEIMPORTTIME=1) as server:
        if before:
            server.call(before)
        answers = chat(server, PROMPTS)
        # The last whole block that it shares ends inside the image.
        answers += chat(server, [[*PROMPTS[3][:2], letters(30, 7)]])
        hits = server.metric("prefix_cache_hits_total")
        # The second time, vLLM has the encoder's output already.
        first, second = (launches_for(server, [letters(4, n), picture(16, 24)]) for n in (8, 9))
        report = server.call("report")
        imports = server.log  # with those that failed, as FlashAttention's does without a GPU
    assert "mm_encoder_attention" in imports
    assert "vllm.vllm_flash_attn" not in imports
    assert_scores_equal(model, answers, **(reference or {}))
    # Those graphs hold only our attention, and hide its launches.
    assert report["prompt_graphs"] == "MixedGraphs" or second > 0
    assert encoder_layers is None or first - second == encoder_layers
    assert report["compiled_modules"] == []
    assert report["fused"]
    assert ("whole step" in report["graphs"]) == ("-pp" not in arguments)  # It has no fast step.
    assert not [name for name in report["compiles"] if "ops.attention" in name]
    return answers, hits


def build_qwen3_vl(folder, deepstack):
    text = TINY | rope(6, 5, 5)
    return seeded_vision.build_qwen(folder, "qwen3_vl", text, deepstack_visual_indexes=deepstack)


def test_qwen3_vl(tmp_path):
    model = build_qwen3_vl(tmp_path, deepstack=[0, 1])
    _, hits = check(model, 48, before="hide_images_as_a_graph_does", encoder_layers=3)
    assert hits > 0


def test_qwen3_5(tmp_path):
    check(seeded_vision.build_qwen(tmp_path, "qwen3_5", QWEN3_5 | rope(2, 1, 1)), 100)


def test_gemma3_sees_each_image_in_both_directions(tmp_path):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    text = TINY | {"num_hidden_layers": 3, "layer_types": layers, "sliding_window": 40}
    model = seeded_vision.build_gemma3(tmp_path, text | {"query_pre_attn_scalar": 32})
    answers, hits = check(model, 96, "--disable-hybrid-kv-cache-manager", encoder_layers=1)
    assert hits > 0
    with pytest.raises(AssertionError, match="not close"):
        assert_scores_equal(model, answers, causal=True)


def test_gemma4_does_in_its_sliding_layers_with_images_longer_than_the_window(tmp_path):
    text = GEMMA4 | SHARED_LAYERS | {"use_bidirectional_attention": "vision"}
    model = seeded_vision.build_gemma4(tmp_path, text)
    answers, _ = check(model, 160, encoder_layers=1)
    with pytest.raises(AssertionError, match="not close"):
        assert_scores_equal(model, answers, causal=True)


def test_gemma4_without_an_encoder_does_too(tmp_path):
    text = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    del text["vocab_size_per_layer_input"]
    model = seeded_vision.build_gemma4_unified(tmp_path, text)
    answers, _ = check(model, 160, reference={"generation_masks": True})
    with pytest.raises(AssertionError, match="not close"):
        assert_scores_equal(model, answers, causal=True)
