"""The stage that tells LoRA's kernels each token's adapter."""

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.lora import AdapterManager, slots_of
from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.stage import Stage, Step


class SelectAdapters(Stage):
    """Fills the slot table from the requests' slots. One graph serves any mix of adapters, or none.

    vLLM's path fills the same table, and skips that while it trusts what it last wrote there.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._manager = AdapterManager(runner) if runner.lora_config else None
        self._loaded: list[int | None] = []  # as `set_requests` left the slots
        if self._manager is not None:
            rows = len(self._manager.slots.table)
            self._table = self._manager.slots.table.new_empty((rows, runner.max_num_reqs))

    def is_stale(self) -> bool:
        """Loading an adapter between two steps may evict one that is in use, or move it."""
        manager = self._manager
        return manager is not None and (manager.trusts_the_table or manager.loaded != self._loaded)

    def _load(self, manager: AdapterManager, requests: np.ndarray) -> np.ndarray:
        """Load these requests' adapters, and return the slot of each request."""
        runner, state = self.runner, self.runner.lora_state
        names = [runner.req_states.index_to_req_id[index] for index in requests.tolist()]
        runner.lora_manager.set_active_adapters(state.get_activate_loras(names), None)
        self._loaded = list(manager.loaded)
        manager.distrust_the_table()
        return slots_of(state.lora_ids[requests], self._loaded)

    def set_requests(self, requests: np.ndarray) -> None:
        if (manager := self._manager) is not None:
            slots, size = self._load(manager, requests), self.runner.max_num_reqs
            table = manager.slots.make_table(slots, slots, size, manager.vocab_size)
            async_tensor_h2d(table, out=self._table)

    def run(self, step: Step) -> None:
        if self._manager is None:
            return
        slots, requests = self._manager.slots, len(step.requests)
        by_request: torch.Tensor = slots.table[:, : len(step.tokens)].unflatten(1, (requests, -1))
        by_request.copy_(self._table[:, :requests, None])
        slots.is_active = True

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        if (manager := self._manager) is not None:
            slots = self._load(manager, batch.idx_mapping_np)
            by_token = slots.repeat(batch.num_scheduled_tokens)
            manager.slots.set_slots(by_token, slots, manager.vocab_size)
