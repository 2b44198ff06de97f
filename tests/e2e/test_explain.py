"""`vllm-plugin explain` says what a real start does."""

import json
import re
import shutil

import pytest
from transformers import AutoConfig

from tests.e2e import forked
from tests.e2e.architectures import ARCHITECTURES, _tiers, build, prepare_child
from tests.e2e.explained import as_logged, command, explained
from tests.e2e.quantised import settings_of
from tests.e2e.seeded import TINY, build_model
from tests.e2e.seeded_vision import build_gemma3
from tests.e2e.server import serve
from tests.e2e.tiers import recorded
from tests.support import ROOT
from vllm_plugin.compat.releases import SUPPORTED, is_older_than
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.explanation import Explanation

slow = pytest.mark.slow
PAGE = ROOT / "docs" / "explain.md"
QWEN3, BF16 = "Qwen3ForCausalLM", {"dtype": "bfloat16"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}


def only_the_config(model):
    folder = model.with_name(f"{model.name}-config")
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    return folder


def save_config(folder, model_type="qwen3", architecture=QWEN3, **settings):
    config = AutoConfig.for_model(model_type, architectures=[architecture], **BF16 | settings)
    config.save_pretrained(folder)
    return folder


def as_flags(settings):
    """The command line for what `forked.engine` starts."""
    for name, value in (forked._USUAL | settings).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else value)


def causes(obstacles):
    return [obstacle["cause"] for obstacle in obstacles]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (QWEN3, {"additional_config": {"fuse_layers": False}, "enable_prompt_embeds": True}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (QWEN3, {"attention_backend": "FLASHINFER", "linear_backend": "deep_gemm"}),
                (QWEN3, {"enable_lora": True, **BF16}),
                (QWEN3, {"speculative_config": NGRAM}),
                (QWEN3, {"quantization": "fp8_per_channel", **BF16}),
                (QWEN3, {"logprobs_mode": "processed_logprobs"}),
                (QWEN3, {"use_fp64_gumbel": True}),
                (QWEN3, {"cudagraph_metrics": True}),
                (QWEN3, {"optimization_level": 1}),
                ("DeepseekV3ForCausalLM", {"dtype": "float16", "moe_backend": "deep_gemm"}),
                ("Qwen3_5ForCausalLM", {"gdn_prefill_backend": "flashinfer"}),
                ("Qwen3_5ForCausalLM", {"speculative_config": NGRAM}),
                ("Mamba2ForCausalLM", {"mamba_backend": "flashinfer", **BF16}),
            ]
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_the_tiers_are_those_of_a_real_start(tmp_path, architecture, settings):
    model = build(architecture, tmp_path / "model")
    report = explained(only_the_config(model), *as_flags(settings))
    with forked.engine(model, before=prepare_child, **settings) as call:
        assert as_logged(report) == call(_tiers)
    assert report["starts"] is True


@slow
@pytest.mark.parametrize(
    ("architecture", "config", "settings", "variables"),
    [
        (QWEN3, {}, {"use_replayssm": True, "block_size": 8, "quantization": "mxfp8"}, {}),
        (QWEN3, {"head_dim": 1024}, {}, {}),
        (QWEN3, {}, {"hf_overrides": {"quantization_config": settings_of("awq")}, **BF16}, {}),
        ("OPTForCausalLM", {}, {}, {"VLLM_BATCH_INVARIANT": "1"}),
        ("GPT2LMHeadModel", {}, {"max_model_len": 4096}, {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}),
    ],
    ids=["flags", "attention", "quantised shapes", "unfused layers", "positions"],
)
def test_the_refusals_are_those_of_a_real_start(
    tmp_path, architecture, config, settings, variables
):
    model = only_the_config(build(architecture, tmp_path / "model", **config))
    report = explained(model, *as_flags(settings), **variables)
    with (
        pytest.raises(UnsupportedError) as refusal,
        forked.engine(model, variables, prepare_child, load_format="dummy", **settings),
    ):
        pass
    assert report["starts"] is False
    message = str(refusal.value)
    assert len(report["refusals"]) == max(message.count("\n  - "), 1)
    for each in report["refusals"]:
        assert f"{each['cause']}. {each['remedy']}" in message


def logged(log, start):
    found = re.search(rf"{start}.*because of (.*)", log)
    return found[1] if found else True


@slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        (QWEN3, "-pp 2"),
        ("Qwen3MoeForCausalLM", "-tp 2 --enable-expert-parallel"),
        ("Qwen3MoeForCausalLM", "-dp 2 -asc 1 --all2all-backend deepep_low_latency"),
        ("Gemma3ForConditionalGeneration", "--mm-encoder-attn-backend FLASH_ATTN"),
    ],
)
def test_the_tiers_are_those_that_a_server_logs(tmp_path, architecture, flags):
    words = [*flags.split(), "--dtype", "float32", "--max-model-len", 128, "--max-num-seqs", 4]
    if architecture.endswith("CausalLM"):
        model, words = build(architecture, tmp_path / "model"), [*words, "--skip-tokenizer-init"]
    else:
        model = build_gemma3(tmp_path / "model", TINY)
    report = explained(model, *words)
    with serve(model, *words) as server:
        log = server.log
    real = {"fused": logged(log, "The layers run on"), "fast_step": logged(log, "Steps take")}
    assert as_logged(report) == real
    assert ("layers are fused" in log) == (real["fused"] is True)
    warned = re.findall("not those that these pick: (.*)", log)
    assert {each["flag"] for each in report["ignored"]} == set(warned)


@slow
@pytest.mark.interpreter
@pytest.mark.skipif(is_older_than(SUPPORTED[-1]), reason="the record is of the newest release")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_is_explained_as_it_was_served(tmp_path, architecture):
    model = only_the_config(build(architecture, tmp_path / "model"))
    report, served = explained(model, *as_flags({})), recorded()[architecture]
    served.pop("differs", None)
    if "refused" in served:
        assert report["refusals"][0]["cause"].startswith(served["refused"])
    else:
        assert as_logged(report) == served


def test_the_command_takes_a_servers_line_and_answers_for_a_gpu_without_one(tmp_path):
    model = save_config(tmp_path / "model", **TINY)
    (tmp_path / "serve.yaml").write_text(
        f"model: {model}\nport: 9000\nuse-replayssm: true\ngpu-memory-utilization: 0.9\n"
        "reasoning-parser: qwen3\nkernel-config:\n  moe_backend: deep_gemm\n"
    )
    words = ["--config", tmp_path / "serve.yaml", "--format", "json", "--block_size=8"]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    words += ["--attention-config.flash_attn_version", 3]
    done = command("vllm", "serve", *words, VLLM_TRITON_TARGET="cuda", VLLM_LOGGING_LEVEL="INFO")
    report = json.loads(done.stdout)
    assert (done.returncode, report["starts"], report["device"]) == (1, False, "gpu")
    assert report["refusals"] == [
        {"cause": "--use-replayssm", "remedy": "Drop the flag"},
        {"cause": "--block-size 8", "remedy": "Pass a multiple of 16"},
    ]
    assert [each["flag"] for each in report["ignored"]] == [
        "--kernel-config.moe_backend deep_gemm",
        "flash_attn_version in --attention-config",
    ]


@slow
def test_the_documented_example_is_what_the_command_prints(tmp_path):
    page = PAGE.read_text()
    line, printed = re.search(
        r"```console\n\$ vllm-plugin explain (.*?)\n(.*?)```", page, re.S
    ).groups()
    name, *flags = line.split()
    model = save_config(tmp_path)
    done = command("--model", model, *flags, VLLM_TRITON_TARGET=None)
    assert (done.returncode, done.stdout.replace(str(model), name)) == (0, printed)


@slow
def test_what_only_a_gpu_changes(tmp_path):
    mamba = only_the_config(build("Mamba2ForCausalLM", tmp_path / "mamba"))
    words = mamba, "--dtype", "float32", "--gpu-memory-utilization", 0.5
    on_gpu, on_cpu = explained(*words, for_gpu=True), explained(*words, for_gpu=False)
    assert causes(on_gpu["refusals"]) == ["Mamba2ForCausalLM in float32 on a GPU"]
    assert (on_gpu["ignored"], on_cpu["starts"], len(on_cpu["ignored"])) == ([], True, 1)
    model = save_config(tmp_path / "model", **TINY)
    lines = "-O2", "-O1", "-O0", "--enforce-eager"
    steps = [explained(model, flag, for_gpu=True)["steps"]["name"] for flag in lines]
    assert steps == ["fast", "vllm", "eager", "eager"]


@slow
def test_pacing_is_given_for_each_card_where_the_card_decides(tmp_path):
    """The sizes are Qwen3-8B's, and so are those in docs/pacing.md."""
    sizes = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
    model = save_config(tmp_path, **sizes)

    def pacing(*flags):
        return [tuple(each.values()) for each in explained(model, *flags, for_gpu=True)["pacing"]]

    assert pacing() == [
        ("NVIDIA H100 80GB HBM3", 512, None),
        ("NVIDIA H200", 384, None),
        (None, None, "a device whose speeds are not known"),
    ]
    assert pacing("--max-num-batched-tokens", 4096) == [(None, None, "--max-num-batched-tokens")]
    assert pacing("--additional-config", '{"pacing": {"step_tokens": 64}}') == [(None, 64, None)]


@slow
def test_whole_experts_on_each_rank_are_not_taken_for_cut_ones(tmp_path):
    quantised = {"quantization_config": settings_of("fp8 in blocks"), "num_hidden_layers": 2}
    model = save_config(tmp_path, "qwen3_moe", "Qwen3MoeForCausalLM", **quantised)
    assert "192 inputs on each rank" in causes(explained(model, "-tp", 4)["refusals"])[0]
    assert explained(model, "-tp", 4, "--enable-expert-parallel")["starts"] is True


@slow
@pytest.mark.parametrize(
    ("flags", "objection"),
    [
        ("-tp 3", "must be divisible by tensor parallel size"),
        ("--max-model-len 100000", "greater than the derived max_model_len"),
        ("--max-num-seqs 0", "max_num_seqs"),
        ("--load-format safetensor", "safetensor"),
        ("--enable-auto-tool-choice --tool-call-parser hermis", "invalid tool call parser"),
        ("--reasoning-parser qwen33", "invalid reasoning parser"),
    ],
)
def test_vllms_own_objections_are_refusals(tmp_path, flags, objection):
    report = explained(save_config(tmp_path, **TINY), *flags.split())
    assert report["starts"] is False
    assert re.search(f"^vLLM: .*{objection}", "\n".join(causes(report["refusals"])), re.M)


@slow
def test_a_config_that_cannot_be_read_is_no_refusal(tmp_path):
    done = command(tmp_path)
    assert done.returncode == 2
    assert re.search(r"Starts +unknown\nNot checked +the config: ", done.stdout)


@slow
@pytest.mark.interpreter
def test_a_pooling_model_and_a_longer_rotary_table(tmp_path):
    model = only_the_config(build_model(tmp_path / "model", "qwen3", **TINY))
    pooling = explained(model, "--runner", "pooling")
    assert (causes(pooling["layers"]["limits"]), pooling["steps"]["name"]) == (["pooling"], "none")
    longer = explained(model, "--max-model-len", 4096, VLLM_ALLOW_LONG_MAX_MODEL_LEN="1")
    assert (longer["starts"], longer["layers"]["name"]) == (True, "fused")


def test_every_field_is_documented():
    page = PAGE.read_text()
    assert [name for name in vars(Explanation("", "")) if f"`{name}`" not in page] == []
