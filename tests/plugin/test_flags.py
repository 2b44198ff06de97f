"""No flag of `vllm serve` is unaccounted for, and those that cannot work are refused by name."""

import copy
from collections import Counter

import pytest
from transformers import AutoConfig
from vllm import LLM
from vllm.config import AttentionConfig, CompilationConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models.config import GptOssForCausalLMConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.e2e.seeded import TINY
from tests.plugin import flags
from tests.support import ROOT
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import RefusedError, UnsupportedError
from vllm_plugin.log import logger
from vllm_plugin.refusals.flags import SWITCHES
from vllm_plugin.refusals.idle_flags import OF_WHAT_IS_REFUSED

pytestmark = pytest.mark.xdist_group("refusals")

EXAMPLES = flags.REFUSED | flags.PARTLY_REFUSED


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(parser, words):
    parsed = copy.deepcopy(parser.parse_args(words))  # vLLM would change the parser's defaults.
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


def small_model(folder, **changes):
    settings = {**TINY, "architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16", **changes}
    AutoConfig.for_model("qwen3_moe", **settings).save_pretrained(folder)
    return ["--model", str(folder), "--skip-tokenizer-init"]


def test_every_flag_is_classified_once(parser):
    lists = *OF_WHAT_IS_REFUSED, flags.IN_THE_WORKER, flags.NEVER_REACH_THE_PLUGIN
    examples = *flags.REFUSED, *flags.PARTLY_REFUSED, *flags.KERNEL_CHOICES
    classified = Counter([*examples, *" ".join(lists).split()])
    offered = [action.option_strings[0] for action in parser._actions if action.dest != "help"]
    assert len(offered) > 200
    assert SWITCHES.keys() == {f"--{flag}" for flag in flags.REFUSED} <= set(offered)
    assert [flag for flag in offered if classified[flag.removeprefix("--")] != 1] == []


@pytest.mark.parametrize(
    "flag",
    [pytest.param(flag, marks=[pytest.mark.slow] * flag.startswith("mm-")) for flag in EXAMPLES],
)
def test_a_flag_is_refused_by_name(tmp_path, parser, flag):
    words = small_model(tmp_path)
    if flag.startswith("mm-"):
        config = AutoConfig.for_model("llava", architectures=["LlavaForConditionalGeneration"])
        config.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=f"(?s)--{flag}.*VLLM_TRITON_TARGET=off"):
        configure(parser, [*words, f"--{flag}", *EXAMPLES[flag].split()])


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--additional-config.decode_backend latency_specialized", "decode_backend"),
        ("--load-format model_share", "--load-format model_share"),
        ("--kv-cache-dtype nvfp4_swa_fp8", "--kv-cache-dtype nvfp4"),
    ],
)
def test_another_way_to_ask_is_refused_too(tmp_path, parser, words, named):
    with pytest.raises(UnsupportedError, match=named):
        configure(parser, small_model(tmp_path) + words.split())


@pytest.mark.parametrize(
    ("config", "words", "named"),
    [
        (
            {},
            "--use-replayssm --enable-eplb --block-size 8 --moe-backend cutlass -cc.mode=3",
            ["torch.compile", "--use-replayssm", "--enable-eplb", "--block-size 8"],
        ),
        ({}, "--block-size 8 --kv-cache-dtype fp8_e5m2", ["--block-size 8", "fp8_e5m2"]),
        (
            {},
            "--quantization mxfp8 --offload-group-size 2 --block-size 8",
            ["mxfp8", "--offload-group-size", "--block-size 8"],
        ),
        (
            {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 16}},
            "--load-format tensorizer",
            ["group_size=16", "tensorizer"],
        ),
    ],
)
def test_one_message_has_every_refusal_once(tmp_path, parser, config, words, named):
    with pytest.raises(RefusedError) as refusal:
        configure(parser, small_model(tmp_path, **config) + words.split())
    lines = str(refusal.value).splitlines()[1:-1]
    assert len(lines) == len(named)
    assert [name for name in named if not any(name in line for line in lines)] == []


@pytest.mark.parametrize("compilation", [3, {"mode": 3}])
def test_llm_is_refused_a_compiler(tmp_path, compilation):
    small_model(tmp_path)
    with pytest.raises(UnsupportedError, match=r"torch\.compile"):
        LLM(str(tmp_path), skip_tokenizer_init=True, compilation_config=compilation)


@pytest.fixture
def said(monkeypatch):
    warnings = []
    monkeypatch.setattr(logger, "warning_once", lambda *words: warnings.append(words))
    return lambda phrase: [flags for text, *flags in warnings if phrase in text]


@pytest.fixture
def idle(said):
    return lambda: said("do nothing")


def kernel_settings(config):
    speculation = config.speculative_config
    return (
        *(config.attention_config, config.kernel_config, config.mamba_config),
        *(config.additional_config, config.parallel_config.all2all_backend),
        speculation and (speculation.attention_backend, speculation.moe_backend),
    )


def test_flags_that_pick_stocks_kernels_change_nothing_and_draw_one_warning(tmp_path, parser, said):
    plain, offered = small_model(tmp_path), parser._option_string_actions
    given = {f"--{flag}": value for flag, value in flags.KERNEL_CHOICES.items()}
    given = {flag: value for flag, value in given.items() if flag in offered}
    words = [word for pair in given.items() for word in pair if word]
    expected = kernel_settings(configure(parser, plain))
    assert kernel_settings(configure(parser, plain + words)) == expected
    [[named]] = said("its own kernels")
    given["--ir-op-priority"] = "vllm_c"
    assert set(named.split(", ")) == {" ".join(pair).strip() for pair in given.items()}
    assert said("do nothing") == []


def test_so_do_the_keys_that_pick_them(tmp_path, parser, said):
    plain = [*small_model(tmp_path), "-sc.method", "ngram", "-sc.num_speculative_tokens", "2"]
    keys = {
        "--attention-config.backend FLASH_ATTN",
        "--attention-config.mla_prefill_backend FLASHINFER",
        "--kernel-config.moe_backend marlin",
        "--kernel-config.enable_flashinfer_autotune true",
        "--additional-config.gdn_prefill_backend flashinfer",
    }
    expected = kernel_settings(configure(parser, plain))
    drafters = {"attention_backend FLASH_ATTN", "draft_lm_head_quantization fp8"}
    words = " ".join([*keys, *(f"-sc.{key}" for key in drafters)]).split()
    config = configure(parser, plain + words)
    assert kernel_settings(config) == expected
    assert config.speculative_config.draft_lm_head_quantization is None
    [[named]] = said("its own kernels")
    assert set(named.split(", ")) == keys | {f"--speculative-config.{key}" for key in drafters}


def test_naming_the_kernels_that_run_here_draws_no_warning(tmp_path, parser, said):
    words = "--attention-backend custom --moe-backend triton --mamba-backend triton "
    words += "--no-enable-flashinfer-autotune --kernel-config.enable_jit_warmup false"
    config = configure(parser, small_model(tmp_path) + words.split())
    assert not config.kernel_config.enable_jit_warmup
    assert said("") == []


def test_a_callers_config_keeps_its_choice_of_kernels(tmp_path):
    small_model(tmp_path)
    own = AttentionConfig(backend="FLASHINFER")
    arguments = AsyncEngineArgs(str(tmp_path), skip_tokenizer_init=True, attention_config=own)
    assert arguments.create_engine_config().attention_config.backend is None
    assert own.backend.name == "FLASHINFER"


def test_one_warning_names_the_flags_that_do_nothing(tmp_path, parser, idle):
    words = "--dbo-decode-token-threshold 8 --attention-config.flash_attn_version 3 "
    words += "-cc.pass_config.fuse_norm_quant=true -cc.custom_ops+=all --max-num-seqs 8"
    configure(parser, small_model(tmp_path) + words.split())
    [[named]] = idle()
    assert set(named.split(", ")) == {
        "--dbo-decode-token-threshold",
        "flash_attn_version in --attention-config",
        "pass_config in --compilation-config",
    }


def test_llm_warns_of_those_and_of_no_others(tmp_path, parser, idle, monkeypatch):
    def configure_only(engine_args, **_):
        engine_args.create_engine_config()
        raise InterruptedError

    configure(parser, small_model(tmp_path))
    monkeypatch.setattr("vllm.v1.engine.llm_engine.LLMEngine.from_engine_args", configure_only)
    for settings in {}, {"compilation_config": {"use_inductor_graph_partition": True}}:
        with pytest.raises(InterruptedError):
            LLM(str(tmp_path), skip_tokenizer_init=True, **settings)
    assert idle() == [["use_inductor_graph_partition in --compilation-config"]]


def test_every_refused_flag_is_documented():
    page = (ROOT / "docs" / "refused.md").read_text()
    assert [flag for flag in EXAMPLES | flags.KERNEL_CHOICES if f"`--{flag}" not in page] == []


@pytest.mark.skipif(is_older_than("0.35.0"), reason="it never asks the platform for graph sizes")
@pytest.mark.parametrize("given", [None, [1, 8]])
def test_gpt_oss_gets_the_graph_sizes_of_any_other_model(tmp_path, parser, given):
    sizes = {"prefill_cudagraph_capture_token_sizes": given}
    config = configure(parser, small_model(tmp_path))
    config.compilation_config = CompilationConfig(**sizes)
    GptOssForCausalLMConfig.verify_and_update_config(config)
    assert config.structured_outputs_config.reasoning_parser == "openai_gptoss"
    assert config.compilation_config.prefill_cudagraph_capture_token_sizes == given
    assert config.compilation_config.max_decode_cudagraph_capture_requests is None
