"""Checkpoints that the real quantisers write give the answers of each tool's dequantised model.

The tools are installed in .venvs/quantisers, unless QUANTISERS_PYTHON names a Python that has them.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from vllm.model_executor.layers.attention import Attention

from tests.e2e.forked import complete, engine, is_fused, runner
from tests.e2e.hub import commit_of
from tests.e2e.quantisers import RECIPES, stored_tensors
from tests.e2e.seeded import transformers_log_probabilities
from tests.e2e.test_families import PROMPTS
from tests.e2e.test_quantised import build

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("quantisers")]
HERE, MODEL = Path(__file__).parent, "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse is a tower that shows a bright light to ships at night. The first ones burnt "
    "wood or coal in an open basket, and a keeper had to climb the stairs many times before dawn "
    "to feed the fire. Later they used oil lamps, with mirrors and glass lenses that gathered the "
    "light into a narrow beam. Each lighthouse flashes in its own pattern, so that a sailor who "
    "counts the seconds can look it up on a chart and know where the ship is. Today almost all of "
    "them run on electricity, and nobody needs to live there."
)
# The model's 576 inputs are no whole blocks, and its head is its embedding.
NOT_FOR_SMOLLM2 = {"ModelOpt FP8 in blocks", "AutoRound head"}
FP32_ERROR = 1e-5  # of a key or value, as a share of its head's root mean square
FLAGS = {"ModelOpt NVFP4 cache": {"kv_cache_dtype": "fp8"}}


@pytest.fixture(scope="session")
def quantise():
    if not (python := os.environ.get("QUANTISERS_PYTHON")):
        folder, uv = HERE.parents[1] / ".venvs" / "quantisers", [sys.executable, "-m", "uv", "-q"]
        python = folder / "bin" / "python"
        subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
        requirements = HERE / "quantisers.txt"
        subprocess.run([*uv, "pip", "install", "-p", python, "-r", requirements], check=True)

    def run(recipe, model, folder):
        command = [python, "-P", HERE / "quantisers.py", recipe, model, folder]
        subprocess.run(
            command, check=True, cwd=folder, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        )
        return folder / "quantised", folder / "dequantised"

    return run


def rounding_the_cache(checkpoint, served_cache=None):
    """Make Transformers round keys and values by the checkpoint's scales, if it has any.

    Where fp32's own error decides which way a value rounds, it goes the served cache's way. In a
    deep model, one such difference would tip others in every later layer.
    """
    scales = {
        k: v for k, v in stored_tensors(checkpoint).items() if k.endswith(("k_scale", "v_scale"))
    }
    if not scales:
        return contextlib.nullcontext()
    kind = json.loads((checkpoint / "config.json").read_text())["model_type"]
    code = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    attend = code.eager_attention_forward

    def rounded(x, module, letter):
        name = f"model.layers.{module.layer_idx}.self_attn.{letter}_proj.{letter}_scale"
        scale = scales[name].item()

        def codes(values):
            return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()

        if served_cache is None:
            return codes(x) * scale
        served = served_cache[module.layer_idx]["kv".index(letter)][:, : x.shape[2]]
        doubt = FP32_ERROR * x.square().mean(-1, keepdim=True).sqrt()
        return served.clamp(codes(x - doubt), codes(x + doubt)) * scale

    def rounding(module, q, k, v, *arguments, **options):
        k, v = rounded(k, module, "k"), rounded(v, module, "v")
        return attend(module, q, k, v, *arguments, **options)

    return mock.patch.object(code, "eager_attention_forward", rounding)


def first_requests_cache(llm):
    """Each layer's keys and values as [heads, tokens, head size], if they are FP8 codes."""
    layers = [each for each in runner(llm).get_model().modules() if isinstance(each, Attention)]
    if layers[0].kv_cache.element_size() > 1:
        return None
    caches = (each.kv_cache[1:17].view(torch.float8_e4m3fn).float().cpu() for each in layers)
    return [cache.transpose(0, 1).flatten(1, 2).chunk(2, -1) for cache in caches]


def compare(model, checkpoint, dequantised, completions, served_cache=None):
    """The served error, the quantiser's own, and the ratio of the two models' perplexities."""
    served = torch.cat([values for _, values in completions])
    original = transformers_log_probabilities(model, completions, torch.float32)
    with rounding_the_cache(checkpoint, served_cache):
        expected = transformers_log_probabilities(dequantised, completions, torch.float32)
    ours, theirs = ((each - expected).abs().mean().item() for each in (served, original))
    ratio = (expected.mean() - served.mean()).exp().item()
    print(f"error {ours:.2g}, the quantiser's {theirs:.2g}, perplexity times {ratio:.4f}")
    return ours, theirs, ratio


def has_the_fast_step(llm):
    return runner(llm).fast_step is not None


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_seeded_model_with_experts(tmp_path, quantise, recipe):
    model = build(tmp_path, "qwen3_moe", tie_word_embeddings=False)
    checkpoint, dequantised = quantise(recipe, model, tmp_path)
    with engine(checkpoint, max_num_batched_tokens=64, **FLAGS.get(recipe, {})) as call:
        completions = call(complete, PROMPTS[1:])
        assert call(is_fused)
        assert call(has_the_fast_step)
    ours, theirs, _ = compare(model, checkpoint, dequantised, completions)
    assert ours < theirs / 10  # A tool may round the values that it reads back to bf16.


def real_model():
    files = ["*.json", "*.safetensors"]
    return Path(snapshot_download(MODEL, revision=commit_of(MODEL), allow_patterns=files))


def read_the_text(checkpoint, dtype, **flags):
    prompt = AutoTokenizer.from_pretrained(real_model())(TEXT).input_ids
    sizes = {"max_num_batched_tokens": 128, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 26}
    with engine(checkpoint, dtype=dtype, enforce_eager=True, **sizes, **flags) as call:
        return call(complete, [prompt], 2), call(first_requests_cache)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in NOT_FOR_SMOLLM2])
def test_a_real_models_perplexity(tmp_path, quantise, recipe):
    checkpoint, dequantised = quantise(recipe, real_model(), tmp_path)
    completions, cache = read_the_text(checkpoint, "float32", **FLAGS.get(recipe, {}))
    ours, theirs, ratio = compare(real_model(), checkpoint, dequantised, completions, cache)
    assert ours < theirs / 10
    assert ratio == pytest.approx(1, abs=0.01)


def test_int8_inputs_cost_no_more_than_in_the_tools_own_model(tmp_path, quantise):
    """Transformers has compressed-tensors round that model's inputs. In fp32, ours stay exact."""
    checkpoint, dequantised = quantise("llm-compressor W8A8", real_model(), tmp_path)
    completions, _ = read_the_text(checkpoint, "bfloat16")
    served = torch.cat([values for _, values in completions])
    exact = transformers_log_probabilities(dequantised, completions, torch.float32)
    theirs = transformers_log_probabilities(checkpoint, completions, torch.bfloat16)
    ours, rounded = ((each - exact).abs().mean() for each in (served, theirs))
    ratio = (theirs.mean() - served.mean()).exp()
    print(f"error {ours:.2g}, the quantiser's {rounded:.2g}, perplexity times {ratio:.4f}")
    assert ours < 1.25 * rounded
