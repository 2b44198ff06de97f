"""vLLM's faster loaders give the usual one's model, and their checkpoints are checked alike."""

import pytest

from tests.e2e.forked import complete, engine, is_fused
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import assert_equal_in_fp32
from tests.e2e.test_mismatches import LAYER, change
from tests.e2e.test_quantised_layouts import PROMPTS, build
from tests.support import ON_GPU
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow
PACKAGES = {"fastsafetensors": "fastsafetensors", "runai_streamer": "runai_model_streamer"}


def read_to_the_cpu():
    """vLLM gives fastsafetensors a CUDA device, though the library reads to any."""
    from fastsafetensors import parallel_loader
    from vllm.platforms import current_platform

    from vllm_plugin import refusals

    loader = parallel_loader.ParallelLoader
    on_the_cpu = {"device": "cpu", "nogds": True}
    parallel_loader.ParallelLoader = lambda **given: loader(**given | on_the_cpu)
    current_platform.current_device = lambda: 0
    refusals.unsupported_in_flags = lambda config: ()


@pytest.mark.parametrize("loader", PACKAGES)
def test_a_loader(tmp_path, loader):
    pytest.importorskip(PACKAGES[loader])
    before = read_to_the_cpu if loader == "fastsafetensors" and not ON_GPU else None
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
def test_fastsafetensors_needs_a_gpu(tmp_path):
    refusal = pytest.raises(UnsupportedError, match="fastsafetensors without a GPU")
    with refusal, engine(build(tmp_path, "qwen3"), load_format="fastsafetensors"):
        pass
