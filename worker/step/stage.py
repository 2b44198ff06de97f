"""What a stage of the fast step is, and what stages hand to one another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.batch import Batch
from vllm_plugin.ops.sampling.drafts import Verdict
from vllm_plugin.ops.sampling.rules import Grammars
from vllm_plugin.ops.step.decode_state import DecodeState
from vllm_plugin.worker.step.mixed_batch import MixedBatch


@dataclass
class Step:
    """One step on the device. Stages fill it in turn.

    Each request has `state.width` tokens in a row: its last one, and then its drafts. In a mixed
    step, that holds only from the logits on.
    """

    requests: torch.Tensor  # the request indices, with -1 for padding
    token_requests: torch.Tensor  # the same for each token
    cascade: bool  # whether attention reads shared prefixes once
    graph_mode: CUDAGraphMode
    state: DecodeState  # of all requests
    grammars: Grammars | None = None  # set where the requests' sampling rules apply
    query_starts: torch.Tensor = field(init=False)
    drafted: torch.Tensor = field(init=False)  # `tokens`, but with -1 for a missing draft
    tokens: torch.Tensor = field(init=False)
    positions: torch.Tensor = field(init=False)
    seq_lens: torch.Tensor = field(init=False)
    rotary_positions: torch.Tensor = field(init=False)  # those that the model is given
    batches: list[Batch] = field(default_factory=list)  # by KV-cache group
    attn_metadata: dict[str, Any] = field(default_factory=dict)  # by layer name
    slot_mappings: dict[str, torch.Tensor] = field(default_factory=dict)
    hidden_states: torch.Tensor = field(init=False)
    aux_hidden_states: list[torch.Tensor] | None = None  # of the layers that a drafter reads
    logits: torch.Tensor = field(init=False)
    sampled: torch.Tensor = field(init=False)  # a token for each row of logits
    verdict: Verdict = field(init=False)  # only with drafts


class Stage(ABC):
    """A part of a step. It is built only if all of the runner's per-step work is claimed."""

    objection = ""  # what the requests have that `admits` turns away, as the metrics name it

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner = runner
        self.width: int = runner.decode_query_len  # the tokens of each request

    @staticmethod
    def claims(component: object) -> bool:
        """Tell whether this stage does all that a component of vLLM's runner does in a step.

        Claim exact classes: a subclass may do more.
        """
        return False

    def admits(self, requests: np.ndarray) -> bool:
        """Tell whether it can serve these request indices. If not, vLLM's path takes the batch."""
        return True

    def admits_arrivals(self) -> bool:
        """Tell whether `admits` holds for any new request. Those have no index to ask about yet."""
        return True

    def set_requests(self, requests: np.ndarray) -> None:  # noqa: B027
        """Write to fixed buffers what the device needs to know of the next decodes' requests."""

    def is_stale(self) -> bool:
        """Tell whether `set_requests` must run again for the same requests. Every step asks."""
        return False

    def plan_groups(self, step: Step, plan: Callable[[Any, Batch], Any]) -> None:
        """Give `plan(builder, batch)` to the layers whose builder this stage claims."""
        for batch, groups in zip(step.batches, self.runner.attn_groups, strict=True):
            for group in groups:
                if self.claims(builder := group.metadata_builders[0]):
                    step.attn_metadata |= dict.fromkeys(group.layer_names, plan(builder, batch))

    @abstractmethod
    def run(self, step: Step) -> None:
        """Launch its kernels. A graph replays them, so they must read only fixed addresses."""

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        """Launch the kernels of a stage before the logits, for a step that holds prompt tokens."""
        raise NotImplementedError(f"{type(self).__name__} cannot serve a step with prompt tokens")
