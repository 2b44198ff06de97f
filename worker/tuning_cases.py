"""What `vllm-plugin tune` sweeps: the shapes that the real model gives the kernels."""

import contextlib
from dataclasses import replace

import torch
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.fusions.layer import FusedLayer
from vllm_plugin.fusions.parts import UnrecognisedError
from vllm_plugin.fusions.stack import Stack
from vllm_plugin.ops.precompile import record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.tuning.recording import CaseRecorder, describe
from vllm_plugin.ops.tuning.sweep import Case
from vllm_plugin.worker.exercise import exercise_layers, exercise_linears
from vllm_plugin.worker.meta_model import META, build_on_meta
from vllm_plugin.worker.scratch import attention_layers


def cases_to_tune(config: VllmConfig, runtime: Runtime, only: str | None) -> dict[Case, str]:
    """Return each case with a label to print. `only` is "products", "attention" or None."""
    parallel = config.parallel_config
    parallel.data_parallel_size, parallel.enable_expert_parallel = 1, False
    config.lora_config = None  # Its layers need a batch's adapters to run.
    model, recorder = build_on_meta(config, runtime), CaseRecorder(runtime.tiles)
    cases: dict[Case, str] = {}
    if only != "attention":
        fused: list[FusedLayer] = []
        with contextlib.suppress(UnrecognisedError):
            fused = Stack(model, config).layers
        recording = record_launches(replace(runtime, tiles=recorder))
        with torch.inference_mode(), set_current_vllm_config(config), recording:
            exercise_layers(fused, config, META)
            exercise_linears(model, fused, config, META)
        cases |= {case: describe(case) for case in sorted(recorder.cases, key=str)}
    for layer in attention_layers(model) if only != "products" else ():
        if isinstance(layer.impl, PagedAttentionImpl):
            shape = replace(layer.impl.shape_of(layer), fp8_cache=False)
            for name in "decode", "prefill":
                cases[shape, name] = f"{name} attention, window {shape.window}"
    return cases
