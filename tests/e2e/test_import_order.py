"""An engine is right whatever was imported, or launched, before vLLM chose the platform."""

import json

import pytest
import torch

from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model
from tests.support import ON_GPU, run_python

OPS_FIRST = "triton transformers:LlamaForCausalLM vllm_plugin.ops vllm:LLM"
ENGINES = {
    "fork": {"VLLM_WORKER_MULTIPROC_METHOD": "fork"},
    "spawn": {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
    "same process": {"VLLM_ENABLE_V1_MULTIPROCESSING": 0},
}
SLOW = [
    (OPS_FIRST, "fork"),
    (OPS_FIRST, "spawn"),
    ("vllm vllm_plugin.ops torch transformers:LlamaForCausalLM", "same process"),
    ("vllm:LLM vllm_plugin.ops launch transformers:LlamaForCausalLM", "fork"),
    ("vllm_plugin.ops launch transformers:LlamaForCausalLM vllm:LLM", "fork"),
    ("vllm_plugin.ops launch vllm:LLM", "same process"),
]


@pytest.mark.parametrize(
    ("order", "engine"),
    [(OPS_FIRST, "same process"), *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)],
)
def test_an_engine_agrees_with_transformers(tmp_path, order, engine):
    model, answer = build_model(tmp_path / "model", "llama", **TINY), tmp_path / "answer.json"
    variables = {"IMPORT_ORDER": order, **ENGINES[engine]}
    if order.startswith("vllm_plugin.ops launch") and not ON_GPU:
        variables["TRITON_INTERPRET"] = 1  # Without vLLM, nothing else asks for the interpreter.
    run_python("-m", "tests.e2e.import_orders", model, answer, **variables)
    tokens, values = json.loads(answer.read_text())
    assert_equal_in_fp32(model, [(tokens, torch.tensor(values))])
