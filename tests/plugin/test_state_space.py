"""What is refused or patched for Mamba2, Llama 4, Gemma 4 and gpt-oss."""

from types import SimpleNamespace

import pytest

from tests.e2e.tiny_configs import tiny_config
from tests.plugin.test_refusals import configure
from vllm_plugin.compat import state_space
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow

MAMBA2 = "Mamba2ForCausalLM", "mamba2"
FALCON = "FalconH1ForCausalLM", "falcon_h1"
LLAMA4 = "Llama4ForCausalLM", "llama4_text"
GPT_OSS = "GptOssForCausalLM", "gpt_oss"
GEMMA3 = "Gemma3ForCausalLM", "gemma3_text"
GEMMA4 = "Gemma4ForCausalLM", "gemma4_text"
QWEN3_5 = "Qwen3_5ForCausalLM", "qwen3_5_text"
TWO_RANKS, THEIR_CODE = {"tensor_parallel_size": 2}, {"model_impl": "transformers"}
ALL_FULL = {"layer_types": ["full_attention"] * 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
NGRAM = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
newest = pytest.mark.skipif(is_older_than("0.36.0"), reason="new in vLLM 0.36")


def sharing(layers):
    kinds = ["sliding_attention", "full_attention"] * 4
    return {"num_hidden_layers": 8, "layer_types": kinds, "num_kv_shared_layers": layers}


@pytest.mark.parametrize(
    ("model", "config", "arguments", "message"),
    [
        (MAMBA2, {"time_step_limit": (0.0, 0.1)}, {}, "time_step_limit"),
        (MAMBA2, {"hidden_act": "gelu"}, {}, "Mamba2 layers with the activation gelu"),
        (FALCON, {}, {"enable_lora": True}, "--enable-lora with .* state-space"),
        (MAMBA2, {}, {"speculative_config": NGRAM}, "speculation with Mamba2"),
        (MAMBA2, {}, {"quantization": "fp8_per_tensor"}, "quantised weights in Mamba2"),
        (MAMBA2, {}, {"data_parallel_size": 2}, "--data-parallel-size with Mamba2"),
        (FALCON, {}, {"pipeline_parallel_size": 2}, "--pipeline-parallel-size with Falcon"),
        pytest.param(MAMBA2, {}, {"mamba_ssm_cache_dtype": "int8"}, "dtype int8", marks=newest),
        (FALCON, {"mamba_rms_norm": True}, {}, "mamba_norm_before_gate"),
        (LLAMA4, {"attention_chunk_size": 48}, {"block_size": 32}, "chunks of 48.*--block-size 16"),
        (LLAMA4, ALL_FULL, {}, "layer_types that do not follow no_rope_layers"),
        (LLAMA4, {}, THEIR_CODE, "Llama 4's experts on Transformers' code. Drop --model-impl"),
        (FALCON, {}, THEIR_CODE, "recurrent layers on Transformers' code"),
        (GEMMA4, {}, THEIR_CODE, "experts with hidden_activation gelu_pytorch_tanh on"),
        (("DogeForCausalLM", "doge"), {}, {}, "attention masks on Transformers' code. Serve"),
        (("BeamForCausalLM", "beam"), {"swiglu_limit": 7.0}, THEIR_CODE, "a swiglu_limit on"),
        (FALCON, {"mamba_n_groups": 1, "mamba_conv_bias": False}, TWO_RANKS, "these biases"),
        (MAMBA2, {"n_groups": 1, "use_bias": True}, TWO_RANKS, "these biases"),
        (QWEN3_5, {"linear_num_key_heads": 3}, TWO_RANKS, "3 key heads on 2 ranks"),
        (QWEN3_5, {}, {"disable_hybrid_kv_cache_manager": True}, "manager with recurrent layers"),
        (GEMMA4, {"hidden_size_per_layer_input": 8}, {"enable_prompt_embeds": True}, "token ids"),
        (GEMMA4, sharing(4), {"pipeline_parallel_size": 2}, "layers which share a KV cache"),
        (GPT_OSS, {"swiglu_limit": 5.0}, {}, "swiglu_limit other than 7"),
        (GPT_OSS, ALL_FULL, {}, "layer_types other than sliding and full attention in turn"),
        (GPT_OSS, {"rope_parameters": YARN | {"attention_factor": 1.0}}, {}, "attention_factor"),
        (GEMMA3, {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention, which"),
        (GEMMA4, {"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention: all"),
        (GEMMA4, {"hidden_activation": "silu"}, {}, "hidden_activation silu in experts"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(tmp_path, model, config, arguments, message):
    with pytest.raises(UnsupportedError, match=message):
        configure(tmp_path, *model, tiny_config(model[1]) | config, **arguments)


def test_the_last_stage_may_hold_all_layers_that_share_a_cache(tmp_path):
    settings = tiny_config(GEMMA4[1]) | sharing(2)
    config = configure(tmp_path, *GEMMA4, settings, pipeline_parallel_size=2)
    assert config.parallel_config.pipeline_parallel_size == 2


def test_batch_invariance_with_recurrent_layers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(UnsupportedError, match="VLLM_BATCH_INVARIANT=1 with recurrent layers"):
        configure(tmp_path, *QWEN3_5, tiny_config(QWEN3_5[1]))


@pytest.mark.parametrize("model", [LLAMA4, GPT_OSS])
def test_layer_types_are_free_where_no_window_is_outgrown(tmp_path, model):
    configure(tmp_path, *model, tiny_config(model[1]) | ALL_FULL, max_model_len=16)


def test_llama_4s_images_are_refused(tmp_path):
    config = {"text_config": tiny_config("llama4_text")}
    with pytest.raises(UnsupportedError, match=r"Llama 4's images\. Pass --language-model-only"):
        configure(tmp_path, "Llama4ForConditionalGeneration", "llama4", config)


@pytest.mark.parametrize(("capability", "is_dropped"), [(90, True), (80, False)])
def test_the_scan_loses_its_pipelined_wgmma_configs_on_hopper(monkeypatch, capability, is_dropped):
    """The first assertion fails once vLLM drops them on our platform too."""
    from vllm.model_executor.layers.mamba.ops.ssd_chunk_scan import _chunk_scan_fwd_kernel as kernel

    def has_racy_configs():
        return any(
            each.num_stages > 1 and each.num_warps % 4 == 0 and each.kwargs["BLOCK_SIZE_M"] >= 64
            for each in kernel.configs
        )

    assert has_racy_configs()
    device = SimpleNamespace(is_device_capability=lambda asked: asked == capability)
    monkeypatch.setattr(state_space, "current_platform", device)
    monkeypatch.setattr(kernel, "configs", kernel.configs)
    state_space._drop_racy_scan_configs()
    assert kernel.configs
    assert has_racy_configs() != is_dropped
