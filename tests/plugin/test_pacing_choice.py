"""Which engines pace their prompts, and with which steps, on a GPU that is not there."""

import logging

import pytest
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_plugin.compat.scheduler import PacedScheduler
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger
from vllm_plugin.serve_arguments import engine_arguments, engine_config, parse_serve_line

pytestmark = pytest.mark.xdist_group("pacing")

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
HEADS = {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_8B = HEADS | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
QWEN3_8B |= {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
SMALL = QWEN3_8B | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 16}
MOE = QWEN3_8B | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
MOE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 4096}
INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
INT4["quantization_config"] |= {"sym": True, "desc_act": False}
GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 24}
GPT_OSS |= {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
DELTA_NET = QWEN3_8B | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
MAMBA2 = {"model_type": "falcon_h1", "architectures": ["FalconH1ForCausalLM"]}
MLA = {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"]}
MLA |= {"num_experts_per_tok": 16}


class OwnScheduler(AsyncScheduler):
    pass


@pytest.fixture
def lines(monkeypatch):
    logged = []
    monkeypatch.setattr(logger, "info_once", lambda text, *values: logged.append(text % values))
    return logged


@pytest.fixture
def configure(tmp_path, monkeypatch):
    platform = type(current_platform)
    monkeypatch.setattr(platform, "support_static_graph_mode", lambda *_: True)

    def configure(model=QWEN3_8B, card=H200, line=None, **settings):
        monkeypatch.setattr(platform, "get_device_name", lambda *_: card)
        AutoConfig.for_model(**model, dtype="bfloat16").save_pretrained(tmp_path)
        if line is not None:
            return engine_config(engine_arguments(parse_serve_line([str(tmp_path), *line.split()])))
        arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True, **settings)
        return arguments.create_engine_config()

    return configure


def is_paced(config):
    return issubclass(config.scheduler_config.get_scheduler_cls(), PacedScheduler)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 384),
        ({"card": H100}, 512),
        ({"quantization": "fp8"}, 384),
        ({"model": SMALL}, 1408),
        ({"model": MOE}, 1152),
        ({"additional_config": {"pacing": {"drain_steps": 2}}}, 384),
        ({"additional_config": {"pacing": {"step_tokens": 200}}, "card": "Another chip"}, 200),
        pytest.param({"model": GPT_OSS}, 768, marks=pytest.mark.slow),
        pytest.param({"model": DELTA_NET}, 384, marks=pytest.mark.slow),
    ],
)
def test_the_step_follows_the_model_and_the_card(configure, lines, settings, tokens):
    config = configure(**settings)
    assert is_paced(config)
    assert config.additional_config["pacing"]["step_tokens"] == tokens
    assert f"Prompts are paced: they join decodes in steps of {tokens} tokens" in lines


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 2048),
        ({"quantization": "fp8"}, 4096),
        ({"model": SMALL | {"hidden_size": 1024, "intermediate_size": 3072}}, 8192),
        ({"model": SMALL, "max_num_batched_tokens": 3000}, 3000),
        ({"model": SMALL, "card": "Another chip"}, 4096),
        ({"model": SMALL, "runner": "pooling"}, 2048),
        ({"model": SMALL | INT4}, 2048),
        ({"model": SMALL, "compilation_config": {"max_cudagraph_capture_size": 128}}, 128),
        pytest.param({"model": MLA | {"hidden_size": 256}}, 2048, marks=pytest.mark.slow),
    ],
)
def test_graphs_go_on_until_a_layer_outlasts_its_launches(configure, settings, tokens):
    config = configure(**{"max_num_batched_tokens": 16_384} | settings)
    assert config.compilation_config.prefill_cudagraph_capture_token_sizes[-1] == tokens


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"additional_config": {"pacing": False}}, "--additional-config"),
        ({"max_num_batched_tokens": 2048}, "--max-num-batched-tokens"),  # which is the default
        ({"max_num_scheduled_tokens": 512}, "--max-num-scheduled-tokens"),
        ({"long_prefill_token_threshold": 512}, "--long-prefill-token-threshold"),
        ({"scheduler_cls": OwnScheduler}, "another scheduler"),
        ({"card": "Another chip"}, "not known (Another chip)"),
        ({"enforce_eager": True}, "not one graph"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "not one graph"),
        ({"compilation_config": {"max_cudagraph_capture_size": 128}}, "no graph holds"),
        ({"enable_chunked_prefill": False}, "chunked prefill"),
        ({"runner": "pooling"}, "without decode steps"),
        ({"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}, "pipeline"),
        ({"model": MOE, "data_parallel_size": 2}, "data-parallel experts"),
        ({"model": MOE | {"num_experts": 128}}, "no graph holds"),
        ({"model": QWEN3_8B | INT4}, "speed is not known"),
        ({"dtype": "float32"}, "speed is not known"),
        pytest.param({"model": MAMBA2}, "not one graph", marks=pytest.mark.slow),
        pytest.param({"model": MLA}, "not one graph", marks=pytest.mark.slow),
    ],
)
def test_a_line_says_why_prompts_are_not_paced(configure, lines, settings, cause):
    assert not is_paced(configure(**settings))
    (line,) = (line for line in lines if line.startswith("Prompts are not paced"))
    assert cause in line


def test_a_users_budget_and_scheduler_win_on_the_command_line(configure):
    assert is_paced(configure(line=""))
    assert not is_paced(configure(line="--max-num-batched-tokens 2048"))
    own = f"--scheduler-cls {__name__}.OwnScheduler --additional-config.pacing.step_tokens 64"
    assert configure(line=own).scheduler_config.get_scheduler_cls() is OwnScheduler


@pytest.mark.parametrize("is_async", [False, True])
def test_async_scheduling_stays_as_it_was_asked_for(configure, is_async):
    scheduler = configure(async_scheduling=is_async).scheduler_config.get_scheduler_cls()
    assert issubclass(scheduler, PacedScheduler)
    assert issubclass(scheduler, AsyncScheduler) == is_async


def test_the_users_own_options_are_not_written_to(configure):
    assert is_paced(configure(additional_config=(options := {"fuse_layers": True})))
    assert options == {"fuse_layers": True}


@pytest.mark.parametrize("value", [384, {"tokens": 384}, {"step_tokens": 0}, {"drain_steps": 1.5}])
def test_a_wrong_setting_is_refused_even_where_nothing_is_paced(configure, value):
    with pytest.raises(UnsupportedError, match=r"pacing.* in --additional-config is .*\. Give "):
        configure(card="Another chip", additional_config={"pacing": value})


def test_vllm_warns_only_of_other_schedulers(configure, monkeypatch):
    scheduler, warned = configure().scheduler_config, []
    vllms = logging.getLogger("vllm.config.scheduler")
    monkeypatch.setattr(vllms, "warning_once", vllms.warning)
    monkeypatch.setattr(vllms, "callHandlers", warned.append)
    scheduler.get_scheduler_cls()
    scheduler.scheduler_cls = Scheduler
    scheduler.get_scheduler_cls()
    assert [record.args for record in warned] == [(Scheduler,)]
