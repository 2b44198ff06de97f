"""What a stage of the fast step is, and what stages hand to one another."""

from abc import ABC, abstractmethod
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


@dataclass
class Step:
    """One decode step on the device. Stages fill it in turn.

    Each request has `state.width` tokens in a row: its last one, and then its drafts.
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
    """A part of a decode step. It is built only if all of the runner's per-step work is claimed."""

    objection = ""  # what the requests have that `admits` turns away, as the metrics name it

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner = runner
        self.width: int = runner.decode_query_len  # the tokens of each request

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

    def is_stale(self) -> bool:
        """Tell whether `set_requests` must run again for the same requests. Every step asks."""
        return False

    def plan_groups(self, step: Step, *arguments: Any) -> None:
        """Give their metadata to the layers whose builder this stage claims."""
        for batch, groups in zip(step.batches, self.runner.attn_groups, strict=True):
            for group in groups:
                if self.claims(builder := group.metadata_builders[0]):
                    plan = builder.plan(batch, *arguments)
                    step.attn_metadata |= dict.fromkeys(group.layer_names, plan)

    @abstractmethod
    def run(self, step: Step) -> None:
        """Launch its kernels. A graph replays them, so they must read only fixed addresses."""
