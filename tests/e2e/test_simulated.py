"""A device that is not CUDA, simulated: examples/simulated_target, on a machine without CUDA."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e import drafters, forked, simulated, variants
from tests.e2e.expected_tokens import assert_seeded_tokens
from tests.e2e.fleet import needs_vllm_0_36
from tests.e2e.hub import commit_of
from tests.e2e.random_schedule import ENGINE, add_tokenizer, make_schedule, play
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5, TWO_KEY_HEADS
from tests.e2e.test_reload import decode, reload_path, two_checkpoints
from tests.support import run_python

pytestmark = [pytest.mark.interpreter, pytest.mark.xdist_group("simulated")]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The start profiles the largest batch, which the interpreter is slow at.
SMALL = "--dtype", "float32", "--max-num-batched-tokens", 32, "--max-num-seqs", 2
PROMPTS = random_prompts([40, 7], TINY["vocab_size"])
HYBRID = "qwen3_5_moe_text", QWEN3_5 | EXPERTS | TWO_KEY_HEADS


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return simulated.vendors_machine(tmp_path_factory.mktemp("machine"))


def command(machine, *words):
    return run_python("-m", "vllm_plugin.cli", *words, check=False, **machine)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("torch.cuda.current_stream()", "called torch.cuda.current_stream"),
        ("import triton.language.extra.cuda", "No module named"),
        ("torch.ones(1, device='simulated').double()", "no float64"),
        ("torch.ones(2, device='simulated') + torch.ones(2)", "simulated:0 and cpu"),
    ],
)
@pytest.mark.slow
def test_the_machine_lacks_what_it_should(machine, code, error):
    script = f"import torch, torch_simulated; torch_simulated.plug_in(); {code}"
    assert error in run_python("-c", script, check=False, **machine).stderr


def test_its_target_is_short():
    files = (simulated.PACKAGE / "vllm_target_simulated").glob("*.py")
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) < 300


@pytest.mark.parametrize("on_torch", ["", pytest.param("all", marks=pytest.mark.slow)])
def test_smollm2_gives_transformers_greedy_tokens(machine, on_torch):
    chat, commit = (
        [{"role": "user", "content": "What is the capital of France?"}],
        commit_of(SMOLLM),
    )
    flags = "--revision", commit, *SMALL, "--max-model-len", 256
    with serve(SMOLLM, *flags, **machine, VLLM_TRITON_TORCH_OPS=on_torch) as server:
        reply = server.client.chat.completions.create(
            model="model", messages=chat, temperature=0, max_tokens=7
        )
        report, log = server.call("report"), server.log
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, revision=commit)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, revision=commit, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=7, do_sample=False)[0, -7:]
    assert reply.choices[0].message.content == tokenizer.decode(expected)
    assert "Paris" in reply.choices[0].message.content
    assert ": target simulated, " in log
    assert report["fused"]
    assert bool(report["launches"]) != bool(on_torch)
    assert bool(re.search("torch references.*: .*paged_attention", log)) == bool(on_torch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "flags", "variables"),
    [
        pytest.param("qwen3", TINY, ["-tp", 2], {}, id="two ranks"),
        pytest.param("qwen3", TINY, ["-pp", 2], {}, id="two stages"),
        pytest.param("cohere", TINY, [], {}, id="a norm under torch.compile"),
        pytest.param(*HYBRID, ["-tp", 2, "-ep"], {"SIMULATED_FEATURES": "graphs"}, id="graphs"),
        pytest.param(*HYBRID, ["-tp", 2], {"VLLM_TRITON_TORCH_OPS": "all"}, id="torch"),
        pytest.param(
            *HYBRID,
            [],
            {"VLLM_TRITON_TORCH_OPS": "all,-paged_attention,-fused_experts"},
            id="mixed",
        ),
    ],
)
def test_tiny_models_equal_transformers(machine, tmp_path, model_type, settings, flags, variables):
    model = build_model(tmp_path, model_type, **settings)
    flags = *SMALL, "--skip-tokenizer-init", "--gpu-memory-utilization", 0.1, *flags
    with serve(model, *flags, **machine | variables) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS, 4))


def replayed_sizes(llm):
    return forked.runner(llm).fast_step.graphs.sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "build"),
    [
        ("", None),
        ("graphs", None),
        ("graphs,pinned_views", drafters.build_eagle3),
        ("graphs,pinned_views", drafters.build_qwen3_5),
        ("graphs,pinned_views", drafters.build_draft_model),
    ],
)
def test_a_random_schedule_gets_the_tokens_of_its_seeds(machine, tmp_path, features, build):
    """With graphs it starts as a GPU does, after which no kernel may have a new variant."""
    settings = ENGINE | {"before": variants.start_as_on_a_gpu if features else None}
    if build is None:
        model = build_model(tmp_path, "qwen3", **drafters.SMALL)
    else:
        model, speculation = build(tmp_path)
        settings["speculative_config"] = speculation | {"num_speculative_tokens": 2}
        settings["num_gpu_blocks_override"] = 32
    add_tokenizer(model, drafters.VOCABULARY)
    with simulated.engine(machine | {"SIMULATED_FEATURES": features}, model, **settings) as call:
        without = drafters.REJECTED if build else ()
        requests, counts = call(play, make_schedule(drafters.VOCABULARY, 24, without))
        assert bool(call(replayed_sizes)) == bool(features)
        late = call(variants.compiled)
    transformers = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert assert_seeded_tokens(transformers, requests) > 150
    assert counts["fast"] - counts["mixed"] > 15
    assert bool(counts["mixed"]) == (build is None)
    assert not late, "\n".join(late)


def layer_weights_on_the_device(llm):
    weights = forked.runner(llm).get_model().named_parameters()
    on_host = torch.ops.simulated.on_host
    return [name for name, each in weights if ".layers." in name and not on_host(each).is_pinned()]


@pytest.mark.slow
@needs_vllm_0_36
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_offloaded_weights_stay_on_the_host_through_a_reload(machine, tmp_path, model_type):
    (old, _), (new, _) = two_checkpoints(tmp_path, model_type, None)
    variables = machine | {"SIMULATED_FEATURES": "graphs,pinned_views"}
    with simulated.engine(variables, old, cpu_offload_gb=1) as call:
        assert call(forked.is_fused)
        for model in old, new:
            completions, fast_steps = call(decode)
            assert_equal_in_fp32(model, completions)
            assert fast_steps > 0
            assert call(layer_weights_on_the_device) == []
            call(reload_path, new)


@pytest.mark.slow
def test_doctor_tries_the_device(machine):
    done = command(machine | {"SIMULATED_FEATURES": "graphs"}, "doctor")
    assert done.returncode == 0, done.stdout
    assert "simulated:0, simulated, collectives by simccl, graphs, no pinned views" in done.stdout


@pytest.mark.slow
def test_it_passes_conformance(machine):
    done = command(machine, "conformance")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


@pytest.mark.slow
def test_explain_answers_for_it(machine, tmp_path):
    model = build_model(tmp_path, "qwen3", **TINY)
    variables = machine | {"VLLM_TRITON_TORCH_OPS": "sample, RMS_norm"}
    found = json.loads(command(variables, "explain", "--format", "json", model).stdout)
    assert (found["starts"], found["device"]) == (True, "simulated")
    assert found["torch_ops"] == ["rms_norm", "sample"]
    assert (found["layers"]["name"], found["steps"]["name"]) == ("fused", "eager")


@pytest.mark.slow
def test_too_few_visible_devices_are_named(machine, tmp_path):
    model = build_model(tmp_path, "qwen3", **TINY)
    words = "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "-tp", 2
    variables = machine | {"SIMULATED_VISIBLE_DEVICES": "1"}
    done = run_python(*words, "--skip-tokenizer-init", check=False, **variables)
    assert "SIMULATED_VISIBLE_DEVICES=1 leaves no device for rank 1" in done.stdout + done.stderr
