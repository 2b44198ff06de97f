"""The stage that proposes the next step's drafts, with vLLM's drafter inside our graph."""

from typing import Any

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin.compat.drafters import is_plain_chain
from vllm_plugin.compat.runner import drafting
from vllm_plugin.ops.step.rows import scatter_rows
from vllm_plugin.worker.step.draft_chain import DraftChain
from vllm_plugin.worker.step.input_batch import as_input_batch
from vllm_plugin.worker.step.stage import Stage, Step

# These write no KV for a request index of -1, and read only `last_sampled` at it.
_SKIP_PADDING = EagleSpeculator, MTPSpeculator, Gemma4Speculator, StandaloneARSpeculator
# These need a valid index. DFlash writes no KV for padding, whose row has only the null block.
_NEED_AN_INDEX = NgramGPUSpeculator, DFlashSpeculator
_MARGIN = 4  # entries before the first request's, which keep the alignment


class Draft(Stage):
    """Runs the drafter. Each one above only launches kernels, whatever the requests' lengths."""

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        size = _MARGIN + runner.max_num_reqs
        self._last_tokens = torch.zeros(size, dtype=torch.int32, device=runner.device)[_MARGIN:]
        self._chain = DraftChain(runner) if is_plain_chain(runner.speculator) else None

    @staticmethod
    def claims(component: Any) -> bool:
        if type(component) is StandaloneARSpeculator and component.draft_model_config.use_mla:
            return False  # Its first pass has one token more than MLA plans without the host.
        return type(component) in _SKIP_PADDING + _NEED_AN_INDEX

    def _propose_as_vllm(self, step: Step) -> torch.Tensor:
        runner, drafter = self.runner, self.runner.speculator
        requests = step.requests if type(drafter) in _SKIP_PADDING else step.requests.clamp(min=0)
        seeds, temperature, *_ = runner.sampler.sampling_states.on_device
        return drafter.propose(
            as_input_batch(step, requests, runner.max_model_len),
            step.attn_metadata,
            step.slot_mappings,
            get_drafter_hidden_states(runner.model, step.hidden_states),
            step.aux_hidden_states,
            step.verdict.num_sampled,
            step.verdict.num_rejected,
            self._last_tokens.copy_(step.state.last_tokens.flatten()),
            runner.req_states.next_prefill_tokens,
            temperature,
            seeds,
            is_profile=True,  # so that it launches its kernels, and replays no graph of its own
        )

    def run(self, step: Step) -> None:
        if step.state.drafts is None:
            return
        with drafting(self.runner), self.runner.quantised_drafter.in_use():
            if self._chain is not None:
                self._chain.propose(step)
            else:
                scatter_rows(step.state.drafts, step.requests, self._propose_as_vllm(step))
