"""Adapters that are loaded at run time and share a batch, against the same weights merged."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import safetensors.torch
import torch
from vllm.lora.request import LoRARequest

from tests.e2e import forked
from tests.e2e.seeded import (
    TINY,
    build_model,
    complete,
    random_prompts,
    transformers_log_probabilities,
)
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, build_family


def make_adapter(model, folder, rank, targets):
    """Writes it in PEFT's format, and returns a copy of the model with it merged."""
    weights, adapter = safetensors.torch.load_file(model / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.split(".")[-2] in targets and weight.ndim == 2:
            a = torch.randn(rank, weight.shape[1]) * weight.shape[1] ** -0.5
            b = torch.randn(weight.shape[0], rank) * rank**-0.5 / 4
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            weight += 2 * b @ a
    merged = shutil.copytree(model, folder / "merged")
    safetensors.torch.save_file(weights, merged / "model.safetensors", {"format": "pt"})
    safetensors.torch.save_file(adapter, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def check(folder, model, *arguments, served=None):
    """Two adapters and the base model at once. Returns whether the layers were fused."""
    everything = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]
    merged = {
        "model": model,
        "wide": make_adapter(model, folder / "wide", 8, everything),
        "narrow": make_adapter(model, folder / "narrow", 4, ["v_proj", "up_proj"]),
    }
    arguments += "--dtype", "float16", *ENGINE, "--enable-lora", "--max-loras", 2
    prompts = random_prompts([40], TINY["vocab_size"])
    with serve(served or model, *arguments, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1) as server:
        for name in "wide", "narrow":
            adapter = {"lora_name": name, "lora_path": str(folder / name)}
            requests.post(f"{server.url}/v1/load_lora_adapter", json=adapter).raise_for_status()
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda name: complete(server, prompts, 4, model=name), merged))
        report = server.call("report")

    for name, completions in zip(merged, answers, strict=True):
        exact, rounded = (
            transformers_log_probabilities(merged[name], completions, dtype)
            for dtype in (torch.float32, torch.float16)
        )
        # An adapter's product is rounded apart from the base's, so there are twice the roundings.
        assert (completions[0][1] - exact).abs().mean() <= 2 * (rounded - exact).abs().mean()
    return report["fused"]


@pytest.mark.slow
def test_two_adapters_and_the_base_model_at_once(tmp_path):
    assert check(tmp_path, build_model(tmp_path / "model", "qwen3", **TINY))


def complete_with(llm, adapter, prompts):
    llm.generate = functools.partial(llm.generate, lora_request=LoRARequest("a", 1, str(adapter)))
    return forked.complete(llm, prompts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "targets"), [("phi3", ["qkv_proj", "gate_up_proj"]), ("gpt_bigcode", ["c_attn"])]
)
def test_an_adapter_for_a_projection_that_is_packed_on_disk(tmp_path, model_type, targets):
    model = build_family(tmp_path / "model", model_type)
    merged = make_adapter(model, tmp_path / "adapter", 8, targets)
    with forked.engine(model, dtype="float16", enable_lora=True) as call:
        completions = call(complete_with, tmp_path / "adapter", random_prompts([40], 320))
    exact, rounded = (
        transformers_log_probabilities(merged, completions, dtype)
        for dtype in (torch.float32, torch.float16)
    )
    assert (completions[0][1] - exact).abs().mean() <= 2 * (rounded - exact).abs().mean()
