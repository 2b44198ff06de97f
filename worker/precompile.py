"""Compile a model's kernels on the other cores, before a step launches them."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_plugin.compat.config import with_final_block_size
from vllm_plugin.compat.runner import (
    gather_dummy_drafts,
    prepare_dummy_draft_prompts,
    sample_dummy_rows,
)
from vllm_plugin.log import logger
from vllm_plugin.ops.precompile import Precompilation, record_launches
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.worker import exercise
from vllm_plugin.worker.fusing import Fusion
from vllm_plugin.worker.sampler import TritonSampler


class Precompiler:
    """A variant that it misses costs time at start-up, where the warm-up steps compile it."""

    def __init__(self, runtime: Runtime, config: VllmConfig, device: torch.device) -> None:
        self._runtime, self._config, self._device = runtime, config, device
        self._started: list[Precompilation] = []
        self._seen: set[str] = set()

    @contextlib.contextmanager
    def _compiling(self, device_type: str) -> Iterator[None]:
        """Start to compile what the block would have launched."""
        with (
            torch.inference_mode(),
            set_current_vllm_config(self._config),
            record_launches(self._runtime, device_type, self._seen) as launches,
        ):
            try:
                yield
            except Exception:  # A fault of the model's comes again, in the check or in a step.
                logger.debug("Some kernels were not precompiled", exc_info=True)
        self._started.append(Precompilation(launches, self._device))

    def start_before_weights(self, model: nn.Module) -> None:
        """Start on the kernels that no weight's format decides, to compile while those load."""
        if self._config.model_config.is_hybrid:
            self._config = with_final_block_size(self._config)
        with self._compiling(self._device.type), torch.device("cpu"):
            exercise.exercise_attention(model, self._config, self._device)
            exercise.exercise_delta_nets(model, self._config, self._device)
        if self._config.model_config.runner_type == "generate":
            with self._compiling("meta"):
                exercise.exercise_sampling(self._config)

    def start_on_sampler(self, runner: Any) -> None:
        """Start on vLLM's kernels for rules and drafts, which it compiles one by one, or late."""
        with self._compiling(self._device.type):
            prepare_dummy_draft_prompts(runner)
            gather_dummy_drafts(runner)
        if type(runner.sampler) is TritonSampler:
            with self._compiling(self._device.type):
                sample_dummy_rows(runner)

    def start_on_drafter(self, drafter: nn.Module) -> None:
        """Start on a drafter's matmuls. Dummy steps give DFlash's only some of the M buckets."""
        with self._compiling(self._device.type):
            exercise.exercise_linears(drafter, [], self._config, self._device)

    def start_on_layers(self, model: nn.Module, fusion: Fusion | None) -> None:
        """Start on the kernels of the loaded layers, and on those that their check launches."""
        layers = fusion.stack.layers if fusion else []
        with self._compiling(self._device.type):
            exercise.exercise_linears(model, layers, self._config, self._device)
            if fusion is not None:
                kinds = (layer.module for layer in exercise.one_of_each_kind(layers))
                exercise.exercise_layers(layers, self._config, self._device)
                fusion.check.compare_layers({each: each.forward for each in kinds})
        if self._config.lora_config is not None:
            with self._compiling(self._device.type):
                exercise.exercise_adapters(model, layers, self._config, self._device)

    def wait(self, *, shows_progress: bool) -> list[Any]:
        """Return the kernels once all are compiled."""
        started, self._started, kernels = self._started, [], []
        results, total = itertools.chain(*started), sum(map(len, started))
        for kernel in tqdm(results, "Compiling kernels", total, disable=not shows_progress):
            if isinstance(kernel, Exception):
                logger.debug("A kernel is left to its first launch: %r", kernel)
            kernels.append(kernel)
        return kernels
