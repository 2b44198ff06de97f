"""What the workers of all targets share."""

from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.model_loader import register_model_loader
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin import __version__
from vllm_plugin.compat.model_corrections import correct_model
from vllm_plugin.compat.patches import (
    INSTANTTENSOR_PATCHES,
    KIMI_LINEAR_PATCHES,
    LORA_PATCHES,
    WORKER_PATCHES,
    apply_patches,
)
from vllm_plugin.compat.quantised_names import teach_quantised_names
from vllm_plugin.fusions.parts import UnrecognisedError
from vllm_plugin.log import logger
from vllm_plugin.refusals.recurrent import KIMI_LINEAR
from vllm_plugin.refusals.sharding import refuse_wrong_sharding
from vllm_plugin.targets.folders import write_problem
from vllm_plugin.worker.adoption import adopt, register_recurrent_layers
from vllm_plugin.worker.building import on_each_model
from vllm_plugin.worker.checkpoint.check import check_checkpoints, watching_checkpoints
from vllm_plugin.worker.checkpoint.sharded import CheckedShardedStateLoader, marking_experts
from vllm_plugin.worker.fusing import Fusion, outside_a_step, step_down
from vllm_plugin.worker.model_runner import TritonModelRunner
from vllm_plugin.worker.positions import cover_positions
from vllm_plugin.worker.precompile import Precompiler
from vllm_plugin.worker.reloading import remember_checkpoints


class TritonWorker(Worker):
    model_runner: TritonModelRunner
    precompiler: Precompiler | None = None  # on a target that compiles
    _has_built = False
    _checked_on_dummies: Fusion | None = None

    def _make_model_runner(self) -> TritonModelRunner:
        target = current_platform.target()
        self.kernel_runtime = target.configure_kernels(self.device)
        if self.rank == 0:
            device = current_platform.get_device_name(self.local_rank)
            logger.info("vllm-triton-platform %s: target %s, %s", __version__, target.name, device)
            if problem := write_problem("VLLM_CACHE_ROOT", envs.VLLM_CACHE_ROOT):
                logger.warning("%s Until then, each start is slower.", problem)
        return TritonModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        apply_patches(WORKER_PATCHES)
        if self.model_config.architecture == KIMI_LINEAR:
            apply_patches(KIMI_LINEAR_PATCHES)
        if self.lora_config is not None:
            apply_patches(LORA_PATCHES)
        if self.load_config.load_format == "instanttensor":
            apply_patches(INSTANTTENSOR_PATCHES)
        if self.load_config.load_format == "sharded_state":
            register_model_loader("sharded_state")(CheckedShardedStateLoader)
        register_recurrent_layers(self.model_config)
        # In this order, the trace also sees the tensors that a model's correction drops.
        with on_each_model(self._prepare), watching_checkpoints(self.vllm_config) as loads:
            super().load_model(*args, **kwargs)
        models = self._models()
        check_checkpoints(loads, models, self.model_config)
        remember_checkpoints(loads)
        for model in models:
            cover_positions(
                model, self.model_config.max_model_len, is_drafter=model is not models[0]
            )
        with outside_a_step(self.model_runner):
            if self.precompiler is not None:
                self.precompiler.start_on_sampler(self.model_runner)
                if self.vllm_config.quant_config is not None and len(models) > 1:
                    self.precompiler.start_on_drafter(models[1])
            self._fuse(models[0])

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        with marking_experts(self.model_runner.model):
            super().save_sharded_state(*args, **kwargs)

    def _prepare(self, model: nn.Module) -> None:
        """Do what needs the model but not its weights."""
        config, speculation = self.model_config, self.vllm_config.speculative_config
        if self._has_built and speculation.method == "draft_model":
            config = speculation.draft_model_config  # Other drafters go by their target's.
        correct_model(model, config)
        teach_quantised_names(model, config)
        if self._has_built:  # This is a drafter.
            return
        self._has_built = True
        refuse_wrong_sharding(model, config)
        # This refuses early. A quantised layer can be recognised only once it has its weights.
        if envs.VLLM_BATCH_INVARIANT and self.vllm_config.quant_config is None:
            adopt(model)
            self._recognise(model)
        if self.precompiler is not None:
            self.precompiler.start_before_weights(model)

    def _recognise(self, model: nn.Module) -> Fusion | None:
        try:
            return Fusion(model, self.vllm_config, self.device)
        except UnrecognisedError as reason:
            step_down(reason)
            return None

    def _precompile(self, model: nn.Module, fusion: Fusion | None) -> None:
        if self.precompiler is not None:
            self.precompiler.start_on_layers(model, fusion)
            self.precompiler.wait(shows_progress=self.rank == 0)

    def _fuse(self, model: nn.Module) -> None:
        fusion = self._recognise(model)
        self._precompile(model, fusion)
        if fusion is None:
            return
        try:
            fusion.install()
        except UnrecognisedError as reason:
            step_down(reason)
            self._precompile(model, None)
            return
        self.model_runner.last_layer = fusion.stack.last_layer
        if self.load_config.load_format == "dummy":
            self._checked_on_dummies = fusion

    def _models(self) -> list[nn.Module]:
        """Return the model, and then its drafter if it has one."""
        models = self.model_runner.get_model(), self.model_runner.get_draft_model()
        return [model for model in models if model is not None]
