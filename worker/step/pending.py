"""A fast step's output, which vLLM collects once the device has ended the step."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsTensors,
    ModelRunnerOutput,
)

Addition = Callable[[ModelRunnerOutput], None]  # It runs once the step has ended.


class PendingTokens(AsyncModelRunnerOutput):
    """The output of a step that may still be running. Each of `additions` then adds to it."""

    def __init__(
        self,
        output: ModelRunnerOutput,
        tokens: np.ndarray,
        logprobs: LogprobsTensors | None,
        additions: Sequence[Addition],
    ) -> None:
        self.model_runner_output, self._tokens, self._logprobs = output, tokens, logprobs
        self._additions = additions
        self._ended = torch.Event(blocking=True)
        self._ended.record()

    def get_output(self) -> ModelRunnerOutput:
        self._ended.synchronize()
        output, (rows, width) = self.model_runner_output, self._tokens.shape
        output.sampled_token_ids = self._tokens.tolist()
        starts = None
        if width > 1:
            counts = (self._tokens >= 0).sum(1).tolist()
            for tokens, count in zip(output.sampled_token_ids, counts, strict=True):
                del tokens[count:]
            starts = list(range(0, (rows + 1) * width, width))
        if self._logprobs is not None:
            output.logprobs = self._logprobs.tolists(starts)
        for add in self._additions:
            add(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.model_runner_output.kv_connector_output
