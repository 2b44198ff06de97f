"""256 clients on a cache that is too small for them: five minutes on a GPU, else one round."""

import os
import signal
import time

import openai
import psutil
import pytest
import requests
import torch

from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve
from tests.e2e.traffic import Traffic
from tests.support import ON_GPU

pytestmark = pytest.mark.xdist_group("soak")

MIB = 1 << 20
if ON_GPU:
    SIZES, DTYPE = FAMILIES["qwen3"].real_widths, "bfloat16"
    LENGTH, BLOCKS, REQUESTS, STEP_TOKENS = 4096, 2048, 256, 384
    PROMPTS, ANSWERS = (1, 9, 40, 130, 700, 3000), (1, 8, 64, 300, 1000)
    WARMING, SOAKING = (256, 60, (8, 1, 1)), (256, 300, (8, 1, 1))
else:
    SIZES, DTYPE = TINY | {"num_hidden_layers": 1, "num_key_value_heads": 1}, "float32"
    LENGTH, BLOCKS, REQUESTS, STEP_TOKENS = 64, 14, 16, 24
    PROMPTS, ANSWERS = (1, 9, 16, 32), (1, 2, 3)
    WARMING, SOAKING = (16, 0, (1, 0, 0)), (256, 0, (2, 1, 2))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("soak"), "qwen3", getattr(torch, DTYPE), **SIZES)


@pytest.fixture(scope="module")
def server(model):
    engine = ["--dtype", DTYPE, "--skip-tokenizer-init", "--max-model-len", LENGTH]
    engine += ["--num-gpu-blocks-override", BLOCKS, "--max-num-seqs", REQUESTS, "--block-size", 16]
    engine += ["--additional-config.pacing.step_tokens", STEP_TOKENS]
    with serve(model, *engine) as server:
        yield server


def canary(server):
    """Alone and on an empty prefix cache, which vLLM grants once every block is given back."""
    deadline = time.monotonic() + 60
    while server.metric("num_requests_running") or server.metric("num_requests_waiting"):
        assert time.monotonic() < deadline, "a request outlived its client"
        time.sleep(0.2)
    requests.post(f"{server.url}/reset_prefix_cache").raise_for_status()
    hits = server.metric("prefix_cache_hits_total")
    ((tokens, values),) = complete(server, random_prompts([40], 320), 4, echo=False)
    assert server.metric("prefix_cache_hits_total") == hits
    return tokens, values.tolist()


def host_memory(server):
    root = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))


def test_a_soak(server, model):
    traffic = Traffic(f"{server.url}/v1/completions", SIZES["vocab_size"], LENGTH, PROMPTS, ANSWERS)
    before = canary(server)
    traffic.run(*WARMING)
    host, device = host_memory(server), server.call("resources")["reserved"]
    traffic.run(*SOAKING)
    assert canary(server) == before
    host_growth = host_memory(server) - host
    print(traffic.counts, f"host memory grew by {host_growth / MIB:.0f} MiB")

    assert "Prompts are paced" in server.log
    assert "custom scheduler" not in server.log
    assert host_growth < 128 * MIB
    assert server.call("resources")["reserved"] - device < 128 * MIB
    assert min(traffic.counts[kind] for kind in ("valid", "dropped", "bad")) > 24
    assert server.metric("num_preemptions_total") > 0
    assert server.metric("prefix_cache_hits_total") > 0
    assert server.call("report")["compiles"] == {}
    if ON_GPU:
        sample = traffic.completions[:: len(traffic.completions) // 100]
        assert_as_close_as_transformers_bf16(model, sample)
    else:
        assert_equal_in_fp32(model, traffic.completions)


def assert_a_killed_worker_ends(server):
    """With a request in flight, which must be told."""
    settings = {"max_tokens": 60, "stream": True, "extra_body": {"ignore_eos": True}}
    worker = server.call("resources")["pid"]
    os.kill(worker, signal.SIGSTOP)  # Or a GPU would finish first.
    stream = server.client.completions.create(model="model", prompt=[5], **settings)
    os.kill(worker, signal.SIGKILL)
    killed = time.monotonic()
    with pytest.raises(openai.APIError):
        list(stream)
    server.process.wait(30)
    assert time.monotonic() - killed < 30
    assert "EngineDeadError" in server.log


def test_a_killed_worker_ends_the_server(server):
    assert_a_killed_worker_ends(server)
