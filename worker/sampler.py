"""vLLM's sampler with our kernels for sampling and for logprobs.

vLLM's logits processors keep each request's penalties, biases and bad words. On vLLM's path they
also apply them; the fast step does that with `DeviceRules`.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_plugin import ops
from vllm_plugin.worker.rules import DeviceRules


class LogprobsWanted(NamedTuple):
    """The most that any request of a batch asks for, beside its sampled token's."""

    top: int  # of the best tokens
    named: int  # of `logprob_token_ids`


class CustomProcessor(LogitsProcessor):
    """A user's logits processor, and the requests on which it has said that it acts."""

    def __init__(self, processor: LogitsProcessor, max_num_reqs: int) -> None:
        self._processor, self.acts_on = processor, np.zeros(max_num_reqs, bool)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        acts: bool = self._processor.add_request(req_idx, sampling_params)
        self.acts_on[req_idx] = acts
        return acts

    def apply_staged_writes(self) -> None:
        self._processor.apply_staged_writes()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        return self._processor.apply(logits, ctx)


class DeviceSettings(SamplingStates):
    """Each request's settings, at device addresses that a graph can keep. vLLM's own rotate.

    Our kernel applies them, so they give the rest of the sampler no reason to touch the logits.
    """

    def __init__(self, max_num_reqs: int, vocab_size: int, device: torch.device) -> None:
        super().__init__(max_num_reqs, vocab_size)
        # Seeds come first, for their alignment.
        self._fields = self.seeds, self.temperature, self.top_k, self.top_p, self.min_p
        sizes = [field.np.nbytes for field in self._fields]
        self._bytes = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        parts = zip(self._bytes.split(sizes), self._fields, strict=True)
        self.on_device = [part.view(field.dtype) for part, field in parts]
        self._changed = False

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        if sampling_params.seed is not None:  # vLLM adds to it for each of `n`, even past int64.
            sampling_params.seed = ctypes.c_int64(sampling_params.seed).value
        super().add_request(req_idx, sampling_params)
        self._changed = True
        return False

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self._changed:
            self._changed = False
            packed = np.concatenate([field.np.view(np.uint8) for field in self._fields])
            async_tensor_h2d(packed, out=self._bytes)

    def masks_logits(self, req_idx: int) -> bool:
        return False

    def apply_temperature(self, *args: Any, **kwargs: Any) -> None:
        pass

    def apply_min_p(self, *args: Any, **kwargs: Any) -> None:
        pass


class TritonSampler(Sampler):
    sampling_states: DeviceSettings

    @staticmethod
    def can_replace(sampler: Any) -> bool:
        """Tell whether nothing needs the filtered logits, which our kernel never writes."""
        return (
            type(sampler) is Sampler
            and sampler.logprobs_mode == "raw_logprobs"
            and not sampler.return_sampling_mask
            and not sampler.use_fp64_gumbel
            and sampler.trace_replay_state is None
        )

    def __init__(self, replaced: Sampler, device: torch.device) -> None:
        """Take over the sampler that the runner built, since it has no hook for the class."""
        requests, vocab_size = replaced.req_states.max_num_reqs, replaced.sampling_states.vocab_size
        replaced.sampling_states = DeviceSettings(requests, vocab_size, device)
        self.rules = DeviceRules(replaced, device)
        built_in, custom = replaced.logits_processors[:3], replaced.logits_processors[3:]
        self.custom_processors = [CustomProcessor(each, requests) for each in custom]
        replaced.logits_processors = [*built_in, *self.custom_processors]
        self.__dict__.update(vars(replaced))
        self._rules_changed = False

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        had_rules = self.needs_logits_processing[req_idx]
        super().add_request(req_idx, sampling_params)
        self._rules_changed |= bool(had_rules or self.needs_logits_processing[req_idx])

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self._rules_changed:
            self._rules_changed = False
            self.rules.publish()

    def sample_logits(
        self, logits: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """Sample a token from each row, by the settings of its request index."""
        seeds, temperature, top_k, top_p, min_p = self.sampling_states.on_device
        return ops.sample(
            logits, temperature, top_k, top_p, seeds, positions, min_p=min_p, slots=requests
        )

    def logprobs_wanted(self, requests: np.ndarray) -> LogprobsWanted | None:
        top = self.sampling_states.max_num_logprobs(requests)
        named = self.logprob_token_ids_state.max_num_token_ids(requests)
        return LogprobsWanted(max(top, 0), named) if top >= 0 or named else None

    def logprobs_for(
        self, logits: torch.Tensor, sampled: torch.Tensor, requests: torch.Tensor,
        wanted: LogprobsWanted,
    ) -> LogprobsTensors:  # fmt: skip
        """Return each row's logprobs: of its sampled token, then of those it names, or the best.

        A row with fewer than another is filled up with token 0 at minus infinity.
        """
        (top, named), tokens = wanted, sampled.view(-1, 1)
        if top:
            tokens = torch.cat([tokens, logits.topk(top).indices], dim=1)
        if not named:
            return LogprobsTensors(tokens, *ops.log_probabilities(logits, tokens))
        state, width = self.logprob_token_ids_state, max(top, named)
        counts, theirs = state.num_token_ids.gpu[requests, None], state.token_ids.gpu[requests]
        tokens = F.pad(tokens, (0, width - top))
        tokens[:, 1 : 1 + named] = theirs[:, :named].where(counts > 0, tokens[:, 1 : 1 + named])
        is_filler = torch.arange(1 + width, device=logits.device) > counts.where(counts > 0, top)
        logprobs, ranks = ops.log_probabilities(logits, tokens.masked_fill_(is_filler, 0))
        return LogprobsTensors(tokens, logprobs.masked_fill_(is_filler, -torch.inf), ranks)

    def sample(
        self,
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        pos: torch.Tensor,
        *args: Any,
        return_logprobs: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        batch = expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *args
        logits = self.apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
        return self.sample_logits(logits, expanded_idx_mapping, pos), logits

    def get_logprobs_dims(self, *args: Any, **kwargs: Any) -> None:
        """Ask vLLM for no logprobs: its kernels compile for each number, and round differently."""

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        output = super().__call__(logits, input_batch)
        if wanted := self.logprobs_wanted(input_batch.idx_mapping_np):
            rows = logits, output.sampled_token_ids, input_batch.expanded_idx_mapping
            output.logprobs_tensors = self.logprobs_for(*rows, wanted)
        return output
