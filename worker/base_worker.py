"""What the workers of all targets share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.vmm_driver import vmm_unavailable_reason
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin import __version__
from vllm_plugin.compat.model_corrections import correct_model
from vllm_plugin.compat.patches import (
    KIMI_LINEAR_PATCHES,
    LORA_PATCHES,
    WORKER_PATCHES,
    apply_patches,
)
from vllm_plugin.compat.quantised_names import teach_quantised_names
from vllm_plugin.compat.sleep import CacheAllocation, free_memory_of_a_cpu, register_sleep_backend
from vllm_plugin.errors import RefusedError
from vllm_plugin.fusions.parts import UnrecognisedError
from vllm_plugin.log import logger
from vllm_plugin.refusals.recurrent import KIMI_LINEAR
from vllm_plugin.targets.folders import write_problem
from vllm_plugin.worker.adoption import adopt, register_recurrent_layers
from vllm_plugin.worker.building import on_each_model
from vllm_plugin.worker.checkpoint.check import check_checkpoints, watching_checkpoints
from vllm_plugin.worker.fusing import Fusion, outside_a_step, step_down
from vllm_plugin.worker.lost_weights import LostWeights
from vllm_plugin.worker.model_runner import TritonModelRunner
from vllm_plugin.worker.positions import cover_positions
from vllm_plugin.worker.precompile import Precompiler
from vllm_plugin.worker.reloading import checked_reload, remember_checkpoints
from vllm_plugin.worker.sleep import SleepBackend
from vllm_plugin.worker.weight_update import WeightUpdate


class TritonWorker(Worker):
    model_runner: TritonModelRunner
    precompiler: Precompiler | None = None  # on a target that compiles
    _has_built = False
    _checked_on_dummies: Fusion | None = None
    _update: WeightUpdate | None = None
    _sleeper: SleepBackend | None = None  # with --enable-sleep-mode
    _lost: LostWeights | None = None  # from a sleep at level 2 until the next step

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
        if self.model_config.enable_sleep_mode:
            self._prepare_for_sleep()
        if self.model_config.architecture == KIMI_LINEAR:
            apply_patches(KIMI_LINEAR_PATCHES)
        if self.lora_config is not None:
            apply_patches(LORA_PATCHES)
        register_recurrent_layers(self.model_config)
        with watching_checkpoints(self.vllm_config) as loads, on_each_model(self._prepare):
            super().load_model(*args, **kwargs)
        models = [self.model_runner.get_model(), self.model_runner.get_draft_model()]
        models = [model for model in models if model is not None]
        check_checkpoints(loads, models, self.model_config)
        remember_checkpoints(loads)
        for model in models:
            cover_positions(
                model, self.model_config.max_model_len, is_drafter=model is not models[0]
            )
        with outside_a_step(self.model_runner):
            if self.precompiler is not None:
                self.precompiler.start_on_sampler(self.model_runner)
            self._fuse(models[0])
        if self._sleeper is not None:
            self._sleeper.adopt_weights(models, self.device)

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
        self.model_runner.has_fused_layers = True
        if self.load_config.load_format == "dummy":
            self._checked_on_dummies = fusion

    def reload_weights(self, weights_iterator: Any = None, *args: Any, **kwargs: Any) -> None:
        self._need_awake_weights()
        with (
            self._lost_again_on_failure(),
            checked_reload(self.model_runner, whole=weights_iterator is None),
        ):
            super().reload_weights(weights_iterator, *args, **kwargs)
        self._after_new_weights()

    def start_weight_update(self) -> None:
        self._need_awake_weights()
        super().start_weight_update()
        self._update = WeightUpdate(self)

    def start_draft_weight_update(self) -> None:
        self._need_awake_weights()
        super().start_draft_weight_update()
        self._update = WeightUpdate(self)

    def update_weights(self, update_info: Any) -> None:
        update, self._update = self._update, None  # A failure ends it.
        with update.receiving() if update else contextlib.nullcontext():
            super().update_weights(update_info)
        self._update = update

    def finish_weight_update(self) -> None:
        update, self._update = self._update, None
        whole = self._lost is not None and not self.model_config.sleep_preserve_parameter_names
        checks = update.finishing(whole=whole) if update else contextlib.nullcontext()
        with self._lost_again_on_failure(), checks:
            super().finish_weight_update()
        self._after_new_weights()

    def _after_new_weights(self) -> None:
        if self._lost is not None and not self._lost.names():
            self._lost = None
        if self._checked_on_dummies is not None:  # Those are too small to show every difference.
            with outside_a_step(self.model_runner):
                self._checked_on_dummies.check_again()

    def _prepare_for_sleep(self) -> None:
        if self.device.type != "cpu" and (reason := vmm_unavailable_reason()):
            what = f"--enable-sleep-mode without the driver's virtual-memory calls ({reason})"
            raise RefusedError([(what, "Drop the flag")])
        register_sleep_backend()
        self._sleeper = self.sleep_mode_backend

    def _need_sleeper(self) -> SleepBackend:
        if self._sleeper is None:
            raise RuntimeError("This engine cannot sleep. Start it with --enable-sleep-mode.")
        return self._sleeper

    def _need_awake_weights(self) -> None:
        if self._sleeper is not None and self._sleeper.are_weights_asleep:
            raise RuntimeError('The weights are asleep. Call wake_up(tags=["weights"]) first.')

    @contextlib.contextmanager
    def _lost_again_on_failure(self) -> Iterator[None]:
        """A failed load may have replaced a weight's mark, and not the rest of that weight."""
        try:
            yield
        except Exception:
            if self._lost is not None:
                self._lost.mark()
            raise

    def sleep(self, level: int = 1) -> None:
        sleeper = self._need_sleeper()
        if self._update is not None:
            raise RuntimeError("A weight update is under way. Finish it before the engine sleeps.")
        with contextlib.ExitStack() as stack:
            if self.device.type == "cpu":
                stack.enter_context(free_memory_of_a_cpu(lambda: sleeper.released_bytes))
            super().sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        sleeper = self._need_sleeper()
        were_asleep = sleeper.are_weights_asleep
        super().wake_up(tags)
        if were_asleep and not sleeper.are_weights_asleep and sleeper.discarded:
            self._lost = LostWeights(self.get_model(), sleeper.discarded)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._lost is not None and scheduler_output.total_num_scheduled_tokens:
            self._lost.check()
            self._lost = None
        return super().execute_model(scheduler_output)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[Any]:
        """Use none of vLLM's pools, which live in a compiled extension."""
        if tag == "kv_cache" and self._sleeper is not None:
            return CacheAllocation(self._sleeper.allocate_cache)
        return contextlib.nullcontext()
