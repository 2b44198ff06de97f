"""Tiny seeded models, served by the engine and compared with Transformers on the CPU."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from vllm_plugin.conformance.check import Result

_VOCABULARY = 333  # vLLM pads it, so that the logits are not contiguous.
_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",
}
# By the check's name: Transformers' model type, and its settings.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "model, dense": ("qwen3", _SIZES),
    "model, MoE": ("qwen3_moe", _SIZES | _EXPERTS),
    "model, hybrid": ("qwen3_5_text", _SIZES | _DELTA_NET),
}
_PROMPT_LENGTHS = (150, 1, 14, 61)  # The first takes two steps, and the third soon fills a block.
_TOLERANCE = 2e-4  # of a log-probability in fp32


def _build(model_type: str, settings: dict[str, Any]) -> Any:
    """Make a model whose every weight is far enough from neutral to matter."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.default_generator.manual_seed(0)
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=2, **settings)
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn_like(weight)
        weight.copy_(weight + noise / 5 if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5)
    return model.eval()


def _serve(model: Any, prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
    """Return the engine's tokens and their log-probabilities. It gets a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        answers = Path(folder, "answers.json")
        module = "vllm_plugin.conformance.engine"
        done = subprocess.run(
            [sys.executable, "-m", module, folder, json.dumps(prompts), answers],
            env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if answers.exists():
            return json.loads(answers.read_text())
    print(done.stdout, done.stderr, file=sys.stderr)
    errors = [line for line in done.stderr.splitlines() if "Error" in line]
    cause = errors[-1] if errors else f"exit status {done.returncode}"
    raise AssertionError(f"the engine stopped, and its log is on stderr: {cause}")


def _check(name: str) -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()  # It would advise installing kernels for the hybrid model.
    model = _build(*MODELS[name])
    prompts = [torch.randint(3, _VOCABULARY, (length,)).tolist() for length in _PROMPT_LENGTHS]
    for prompt, (tokens, served) in zip(prompts, _serve(model, prompts), strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        expected = logits[0, -len(tokens) :].log_softmax(1)
        chosen, where = expected[range(len(tokens)), tokens], f"after a prompt of {len(prompt)}"
        if not (chosen >= expected.amax(1) - _TOLERANCE).all():
            greedy = expected.argmax(1).tolist()
            raise AssertionError(f"{where}, the engine gave {tokens} where {greedy} are best")
        if not (error := (torch.tensor(served) - chosen).abs().max()) <= _TOLERANCE:
            raise AssertionError(f"{where}, a log-probability is off by {error:.1e}")


def result_of_model(name: str) -> Result:
    try:
        _check(name)
    except AssertionError as error:
        return Result(name, None, "failed", str(error))
    except Exception as error:
        return Result(name, None, "failed", f"{type(error).__name__}: {error}")
    return Result(name, None, "passed")
