"""Two nodes give Transformers' answers: over NCCL on one GPU, or over gloo on the interpreter.

Without a GPU, the simulated device runs the same cases with the GPU's worker and its graphs.
"""

import os
import re
import signal
import time
from typing import NamedTuple

import openai
import pytest
import requests

from tests.e2e import simulated
from tests.e2e.nodes import two_nodes
from tests.e2e.seeded import TINY, assert_equal_in_fp32, complete, random_prompts
from tests.e2e.test_families import build_family
from tests.support import ON_GPU

pytestmark = pytest.mark.slow

EP = "--enable-expert-parallel"
# The first prompt takes a step that is too large for a graph, and then one that is not.
PROMPTS = random_prompts([30, 5], TINY["vocab_size"])
ENGINE = "--skip-tokenizer-init", "--dtype", "float32", "--max-model-len", 64
ENGINE += "--max-num-batched-tokens", 24, "--max-num-seqs", 2, "--cudagraph-capture-sizes", 2, 16
STEP_SECONDS = 15


class Case(NamedTuple):
    model_type: str
    flags: tuple
    obstacle: str | None = None  # to the fast step


CASES = {
    "tensor": Case("qwen3", ("-tp", 2)),
    "expert": Case("qwen3_moe", ("-tp", 2, EP)),
    "pipeline": Case("qwen3", ("-pp", 2), "pipeline parallelism"),
    "data": Case("qwen3_moe", ("-dp", 2, EP), "data parallelism"),
    "replicas": Case("qwen3", ("-dp", 2)),
}


class Device(NamedTuple):
    has_graphs: bool
    flags: tuple
    variables: dict


@pytest.fixture(scope="module", params=["gpu"] if ON_GPU else ["interpreter", "simulated"])
def device(request, tmp_path_factory):
    if request.param != "simulated":
        return Device(ON_GPU, (), {})
    machine = simulated.vendors_machine(tmp_path_factory.mktemp("machine"))
    one_with_graphs = {"SIMULATED_VISIBLE_DEVICES": 0, "SIMULATED_FEATURES": "graphs"}
    return Device(True, ("--gpu-memory-utilization", 0.1), machine | one_with_graphs)


def steps_by_reason(server, engine):
    """The reason of a fast step is empty."""
    text = requests.get(f"{server.url}/metrics", timeout=10).text
    pattern = rf'^vllm:plugin_steps_total{{engine="{engine}".*reason="(.*)"}} (\S+)$'
    return {reason: float(count) for reason, count in re.findall(pattern, text, re.M)}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_two_nodes_equal_transformers(tmp_path, device, case):
    model, engines = build_family(tmp_path, case.model_type), 2 if "-dp" in case.flags else 1
    with two_nodes(model, *ENGINE, *device.flags, *case.flags, **device.variables) as nodes:
        head = nodes.head
        completions = complete(head, PROMPTS, 5, together=True)
        for engine in range(engines):  # Another replica then only lends its experts.
            to_one = {"X-data-parallel-rank": str(engine)}
            completions += complete(head, PROMPTS[1:], 4, echo=False, extra_headers=to_one)
        steps = [steps_by_reason(head, engine) for engine in range(engines)]
        reports, addresses = nodes.reports(), nodes.listening_addresses()
        has_used_nccl = "vLLM is using nccl" in head.log
    print(f"{steps=}\n{reports=}\n{addresses=}")
    assert_equal_in_fp32(model, completions)
    assert all(each.get(case.obstacle or "", 0) >= 3 for each in steps)
    assert all(report["fused"] for report in reports)
    are_joined = case is not CASES["replicas"]
    assert has_used_nccl == (ON_GPU and are_joined)
    if device.has_graphs:
        graphs = [report["graphs"] for report in reports]
        kinds = "piecewise", "full" if case.obstacle else "whole step"
        assert all(each.get(kind) for each in graphs for kind in kinds)
        # Idle replicas go on with decode steps while they report, so those are not compared.
        for kind in ("piecewise", "whole step") if are_joined else ():
            assert graphs[0].get(kind) == graphs[1].get(kind)
    assert [report["compiles"] for report in reports] == [{}, {}]
    assert addresses == {"127.0.0.1"}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(signal.SIGKILL, id="killed"),
        # Gloo reports a peer's death. This is how it looks to a rank that waits in NCCL's kernel.
        pytest.param(signal.SIGSTOP, id="silent", marks=pytest.mark.interpreter),
    ],
)
def test_losing_the_other_nodes_rank_ends_the_server(tmp_path, fault):
    """vLLM watches only its own node's workers, so this may take its limit on a step's time."""
    model, limit = (
        build_family(tmp_path, "qwen3"),
        {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": STEP_SECONDS},
    )
    with two_nodes(model, *ENGINE, "-tp", 2, **limit) as nodes:
        head, worker = nodes.head, nodes.reports()[1]["pid"]
        assert_equal_in_fp32(model, complete(head, PROMPTS[1:], 2))
        os.kill(worker, signal.SIGSTOP)  # Or a GPU would finish first.
        settings = {"max_tokens": 40, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = head.client.completions.create(model="model", prompt=[5], **settings)
        time.sleep(1)  # The first rank is now in a collective.
        os.kill(worker, fault)
        lost = time.monotonic()
        with pytest.raises(openai.APIError) as error:
            list(stream)
        assert not isinstance(error.value, openai.APIConnectionError), "no error was sent"
        head.process.wait(lost + STEP_SECONDS + 30 - time.monotonic())
        print(f"the server ended after {time.monotonic() - lost:.0f} s")
        assert "EngineDeadError" in head.log
