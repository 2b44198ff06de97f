"""A worker whose weights can be replaced, and that can sleep in between."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.utils.vmm_driver import vmm_unavailable_reason

from vllm_plugin.compat.sleep import (
    CacheAllocation,
    cache_size_kept_on_failure,
    free_memory_of_a_cpu,
    free_memory_of_a_shared_card,
    register_sleep_backend,
)
from vllm_plugin.errors import RefusedError
from vllm_plugin.worker.base_worker import TritonWorker
from vllm_plugin.worker.fusing import outside_a_step
from vllm_plugin.worker.lost_weights import DUMMIES, SLEEP, LostWeights
from vllm_plugin.worker.reloading import checked_reload
from vllm_plugin.worker.sleep import SleepBackend
from vllm_plugin.worker.weight_update import WeightUpdate


class UpdatableWorker(TritonWorker):
    _update: WeightUpdate | None = None
    _sleeper: SleepBackend | None = None  # with --enable-sleep-mode
    _lost: LostWeights | None = None  # until they are replaced, or the next step
    _has_dummies = False  # until the first reload or update

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        register_sleep_backend()
        if self.model_config.enable_sleep_mode:
            self._prepare_for_sleep()
        super().load_model(*args, **kwargs)
        self._has_dummies = self.load_config.load_format == "dummy"
        if self._sleeper is not None:
            self._sleeper.adopt_weights(self._models(), self.device)

    def _prepare(self, model: nn.Module) -> None:
        super()._prepare(model)
        record_metadata_for_reloading(model)  # A correction may have changed a parameter's dtype.

    def reload_weights(self, weights_iterator: Any = None, *args: Any, **kwargs: Any) -> None:
        self._need_awake_weights()
        self._give_up_dummies()
        with (
            self._lost_again_on_failure(),
            checked_reload(self.model_runner, whole=weights_iterator is None),
        ):
            super().reload_weights(weights_iterator, *args, **kwargs)
        self._after_new_weights()

    def start_weight_update(self) -> None:
        self._need_awake_weights()
        self._check_weight_transfer_engine()
        self._give_up_dummies()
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
        has_slept = self._lost is not None and self._lost.cause == SLEEP
        whole = has_slept and not self.model_config.sleep_preserve_parameter_names
        checks = update.finishing(whole=whole) if update else contextlib.nullcontext()
        with self._lost_again_on_failure(), checks:
            super().finish_weight_update()
        self._after_new_weights()

    def _give_up_dummies(self) -> None:
        """Without a first checkpoint, nothing else tells what the first real weights lack."""
        if self._has_dummies and self._lost is None:
            model = self.get_model()
            matrices = (each for each in model.parameters() if each.ndim > 1)
            storages = {each.untyped_storage().data_ptr() for each in matrices}
            self._lost = LostWeights(model, storages, DUMMIES)
        self._has_dummies = False

    def _after_new_weights(self) -> None:
        self.model_runner.quantised_drafter.refresh()
        if self._lost is not None and not self._lost.names():
            self._lost = None
        if self._checked_on_dummies is not None:  # Those are too small to show every difference.
            with outside_a_step(self.model_runner):
                self._checked_on_dummies.check_again()

    def _prepare_for_sleep(self) -> None:
        if self.device.type != "cpu" and (reason := vmm_unavailable_reason()):
            what = f"--enable-sleep-mode without the driver's virtual-memory calls ({reason})"
            raise RefusedError([(what, "Drop the flag")])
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
        if self.device.type == "cpu":
            readings = free_memory_of_a_cpu(lambda: sleeper.released_bytes)
        else:
            readings = free_memory_of_a_shared_card()
        with readings:
            super().sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        sleeper: SleepBackend = self.sleep_mode_backend
        were_asleep = sleeper.are_weights_asleep
        try:
            with cache_size_kept_on_failure(self.model_runner):
                super().wake_up(tags)
        finally:  # The weights may fit beside a trainer, and the cache not.
            if were_asleep and not sleeper.are_weights_asleep and sleeper.discarded:
                self._lost = LostWeights(self.get_model(), sleeper.discarded, SLEEP)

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
