"""`--load-format sharded_state`, with a check of each rank's files.

vLLM's loader copies a tensor that is too small into a corner of its parameter, and only warns.
Its kernels may also reorder experts' rows before a save, which no shape shows.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import ShardedStateLoader

from vllm_plugin.errors import UnsupportedError

_MARK = "experts_in_checkpoint_order"


def _has_experts(model: nn.Module) -> bool:
    return any(isinstance(layer, RoutedExperts) for layer in model.modules())


@contextlib.contextmanager
def marking_experts(model: nn.Module) -> Iterator[None]:
    """Inside the block, the state of a model with experts says that their rows are in order."""
    model.register_buffer(_MARK, torch.ones(1) if _has_experts(model) else None)
    try:
        yield
    finally:
        delattr(model, _MARK)


def _mismatch(problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"The sharded state does not match the model: {problem}. Pass the --tensor-parallel-size "
        "and other parallelism that it was saved with, or save it again."
    )


class CheckedShardedStateLoader(ShardedStateLoader):
    _shapes: dict[str, torch.Size]
    _needs_mark: bool

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._needs_mark = _has_experts(model)
        super().load_weights(model, model_config)

    def iterate_over_files(self, paths: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in super().iterate_over_files(paths):
            if name == _MARK:
                self._needs_mark = False
                continue
            if ".base_layer." in name:
                raise UnsupportedError(
                    "The sharded state was saved with --enable-lora, which renames the tensors. "
                    "Save it without that flag, which is needed only when serving."
                )
            if (shape := self._shapes.get(name)) is None:
                raise _mismatch(f"the model has no {name}")
            if tensor.shape != shape:
                raise _mismatch(f"{name} has the shape {list(tensor.shape)}, not {list(shape)}")
            yield name, tensor
        if self._needs_mark:
            raise UnsupportedError(
                "vllm-triton-platform did not save this sharded state, so its experts may be laid "
                "out for other kernels. Serve the checkpoint itself, and save the state from that."
            )
