"""Each patch is still needed."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

from tests.support import ROOT
from vllm_plugin.compat.devices import TORCH_NAMES, device_patches
from vllm_plugin.compat.patches import CONFIG_PATCHES, GPU_PATCHES
from vllm_plugin.compat.releases import SUPPORTED, is_older_than
from vllm_plugin.targets.accelerator import Cuda
from vllm_plugin.upstream import plugins

HOST = Path(importlib.util.find_spec("vllm").origin).parent
RUNNER_SOURCE = "".join(path.read_text() for path in (HOST / "v1/worker/gpu").rglob("*.py"))


def test_vllm_still_warms_up_its_own_kernels_for_any_delta_net():
    assert GPU_PATCHES[0].name.endswith(".qwen_triton_warmup")
    assert len(GPU_PATCHES) == 2 + is_older_than("0.36.0")
    source = (HOST / "model_executor/warmup/qwen_triton_warmup.py").read_text()
    assert "hasattr(module" in source.partition("def _is_qwen_gdn_layer(")[2].partition("\ndef ")[0]


def test_no_code_is_left_for_a_release_that_is_no_longer_supported():
    sources = [*plugins.own().modules.values(), *(ROOT / "tests").rglob("*.py")]
    named = re.findall(r'is_older_than\("(.*?)"\)', "".join(map(Path.read_text, sources)))
    assert named
    assert set(named) <= set(SUPPORTED[1:])


def test_vllms_weak_reference_still_calls_a_compiled_op():
    from vllm.utils.torch_utils import weak_ref_tensor

    with pytest.raises(AttributeError, match="weak_ref_tensor"):
        weak_ref_tensor(torch.zeros(1))


@pytest.mark.parametrize("name", [names[0] for names in TORCH_NAMES.values()])
@pytest.mark.skipif(is_older_than(SUPPORTED[-1]), reason="the newest release decides")
def test_vllm_still_calls_what_an_accelerator_may_override(name):
    others = "v1/worker/gpu_worker.py", "utils/mem_utils.py"
    assert f"{name}(" in RUNNER_SOURCE + "".join((HOST / each).read_text() for each in others)


def test_only_instanttensor_asks_vllms_weight_readers_for_the_cuda_platform():
    source = (HOST / "model_executor/model_loader/weight_utils.py").read_text()
    assert source.count(".is_cuda()") == 1
    assert 'is_cuda():\n        raise ValueError("InstantTensor requires' in source


def test_on_cuda_nothing_of_torchs_is_rebound():
    assert device_patches(Cuda()) == []


def test_vllm_still_chooses_a_backend_for_gemma4():
    assert "Gemma4Config" in [patch.name.split(".")[-2] for patch in CONFIG_PATCHES]
    source = (HOST / "model_executor/models/config.py").read_text()
    assert "TRITON_ATTN" in source.partition("class Gemma4Config(")[2].partition("\nclass ")[0]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("model_executor/layers/fused_moe/config.py", "is_act_and_mul=False is supported only"),
        ("model_executor/models/registry.py", "_run_in_subprocess("),
        ("lora/layers/fused_moe.py", "Old-style modular kernel not supported"),
        ("v1/attention/backends/utils.py", "seq_lens.cpu().numpy()"),
        ("model_executor/models/config.py", "Overriding max cuda graph capture size"),
        ("models/kimi_k3/nvidia/model.py", "cute_dsl.gemm_rs_ar import"),
        ("models/kimi_k3/nvidia/mla.py", "fused_mla_key_concat_kv_cache"),
        ("models/kimi_k3/nvidia/low_latency_gemm.py", "is_device_capability((9, 0))"),
    ],
)
@pytest.mark.skipif(is_older_than(SUPPORTED[-1]), reason="the newest release decides")
def test_vllm_still_has_what_a_models_patch_avoids(path, cause):
    assert cause in (HOST / path).read_text()
