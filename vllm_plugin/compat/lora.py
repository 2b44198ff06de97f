"""What the plugin needs of vLLM's LoRA, in private names or where releases differ."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm.lora.layers import ColumnParallelLinearWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import DEFAULT_LANGUAGE_WRAPPER_KEY, LoRAModelManager
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.lora.punica_wrapper.utils import convert_mapping
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer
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


def _is_left_out_on_purpose(manager: LoRAModelManager, part: str, absent: set[str]) -> bool:
    """Tell whether a flag turns off the layer that a part is for, or another rank has it."""
    layer = re.sub(r"(?<=\.experts)\..*", "", part)
    is_for_a_tower = manager._get_punica_wrapper(part) is None
    return (
        not manager._match_target_modules(layer)
        or part.rpartition(".")[2] in vars(manager).get("disabled_embedding_modules", ())
        or (is_for_a_tower and not part.startswith("model.layers."))  # as in a text-only adapter
        or any(f".{name}." in f".{part}." for name in absent)
    )


def lost_parts(manager: LoRAModelManager, adapter: LoRAModel) -> list[str]:
    """Name the parts of an adapter that would change the answers, and that no layer takes.

    vLLM checks only the last word of a part's name, and then looks each layer up by all of its own.
    """
    names = [*manager.modules, *(name for each in manager.packed_modules.values() for name in each)]
    names += [f"{name}.base_layer" for name in manager.modules if name.endswith(".experts")]
    taken = {id(manager._get_lora_layer_weights(adapter, name)) for name in names}
    absent = {
        re.sub(r".*\.(?=\D)", "", name)  # such as "layers.5", since the prefixes may differ
        for name, module in manager.model.named_modules()
        if isinstance(module, PPMissingLayer | StageMissingLayer)
    }
    return [
        name
        for name, part in adapter.loras.items()
        if id(part) not in taken
        and not _is_left_out_on_purpose(manager, name, absent)
        and part.lora_b.any()
    ]


def parts_of_another_width(manager: LoRAModelManager, adapter: LoRAModel) -> Iterator[str]:
    """Name those whose A is not as wide as its layer's input. vLLM fills a narrow one with 0."""
    for layer_name, layer in manager.modules.items():
        if isinstance(layer, ColumnParallelLinearWithLoRA):  # No rank has less than all inputs.
            for name in manager.packed_modules.get(layer_name, [layer_name]):
                part = manager._get_lora_layer_weights(adapter, name)
                if part is not None and part.lora_a.shape[-1] != layer.base_layer.input_size:
                    yield name


def has_half_of_stacked_experts(manager: LoRAModelManager, adapter: LoRAModel) -> bool:
    """Tell whether it has only one of their two matrices. PEFT names the other `base_layer`."""

    def has_stacked(name: str) -> bool:
        part = manager._get_lora_layer_weights(adapter, name)
        return part is not None and torch.is_tensor(part.lora_b)

    experts = (name for name in manager.modules if name.endswith(".experts"))
    return any(has_stacked(name) and not has_stacked(f"{name}.base_layer") for name in experts)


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
