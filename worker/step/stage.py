"""What a stage of the fast step is, and what stages hand to one another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.batch import Batch
from vllm_plugin.ops.step.decode_state import DecodeState


@dataclass
class Step:
    """One decode step on the device, with a row for each request. Stages fill it in turn."""

    requests: torch.Tensor  # each row's request index, or -1 for padding
    cascade: bool  # whether attention reads shared prefixes once
    graph_mode: CUDAGraphMode
    state: DecodeState  # of all requests
    tokens: torch.Tensor = field(init=False)
    positions: torch.Tensor = field(init=False)
    seq_lens: torch.Tensor = field(init=False)
    rotary_positions: torch.Tensor = field(init=False)  # those that the model is given
    batches: list[Batch] = field(default_factory=list)  # by KV-cache group
    attn_metadata: dict[str, Any] = field(default_factory=dict)  # by layer name
    slot_mappings: dict[str, torch.Tensor] = field(default_factory=dict)
    hidden_states: torch.Tensor = field(init=False)
    logits: torch.Tensor = field(init=False)
    sampled: torch.Tensor = field(init=False)


class Stage(ABC):
    """A part of a decode step. It is built only if all of the runner's per-step work is claimed."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner = runner

    @staticmethod
    def claims(component: object) -> bool:
        """Tell whether this stage does all that a component of vLLM's runner does in a decode step.

        Claim exact classes: a subclass may do more.
        """
        return False

    def admits(self, requests: np.ndarray) -> bool:
        """Tell whether it can serve these request indices. If not, vLLM's path takes the batch."""
        return True

    def set_requests(self, requests: np.ndarray) -> None:  # noqa: B027
        """Write to fixed buffers what the device needs to know of the next steps' requests."""

    def plan_groups(self, step: Step) -> None:
        """Give their metadata to the layers whose builder this stage claims."""
        for batch, groups in zip(step.batches, self.runner.attn_groups, strict=True):
            for group in groups:
                if self.claims(builder := group.metadata_builders[0]):
                    step.attn_metadata |= dict.fromkeys(group.layer_names, builder.plan(batch))

    @abstractmethod
    def run(self, step: Step) -> None:
        """Launch its kernels. A graph replays them, so they must read only fixed addresses."""
