import json

import pytest
from transformers import AutoConfig

from tests.e2e.seeded import TINY
from tests.support import run_python, with_path

# A CPU that leaves Triton's compiler on.
TARGET = """
from vllm_plugin.targets import Device, Hardware, hookimpl
@hookimpl
def target_detect():
    return Hardware("cpu", (Device("none", 1 << 34),), {"CUDA_VISIBLE_DEVICES": ""})
"""


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("qwen3", "Qwen3"), pytest.param("qwen2", "Qwen2", marks=pytest.mark.slow)],
)
def test_what_is_compiled_early_is_what_the_decoder_launches(
    tmp_path, install_package, model_type, name
):
    sizes = {**TINY, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    config = AutoConfig.for_model(model_type, **sizes, architectures=[f"{name}ForCausalLM"])
    config.save_pretrained(tmp_path / "model")
    variables = {
        "PYTHONPATH": with_path(install_package("vllm_plugin.targets", "compiling", TARGET)),
        "VLLM_TRITON_TARGET": "compiling",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = run_python("-m", "tests.worker.rehearsed", tmp_path / "model", **variables)
    report = json.loads(done.stdout.splitlines()[-1])
    expected = {"attention_kernel", "form_groups_kernel", "gemv_kernel", "small_m_kernel"}
    assert expected <= set(report["used"])
    assert report["missed"] == []
