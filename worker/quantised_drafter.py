"""INT8 copies of an EAGLE or MTP drafter's matrices, which small batches read in half the time.

Every draft is verified, so rounding can change how many stand, but not which tokens a request gets.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from vllm_plugin import ops
from vllm_plugin.compat.drafters import is_eagle_or_mtp
from vllm_plugin.compat.step_limits import config_limits
from vllm_plugin.layers.linear import TritonHeadMethod, TritonLinearMethod, on_rows
from vllm_plugin.log import logger
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.quantised.weights import int8_weight
from vllm_plugin.ops.runtime import runtime_for

SWITCH = "quantise_drafter"  # in --additional-config
_ROWS_AT_ONCE = 4096  # A head in fp32 would take gigabytes.
_MIN_ELEMENTS = 1 << 22  # A smaller matrix takes as long as its launch.


class _Int8Copy:
    """Stands in for a plain layer's quantisation method."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.own_method = layer, layer.quant_method
        codes = torch.empty_like(layer.weight, dtype=torch.int8)
        self.weight = int8_weight(codes, codes.new_ones((len(codes), 1), dtype=torch.float32))
        self.refresh()

    @torch.inference_mode()
    def refresh(self) -> None:
        tensors = self.layer.weight, self.weight.codes.view(torch.int8), self.weight.scales
        for rows, codes, scales in zip(*(t.split(_ROWS_AT_ONCE) for t in tensors), strict=True):
            scales.copy_(rows.abs().amax(1, keepdim=True)).div_(127).clamp_(min=1e-30)
            codes.copy_((rows / scales).round_())

    def embedding(self, layer: Any, tokens: torch.Tensor) -> torch.Tensor:
        """Look tokens up, in a model whose head is its embedding layer itself."""
        return self.own_method.embedding(layer, tokens)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.numel() > SMALL_M * x.shape[-1] or x.dtype != layer.weight.dtype:
            return self.own_method.apply(layer, x, bias)
        return on_rows(lambda rows: ops.quantised_linear(rows, self.weight, bias), x)


def _pays_for(weight: torch.Tensor) -> bool:
    """Tell whether Hopper's kernel would take the copy. No other is known to gain."""
    if weight.numel() < _MIN_ELEMENTS:
        return False
    row = weight[:1]
    sample = int8_weight(torch.zeros_like(row, dtype=torch.int8), row[:, :1].float())
    return hopper.supports(runtime_for("weight", weight), row, sample, None)


def _plain_layers(model: nn.Module) -> list[Any]:
    """List the unquantised linear layers and the head, but no embedding that is only looked up."""
    layers: dict[nn.Module, None] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        method = type(vars(layer).get("quant_method"))
        if method is TritonLinearMethod or (method is TritonHeadMethod and name.endswith("head")):
            layers[layer] = None
    return list(layers)


def _is_wanted(config: VllmConfig) -> bool:
    """A trainer replaces weights unannounced, and an engine that offloads them has no room."""
    options, model = config.additional_config, config.model_config
    if isinstance(options, dict) and not options.get(SWITCH, True):
        return False
    is_trained = model.enable_sleep_mode or config.weight_transfer_config is not None
    is_offloaded = config.offload_config.uva.cpu_offload_gb > 0
    has_wider_head = model.head_dtype != model.dtype  # vLLM then insists on its own method.
    return not (is_trained or is_offloaded or has_wider_head or config_limits(config))


class QuantisedDrafter:
    """The copies of one drafter, of which there may be none."""

    def __init__(self, speculator: Any, config: VllmConfig) -> None:
        is_wanted = is_eagle_or_mtp(speculator) and _is_wanted(config)
        layers = _plain_layers(speculator.model) if is_wanted else []
        self.copies = [_Int8Copy(layer) for layer in layers if _pays_for(layer.weight.data)]
        self.nbytes = sum(each.weight.codes.nbytes for each in self.copies)
        if self.copies:
            logger.info_once(
                "Small batches draft on an INT8 copy of the drafter, of %.2f GiB. To keep that "
                """memory, pass --additional-config '{"%s": false}'""",
                self.nbytes / 2**30,
                SWITCH,
            )

    def refresh(self) -> None:
        """Quantise the layers' present weights in place, where graphs find them."""
        for each in self.copies:
            each.refresh()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the copies inside the block alone, since the model may share its head."""
        for each in self.copies:
            each.layer.quant_method = each
        try:
            yield
        finally:
            for each in self.copies:
                each.layer.quant_method = each.own_method
