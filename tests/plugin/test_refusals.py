"""What the plugin cannot do stops the engine's configuration, with the cause and the way out."""

import pytest
import torch
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.config import AttentionConfig, KVTransferConfig

from tests.e2e.seeded import TINY
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.refusals import refuse_unsupported

pytestmark = pytest.mark.xdist_group("refusals")


def configure(folder, architecture="Qwen3ForCausalLM", model_type="qwen3", config=(), **arguments):
    settings = {**TINY, "architectures": [architecture], "dtype": "bfloat16", **dict(config)}
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    arguments = EngineArgs(model=str(folder), skip_tokenizer_init=True, **arguments)
    return arguments.create_engine_config()


def test_a_plain_model_gets_our_worker_and_no_compiler(tmp_path):
    config = configure(tmp_path, attention_backend="CUSTOM", kv_cache_dtype="bfloat16")
    assert config.parallel_config.worker_cls.startswith("vllm_plugin.worker.")
    assert config.compilation_config.mode.name == "NONE"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.float64}, "dtype torch.float64. Pass --dtype bfloat16"),
        ({"quantization": "mxfp8"}, "mxfp8 quantisation. These work: FP8"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2. Pass --kv-cache-dtype auto"),
        ({"block_size": 8}, "--block-size 8. Pass a multiple of 16"),
        ({"offload_group_size": 2}, "--offload-group-size. Drop"),
        (
            {"speculative_config": {"method": "suffix", "num_speculative_tokens": 2}},
            "speculation by suffix. Pass one of ngram",
        ),
    ],
)
def test_a_flag(tmp_path, arguments, message):
    with pytest.raises(UnsupportedError, match=f"{message}.*VLLM_TRITON_TARGET=off"):
        configure(tmp_path, **arguments)


def connector(name, **settings):
    return {"kv_transfer_config": KVTransferConfig(name, kv_role="kv_both", **settings)}


OFFLOADING, ON_PREEMPTION = {"kv_offloading_size": 1}, {"store_trigger": "on_preemption"}
NIXL = connector("NixlConnector")


@pytest.mark.skipif(is_older_than("0.36.0"), reason="All of these flags are refused.")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (connector("MooncakeConnector"), "MooncakeConnector in .* or NixlConnector"),
        (connector("LMCacheConnectorV1"), "LMCacheConnectorV1, since no LMCache up to 0.5.7"),
        (OFFLOADING | {"kv_offloading_backend": "lmcache"}, "LMCacheMPConnector, since"),
        (NIXL | OFFLOADING, "--kv-offloading-size with NixlConnector"),
        (connector("NixlConnector", kv_connector_module_path="mine"), "kv_connector_module_path"),
        (connector("NixlConnector", kv_buffer_device="xpu"), "kv_buffer_device xpu"),
        (
            connector("OffloadingConnector", kv_connector_extra_config={"spec_name": "Tiering"}),
            "spec_name=Tiering",
        ),
        (
            connector("OffloadingConnector", kv_connector_extra_config=ON_PREEMPTION)
            | {"enable_sleep_mode": True},
            "store_trigger=on_preemption and --enable-sleep-mode",
        ),
        (NIXL | {"enable_sleep_mode": True}, "NixlConnector with --enable-sleep-mode"),
        (NIXL | {"enable_extensible_kv_cache": True}, "with --enable-extensible-kv-cache"),
        (OFFLOADING | {"pipeline_parallel_size": 2}, "OffloadingConnector with pipeline"),
        (OFFLOADING | {"runner": "pooling"}, "OffloadingConnector with a pooling model"),
    ],
)
def test_a_connector(tmp_path, arguments, message):
    with pytest.raises(UnsupportedError, match=message):
        configure(tmp_path, **arguments)


@pytest.mark.skipif(is_older_than("0.36.0"), reason="Every connector is refused.")
def test_checksums_of_transfers(tmp_path):
    with pytest.raises(UnsupportedError, match="enable_kv_checksum in"):
        configure(tmp_path, **connector("NixlConnector", enable_kv_checksum=True))


@pytest.mark.skipif(is_older_than("0.36.0"), reason="Every connector is refused.")
def test_a_connector_without_its_library(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_plugin.refusals.connectors.find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"Install vllm-triton-platform\[nixl\]"):
        configure(tmp_path, **NIXL)


@pytest.mark.skipif(is_older_than("0.36.0"), reason="The flag is refused.")
def test_offloaded_weights_that_would_be_moved_again(tmp_path):
    with pytest.raises(UnsupportedError, match="--cpu-offload-gb with quantised weights"):
        configure(tmp_path, cpu_offload_gb=1, quantization="fp8_per_tensor")
    model = tmp_path, "Qwen2MoeForCausalLM", "qwen2_moe"
    with pytest.raises(UnsupportedError, match=r"gated shared expert.*fuse_layers"):
        configure(*model, cpu_offload_gb=1)
    config = configure(*model, cpu_offload_gb=1, additional_config={"fuse_layers": False})
    assert config.offload_config.uva.cpu_offload_gb == 1


def test_the_fleets_flags_on_an_older_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_plugin.refusals.fleet.is_older_than", lambda release: True)
    with pytest.raises(UnsupportedError, match=r"(?s)offloading-size before.*sleep-mode before"):
        configure(tmp_path, enable_sleep_mode=True, **OFFLOADING)


def test_a_choice_of_kernels_that_no_flag_made(tmp_path):
    config = configure(tmp_path)
    config.attention_config = AttentionConfig(backend="FLASH_ATTN")
    config.kernel_config.moe_backend = "cutlass"
    with pytest.raises(UnsupportedError, match=r"(?s)backend FLASH_ATTN.*--moe-backend cutlass"):
        refuse_unsupported(config)


def test_batch_invariance(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(UnsupportedError, match=r"VLLM_BATCH_INVARIANT=1 with LoRA. Unset"):
        configure(tmp_path, enable_lora=True)


@pytest.mark.parametrize("code", ["auto", "transformers"])
def test_an_activation_that_vllms_experts_would_ignore(tmp_path, code):
    with pytest.raises(UnsupportedError, match="experts with hidden_act gelu"):
        configure(
            tmp_path, "MixtralForCausalLM", "mixtral", {"hidden_act": "gelu"}, model_impl=code
        )


def test_block_sparse_attention(tmp_path):
    with pytest.raises(UnsupportedError, match="block-sparse attention"):
        configure(tmp_path, config={"blocksparse_block_size": 64})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model_type", "message"),
    [
        ("DeepseekV32ForCausalLM", "deepseek_v32", "sparse MLA"),
        ("Lfm2ForCausalLM", "lfm2", "state-space"),
    ],
)
def test_an_architecture(tmp_path, architecture, model_type, message):
    config = {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    with pytest.raises(UnsupportedError, match=f"{message}.*{architecture}"):
        configure(tmp_path, architecture, model_type, config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data_parallel_size": 2}, "--enable-lora on experts over data-parallel ranks"),
        ({"tensor_parallel_size": 2, "fully_sharded_loras": True}, "--fully-sharded-loras on"),
    ],
)
def test_lora_on_experts(tmp_path, arguments, message):
    with pytest.raises(UnsupportedError, match=message):
        configure(tmp_path, "Qwen3MoeForCausalLM", "qwen3_moe", enable_lora=True, **arguments)


def test_dynamic_rotary_scaling_ends_with_its_table(tmp_path):
    config = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    assert configure(tmp_path, config=config).model_config.max_model_len == 512
    with pytest.raises(UnsupportedError, match=r"beyond 512 tokens.*Pass --max-model-len 512"):
        configure(tmp_path, config=config, max_model_len=513)


def test_a_setting_that_vllms_model_would_ignore(tmp_path):
    config = {"use_sliding_window": True, "max_window_layers": 1}
    assert configure(tmp_path, config=config).model_config.using_transformers_backend()
    with pytest.raises(UnsupportedError, match=r"window in only some layers.*Drop --model-impl"):
        configure(tmp_path, config=config, model_impl="vllm")


@pytest.mark.slow
def test_robertas_positions_begin_after_its_padding(tmp_path):
    model = tmp_path, "RobertaForSequenceClassification", "roberta", {"pad_token_id": 1}
    assert configure(*model).model_config.max_model_len == TINY["max_position_embeddings"] - 2
    with pytest.raises(UnsupportedError, match="510 positions"):
        configure(*model, max_model_len=511)
