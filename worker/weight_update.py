"""The checks of a reload, for weights that a trainer sends through `--weight-transfer-config`."""

import contextlib
from collections.abc import Iterator

from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin.compat.reloads import abandon_reload, end_weight_update
from vllm_plugin.worker.reloading import Arrivals, keep_scales, scales_in_graphs


class WeightUpdate:
    """The update that a worker has just started. Its chunks may split a layer."""

    def __init__(self, worker: Worker) -> None:
        engine = worker.weight_transfer_engine
        self._worker, self._model_config = worker, engine.model_config
        self._arrivals = Arrivals(engine.model)
        self._scales = scales_in_graphs(worker.model_runner)

    @contextlib.contextmanager
    def _ended_by_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            with set_current_vllm_config(self._worker.vllm_config):
                abandon_reload(self._arrivals.model, self._model_config)
                end_weight_update(self._worker)
            raise

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Check the chunk that is loaded inside the block."""
        with self._ended_by_failure(), self._arrivals.noted():
            yield

    @contextlib.contextmanager
    def finishing(self, *, whole: bool) -> Iterator[None]:
        """Check the update that is finished inside the block. If `whole`, it may lack nothing."""
        is_target = self._arrivals.model is self._worker.get_model()
        with self._ended_by_failure():
            # NCCL's load plan writes past `load_weights`, and checks the names itself.
            self._arrivals.check(whole and is_target and bool(self._arrivals.seen))
            yield
        keep_scales(self._scales)
