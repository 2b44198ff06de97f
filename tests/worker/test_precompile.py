"""What is compiled ahead for an H200 is what the model's steps launch."""

import json

import pytest
from transformers import AutoConfig

from tests.e2e.catalogue import FAMILIES, Entry
from tests.e2e.quantised import settings_of
from tests.e2e.seeded import TINY
from tests.e2e.test_hybrid import QWEN3_5
from tests.support import run_python, with_path

slow = pytest.mark.slow
HYBRID = {
    "qwen3_5_text": Entry(
        "Qwen3_5ForCausalLM", QWEN3_5 | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    )
}
# A CPU that leaves Triton's compiler on.
TARGET = """
from vllm_plugin.targets import Device, Hardware, hookimpl
@hookimpl
def target_detect():
    return Hardware("cpu", (Device("none", 1 << 34),), {"CUDA_VISIBLE_DEVICES": ""})
"""


@pytest.fixture
def precompile(tmp_path, install_package):
    def run(model_type, quantisation=None, flags=(), **sizes):
        entry = (FAMILIES | HYBRID)[model_type]
        sizes = TINY | {"head_dim": 64} | entry.tiny | {"hidden_size": 256} | sizes
        config = AutoConfig.for_model(model_type, **sizes | {"intermediate_size": 512})
        config.architectures = [entry.architecture]
        if quantisation:
            config.quantization_config = settings_of(quantisation)
        config.save_pretrained(tmp_path / "model")
        variables = {
            "PYTHONPATH": with_path(install_package("vllm_plugin.targets", "compiling", TARGET)),
            "VLLM_TRITON_TARGET": "compiling",
            "CUDA_VISIBLE_DEVICES": "",
        }
        arguments = tmp_path / "model", json.dumps(dict(flags))
        done = run_python("-m", "tests.worker.offline_engine", *arguments, **variables)
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize("model_type", ["qwen3", pytest.param("llama", marks=slow)])
def test_fused_layers(precompile, model_type):
    report = precompile(model_type)
    expected = {"attention_kernel", "form_groups_kernel", "gemv_kernel", "small_m_kernel"}
    assert expected <= set(report["used"])
    assert report["missed"] == []


@slow
def test_a_hybrid_whose_block_size_is_settled_only_after_loading(precompile):
    report = precompile("qwen3_5_text")
    expected = {"attention_kernel", "update_states_kernel", "scan_chunks_kernel"}
    assert expected <= set(report["used"])
    assert report["missed"] == ["_plan_states_kernel"]  # It is left to the warm-up.


@slow
@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_batches_with_adapters_and_without(precompile, model_type):
    flags = {"enable_lora": True, "max_loras": 2}
    report = precompile(model_type, flags=flags)
    assert {"lora_shrink_kernel", "lora_expand_kernel", "gemv_kernel"} <= set(report["used"])
    assert report["missed"] == []


@slow
def test_the_matmuls_and_attention_of_unfused_layers(precompile):
    report = precompile("qwen3", flags={"additional_config": {"fuse_layers": False}})
    ahead = {"attention_kernel", "gemv_kernel", "small_m_kernel"}
    assert ahead <= set(report["used"]) - set(report["missed"])


@slow
@pytest.mark.parametrize(
    ("name", "head"),
    [
        *(("fp8 in blocks", head) for head in (64, 128, 256)),
        ("compressed fp8 by channel", 128),
        ("compressed int4 with zero points", 64),
    ],
)
def test_quantised_layers(precompile, name, head):
    report = precompile("qwen3", name, head_dim=head)
    assert {"quantised_small_m_kernel", "persistent_matmul_kernel"} <= set(report["used"])
    assert report["missed"] == []
    # Scales by channel keep a kernel for it.
    assert report["quantises without a norm"] == (name == "compressed fp8 by channel")


@slow
def test_each_way_of_quantising_latent_attention(precompile):
    """Warm-up steps take only one of them."""
    sizes = {"v_head_dim": 128, "q_lora_rank": None, "first_k_dense_replace": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    report = precompile("deepseek_v3", "fp8 in blocks", **sizes)
    assert "_latent_values_kernel" in report["used"]
    assert report["missed"] == []
