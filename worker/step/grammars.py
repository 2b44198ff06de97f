"""The masks of structured output, which the scheduler computes while the model runs."""

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput

from vllm_plugin.ops.sampling.rules import Grammars
from vllm_plugin.ops.shapes import ceil_div


class GrammarMasks:
    """Fixed buffers for one step's masks. Copies to them are in stream order, so none is early."""

    def __init__(self, requests: int, width: int, vocab_size: int, device: torch.device) -> None:
        words = ceil_div(vocab_size, 32)
        self.on_device = Grammars(
            torch.full((requests,), -1, dtype=torch.int32, device=device),
            torch.zeros((requests, width, words), dtype=torch.int32, device=device),
        )
        self._indices: list[int] = []  # what the device has; none is as good as all -1

    def write(self, output: GrammarOutput | None, request_ids: list[str]) -> None:
        """Give the device the masks of a batch of these requests."""
        indices = []
        if output is not None:
            index_of = {name: i for i, name in enumerate(output.structured_output_request_ids)}
            indices = [index_of.get(name, -1) for name in request_ids]
            masks = self.on_device.bits[: len(index_of)].flatten(0, 1)
            # The scheduler's may be pinned, and would then be read after it has been refilled.
            async_tensor_h2d(output.grammar_bitmask.copy(), out=masks)
        if indices != self._indices:
            self._indices = indices
            padded = np.full(len(self.on_device.indices), -1, np.int32)
            padded[: len(indices)] = indices
            async_tensor_h2d(padded, out=self.on_device.indices)
