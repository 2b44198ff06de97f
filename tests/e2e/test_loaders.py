"""vLLM's faster loaders give the usual one's model, and their checkpoints are checked alike."""

import contextlib
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from tests.e2e.drafters import build_deepseek
from tests.e2e.forked import complete, engine, is_fused
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import assert_equal_in_fp32, build_model
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5
from tests.e2e.test_mismatches import LAYER, change
from tests.e2e.test_quantised_layouts import PROMPTS, build
from tests.support import ON_GPU
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow
PACKAGES = {
    "fastsafetensors": "fastsafetensors",
    "instanttensor": "instanttensor",
    "runai_streamer": "runai_model_streamer",
}


@contextlib.contextmanager
def open_without_a_gpu(files, **_):
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    yield SimpleNamespace(tensors=lambda: iter(tensors.items()), total_tensor_size=None)


def read_to_the_cpu():
    """vLLM gives both a CUDA device. fastsafetensors reads to any, but InstantTensor cannot."""
    import instanttensor
    from fastsafetensors import parallel_loader
    from vllm.platforms import current_platform

    from vllm_plugin import refusals

    loader = parallel_loader.ParallelLoader
    on_the_cpu = {"device": "cpu", "nogds": True}
    parallel_loader.ParallelLoader = lambda **given: loader(**given | on_the_cpu)
    instanttensor.safe_open = open_without_a_gpu
    current_platform.current_device = lambda: 0
    refusals.unsupported_in_flags = lambda config: ()


@pytest.mark.parametrize("loader", PACKAGES)
def test_a_loader(tmp_path, loader):
    pytest.importorskip(PACKAGES[loader])
    before = read_to_the_cpu if loader != "runai_streamer" and not ON_GPU else None
    model = build(tmp_path, "qwen3_moe")
    checkpoint = quantise_model(model, "modelopt nvfp4")
    with engine(checkpoint, before=before, load_format=loader) as call:
        assert_equal_in_fp32(model, call(complete, PROMPTS))
        assert call(is_fused)
    change(checkpoint, drop=[lost := LAYER + "mlp.experts.3.up_proj.weight_scale"])
    refusal = pytest.raises(UnsupportedError, match=f"{lost} is missing")
    with refusal, engine(checkpoint, before=before, load_format=loader):
        pass


@pytest.mark.interpreter
@pytest.mark.parametrize("loader", ["fastsafetensors", "instanttensor"])
def test_a_loader_that_needs_a_gpu(tmp_path, loader):
    refusal = pytest.raises(UnsupportedError, match=f"{loader} without a GPU")
    with refusal, engine(build(tmp_path, "qwen3"), load_format=loader):
        pass


def save_state(llm, folder):
    llm.llm_engine.engine_core.save_sharded_state(str(folder))


def sharded(model, **settings):
    """Save each rank's state as vLLM's own script does, from an engine with fused layers."""
    folder = shutil.copytree(
        model, model.with_name("sharded"), ignore=shutil.ignore_patterns("*.safetensors")
    )
    with engine(model, **settings) as call:
        call(save_state, folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "ranks"),
    [
        *((each, 1) for each in ("llama", "deepseek_v3", "qwen3_5_moe_text")),
        pytest.param("qwen3_moe", 2, marks=pytest.mark.interpreter),
    ],
)
def test_a_sharded_state_gives_the_checkpoints_answers(tmp_path, model_type, ranks):
    settings = {"tensor_parallel_size": ranks}
    if model_type == "qwen3_5_moe_text":  # whose shared expert joins the others' memory
        model = build_model(tmp_path / "model", model_type, **QWEN3_5 | EXPERTS)
    else:
        model = build(tmp_path, model_type)
    with engine(sharded(model, **settings), load_format="sharded_state", **settings) as call:
        assert_equal_in_fp32(model, call(complete, PROMPTS))


def test_a_sharded_state_that_does_not_match_names_the_tensor(tmp_path):
    (file,) = sharded(build(tmp_path, "qwen3")).glob("*.safetensors")
    name, tensors = LAYER + "mlp.down_proj.weight", load_file(file)
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    weight = tensors.pop(name)
    for changes, message in [
        ({}, f"Missing keys.*{name}"),
        ({name: weight[:, :8].contiguous()}, rf"{name} has the shape \[\d+, 8\]"),
        ({name: weight, "surplus": weight.clone()}, "the model has no surplus"),
        ({name.replace(".weight", ".base_layer.weight"): weight}, "saved with --enable-lora"),
    ]:
        save_file(tensors | changes, file)
        refusal = pytest.raises((UnsupportedError, ValueError), match=message)
        with refusal, engine(file.parent, load_format="sharded_state"):
            pass


def test_a_drafter_is_not_read_from_a_sharded_state(tmp_path):
    model, _ = build_deepseek(tmp_path / "model")
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    refusal = pytest.raises(UnsupportedError, match="sharded_state with a drafter's weights")
    with refusal, engine(model, load_format="sharded_state", **drafts):
        pass


def test_experts_that_another_engine_saved_are_refused(tmp_path):
    (file,) = sharded(build(tmp_path, "qwen3_moe")).glob("*.safetensors")
    save_file({name: each.clone() for name, each in load_file(file).items() if "." in name}, file)
    refusal = pytest.raises(UnsupportedError, match="experts may be laid out for other kernels")
    with refusal, engine(file.parent, load_format="sharded_state"):
        pass
