"""Several ranks give Transformers' answers: over gloo on the interpreter, over NCCL on GPUs."""

import subprocess
import sys

import pytest
import torch

from tests.e2e import architectures, forked
from tests.e2e.explained import explained
from tests.e2e.seeded import assert_equal_in_fp32, complete
from tests.e2e.server import free_port, serve
from tests.e2e.test_families import ENGINE, PROMPTS, UNFUSED, build_family
from tests.support import ON_GPU, ROOT, environment, isolated

pytestmark = pytest.mark.slow

EP = "--enable-expert-parallel"


def needs(ranks):
    few = ON_GPU and torch.cuda.device_count() < ranks
    return pytest.mark.skipif(few, reason=f"needs {ranks} GPUs")


def one_front_end():
    """For data parallelism: one API server, and a port that no other test's replicas use."""
    return "--api-server-count", 1, "--data-parallel-rpc-port", free_port()


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        pytest.param("qwen3", [], id="dense"),
        pytest.param("deepseek_v3", [EP], id="whole experts"),
        pytest.param("granitemoe", [], id="sliced experts"),
        pytest.param("qwen3_moe", [EP, *UNFUSED], id="unfused"),
        pytest.param("deepseek_v2", [EP, "-tp", 2], id="four ranks", marks=needs(4)),
    ],
)
@needs(2)
def test_data_parallelism(tmp_path, model_type, arguments):
    model = build_family(tmp_path, model_type)
    replicas = "-dp", 2, *one_front_end()
    with serve(model, "--dtype", "float32", *ENGINE, *replicas, *arguments) as server:
        completions = complete(server, PROMPTS, 5)
        for rank in "01":  # The other replica has nothing to do but lend its experts.
            to_one = {"X-data-parallel-rank": rank}
            completions += complete(server, PROMPTS[1:2], 3, extra_headers=to_one)
        assert all(server.metric("generation_tokens_total", engine) >= 3 for engine in (0, 1))
        # With both kinds of ranks, vLLM divides the tokens among them for the experts.
        assert server.call("report")["fused"] == (not {"-tp", *UNFUSED} & {*arguments})
    assert_equal_in_fp32(model, completions)


@needs(2)
def test_a_ray_cluster(tmp_path):
    pytest.importorskip("ray", reason="needs the extra `ray`")
    loopback_only = isolated("--net", "ip link set lo up")
    model = build_family(tmp_path, "qwen3")
    command = [*loopback_only, sys.executable, "-m", "tests.e2e.ray_cluster", model]
    subprocess.run(command, env=environment(), cwd=ROOT, check=True, timeout=1200)


@needs(2)
@pytest.mark.parametrize(
    ("model_type", "arguments", "graph"),
    [
        pytest.param("qwen3", ["-tp", 2], "whole step", id="tensor"),
        pytest.param("qwen3_moe", ["-tp", 2, EP], "whole step", id="expert"),
        pytest.param("gemma2", ["-pp", 2], "full", id="pipeline"),
        pytest.param(
            "qwen3", ["-tp", 2, "--device-ids", "1,0"], "whole step", marks=pytest.mark.gpu,
            id="tensor, devices swapped",
        ),
    ],
)  # fmt: skip
def test_two_ranks(tmp_path, model_type, arguments, graph):
    model = build_family(tmp_path, model_type)
    with serve(model, "--dtype", "float32", *ENGINE, *arguments) as server:
        completions = complete(server, PROMPTS, 8)
        report = server.call("report")
        assert ("never been run on several GPUs" in server.log) == ON_GPU
    assert_equal_in_fp32(model, completions)
    if ON_GPU:  # The collectives were replayed in graphs.
        assert report["graphs"][graph] > 0
    assert (report["compiles"], report["compiled_modules"]) == ({}, [])
    assert not report["flashinfer"]


@needs(2)
def test_minicpms_stages_which_have_no_residual_to_hand_on(tmp_path):
    model = architectures.build("MiniCPM3ForCausalLM", tmp_path)
    with forked.engine(model, pipeline_parallel_size=2) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[1:2]))


@needs(2)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("AXK1", "AXK1Attention, where vLLM shards an output"),
        ("BitNet", "BitNetMLP, where vLLM shards an output"),
        ("StableLm", "StableLmAttention, whose forward counts the heads"),
        ("Youtu", "YoutuAttention, whose heads vLLM cannot shard"),
        ("GPTBigCode", None),
        ("Phi3", None),
    ],
)
def test_transformers_code_that_vllm_shards_wrongly_is_refused(tmp_path, name, fault):
    refusals = explained(architectures.build(f"{name}ForCausalLM", tmp_path), "-tp", 2)["refusals"]
    assert [fault in each["cause"] for each in refusals] == ([True] if fault else [])
