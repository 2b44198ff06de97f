"""Vision-language models give Transformers' fp32 log-probabilities after images."""

import pytest
import safetensors.torch
from vllm import EngineArgs

from tests.e2e import seeded_vision
from tests.e2e.catalogue import PLAIN_ROPE
from tests.e2e.seeded import TINY
from tests.e2e.seeded_vision import assert_scores_equal, chat, letters, picture
from tests.e2e.server import serve
from tests.e2e.test_gemma4 import GEMMA4, SHARED_LAYERS
from tests.e2e.test_hybrid import QWEN3_5
from tests.e2e.test_mismatches import change
from vllm_plugin.errors import UnsupportedError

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


def check_one_image(model, *arguments):
    with serve(model, *ENGINE, "--max-num-batched-tokens", 48, *arguments) as server:
        assert_scores_equal(model, chat(server, PROMPTS[1:2]))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
UNCUT = "--no-enable-chunked-prefill", "--no-enable-prefix-caching", "--max-model-len", 48


@pytest.mark.parametrize(
    ("model_type", "text", "settings", "arguments"),
    [
        pytest.param("qwen3_5", QWEN3_5, {}, [], id="no sections"),
        pytest.param("qwen3_vl", TINY, {"mrope_section": [6, 5, 5]}, [], id="only sections"),
        pytest.param(
            "qwen3_vl", TINY, rope(6, 5, 5)["rope_parameters"] | YARN,
            ["--video-pruning-rate", 0.5, *UNCUT], id="YaRN with a longer table",
        ),
    ],
)  # fmt: skip
def test_mrope_is_transformers(tmp_path, model_type, text, settings, arguments):
    text = text | {"rope_parameters": PLAIN_ROPE | settings}
    tower = {"deepstack_visual_indexes": [0]} if model_type == "qwen3_vl" else {}
    check_one_image(seeded_vision.build_qwen(tmp_path, model_type, text, **tower), *arguments)


def test_mrope_with_scaling_that_vllm_lacks_is_refused(tmp_path):
    text = TINY | {"rope_parameters": PLAIN_ROPE | {"rope_type": "linear", "factor": 2.0}}
    model = seeded_vision.build_qwen(tmp_path, "qwen3_vl", text, deepstack_visual_indexes=[])
    with pytest.raises(UnsupportedError, match="M-RoPE with linear rotary scaling"):
        EngineArgs(str(model)).create_engine_config()


@pytest.mark.parametrize(
    ("is_published", "width"), [(False, 48), (True, 64)], ids=["as saved", "as published"]
)
def test_qwen3_vls_experts_in_both_layouts(tmp_path, is_published, width):
    """A width of 48 makes gate and up square. Transformers also saves no `norm_topk_prob`."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    text = TINY | rope(6, 5, 5) | experts
    model = seeded_vision.build_qwen(tmp_path, "qwen3_vl_moe", text, deepstack_visual_indexes=[0])
    if is_published:
        weights = safetensors.torch.load_file(model / "model.safetensors")
        change(model, add={n: w.mT.contiguous() for n, w in weights.items() if ".experts." in n})
    check_one_image(model)


@pytest.mark.parametrize("flag", ["--long-prefill-token-threshold", "--max-num-scheduled-tokens"])
def test_a_limit_under_which_an_image_would_wait_for_ever_is_lifted(tmp_path, flag):
    model = seeded_vision.build_gemma3(tmp_path, TINY)
    with serve(model, *ENGINE, "--max-num-batched-tokens", 48, flag, 16) as server:
        assert_scores_equal(model, chat(server, PROMPTS[1:3]))
        assert f"these do nothing: {flag}" in server.log
    limit = {flag[2:].replace("-", "_"): 16}
    config = EngineArgs(str(model), language_model_only=True, **limit).create_engine_config()
    assert limit.items() <= vars(config.scheduler_config).items()


def test_a_step_must_hold_gemma3s_image_with_its_marks(tmp_path):
    model = str(seeded_vision.build_gemma3(tmp_path, TINY))
    with pytest.raises(UnsupportedError, match="Pass --max-num-batched-tokens 40 or more"):
        EngineArgs(model, max_num_batched_tokens=39, max_num_seqs=4).create_engine_config()
    with serve(model, *ENGINE, "--max-num-batched-tokens", 40) as server:
        assert_scores_equal(model, chat(server, PROMPTS[1:2]))


@pytest.mark.parametrize("off", ["enable_chunked_prefill", "enable_prefix_caching"])
def test_pruning_is_refused_where_a_video_may_be_cut(tmp_path, off):
    model = build_qwen3_vl(tmp_path, deepstack=[])
    with pytest.raises(UnsupportedError, match="--video-pruning-rate with chunked prefill"):
        EngineArgs(str(model), video_pruning_rate=0.5, **{off: False}).create_engine_config()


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
