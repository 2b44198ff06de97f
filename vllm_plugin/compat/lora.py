"""What the plugin needs of vLLM's LoRA, in private names or where releases differ."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm.lora.model_manager import DEFAULT_LANGUAGE_WRAPPER_KEY
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.lora.punica_wrapper.utils import convert_mapping
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d

# Before vLLM 0.36, the embedding reads the first row of a slot, and not the slot.
_EMBEDDING_READS_ROWS = "vocab_size" in inspect.signature(convert_mapping).parameters


class SlotTable(PunicaWrapperBase):
    """The adapters' slots for a batch, at a fixed address that vLLM's own layers read too.

    The rows of `table` are for the tokens, for the rows of logits, and for the embedding.
    """

    def __init__(
        self, max_num_batched_tokens: int, max_batches: int, device: torch.device, **kwargs: Any
    ) -> None:
        super().__init__(max_num_batched_tokens, max_batches, device)
        size = round_up(max_num_batched_tokens, 16)  # so that each row is aligned
        self.table = torch.empty((3, size), dtype=torch.int32, device=device)
        self.token_slots, self.logit_slots, self._embeddings_indices = self.table
        self._token_lora_indices, self._sampler_indices = self.token_slots, self.logit_slots
        self.set_slots([], [])

    @staticmethod
    def make_table(tokens: Any, logits: Any, size: int, vocab_size: int) -> np.ndarray:
        """Lay out these slots as `table` holds them, padded to `size` with no adapter."""
        table = np.full((3, size), -1, np.int32)
        table[0, : len(tokens)], table[1, : len(logits)] = tokens, logits
        table[2] = table[0].clip(min=0) * (vocab_size if _EMBEDDING_READS_ROWS else 1)
        return table

    def set_slots(self, tokens: Any, logits: Any, vocab_size: int = 0) -> None:
        """Give the device the slots of the tokens and of the rows of logits; -1 is none."""
        table = self.make_table(tokens, logits, self.table.shape[1], vocab_size)
        async_tensor_h2d(table, out=self.table)
        self.indices_len[:] = len(tokens), len(logits), len(logits), len(tokens)
        self.is_active = bool((table[:2] >= 0).any())  # If not, no kernel of LoRA's is launched.

    def select_full_heads(self, *args: torch.Tensor) -> torch.Tensor:
        """Take an adapter's own classification head for the rows whose adapter has one."""
        return self._select_full_linear_output(*args)


def slots_of(ids: Sequence[int] | np.ndarray, loaded: Sequence[int | None]) -> np.ndarray:
    """Map adapter ids to their slots, and 0, which is no adapter, to -1."""
    distinct, index = np.unique(np.asarray(ids, np.int64), return_inverse=True)
    slots = [loaded.index(each) if each > 0 else -1 for each in distinct.tolist()]
    return np.array(slots, np.int32)[index]


class AdapterManager:
    """vLLM's manager of a runner's adapters, for a step that fills the slot table by itself."""

    def __init__(self, runner: Any) -> None:
        self._manager = manager = runner.lora_manager._adapter_manager
        key = manager.mm_mapping.language_model[0] if manager.supports_mm else None
        self.slots: SlotTable = manager.punica_wrapper_mapping[key or DEFAULT_LANGUAGE_WRAPPER_KEY]
        self.vocab_size: int = manager.vocab_size

    @property
    def loaded(self) -> list[int | None]:
        """The id of the adapter in each slot."""
        return self._manager.lora_index_to_id

    @property
    def trusts_the_table(self) -> bool:
        """Whether vLLM would skip writing the table for a batch like its last one."""
        return self._manager._last_mapping is not None

    def distrust_the_table(self) -> None:
        self._manager._last_mapping = None


class _ExpertsKernel(LoRAExpertsMixin):
    """Stands in for the modular kernel to which vLLM's wrapper hands the experts' adapters."""

    def __init__(self, routed: Any) -> None:
        self._routed, self.moe_config = routed, routed.moe_config
        self.impl = object.__new__(FusedMoEKernelModularImpl)
        self.fused_experts, self.prepare_finalize = self, SimpleNamespace()

    def set_lora_context(self, ctx: Any) -> None:
        self._routed.lora_context = ctx


def wrap_without_a_modular_kernel(build: Callable[..., None], wrapper: Any, runner: Any) -> None:
    """Build vLLM's LoRA wrapper around experts that keep their method, and get a `lora_context`."""
    routed = runner.routed_experts
    method = routed.quant_method
    with mock.patch.object(method, "moe_kernel", _ExpertsKernel(routed)):
        build(wrapper, runner)
    runner._replace_quant_method(method)
