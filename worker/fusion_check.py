"""The start-up check that fused layers compute what vLLM's do, on the loaded weights.

The model runs on a few tokens. Each layer runs both ways on the arguments that the model gives it,
and passes on a small made-up result, so that neither rounding errors nor a large residual build up.
With LoRA they do so twice: with a made-up adapter on half of the tokens, and with none.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.sequence import IntermediateTensors

from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.attention.mla.layer import MLAImpl
from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.compat.multimodal import position_axes
from vllm_plugin.fusions.calls import Forward
from vllm_plugin.fusions.layer import FusedLayer
from vllm_plugin.fusions.stack import Stack
from vllm_plugin.layers.experts import TritonRouter
from vllm_plugin.worker.dummy_adapters import adapter_filled, adapter_selected
from vllm_plugin.worker.op_watch import OpWatch
from vllm_plugin.worker.scratch import attention_layers, scratch_step

TOKENS = 8  # With more, a matmul may quantise its input, which each way does at another place.
# Of the norm of the difference over the norm of vLLM's result
_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.001}
_Results = dict[str, torch.Tensor]


def _arbitrary(like: torch.Tensor) -> torch.Tensor:
    """Return values in [-1, 1] of that shape, without touching a random generator."""
    index = torch.arange(like.numel(), device=like.device, dtype=torch.float32)
    return index.pow(1.5).sin().view(like.shape).to(like.dtype)


def relative_error(ours: torch.Tensor, vllms: torch.Tensor) -> float:
    """Return infinity for other shapes, and NaN if either has one."""
    if ours.shape != vllms.shape:
        return torch.inf
    difference, size = (ours.float() - vllms.float()).norm(), vllms.float().norm()
    return (difference / size.clamp(min=1e-30)).item()


@contextlib.contextmanager
def _taps(layer: nn.Module, results: _Results, logits: torch.Tensor | None) -> Iterator[None]:
    """Note the inputs of attention and of the router, and make what follows the same both ways.

    Attention gives arbitrary values, and zeros to half of the tokens, which shows the MLP alone.
    Experts are chosen by `logits` if given, or a rounding error could choose others.
    """
    select, route = BaseRouter.select_experts, TritonRouter.route

    def attend(q: torch.Tensor, out: torch.Tensor) -> None:
        results["queries"] = q.clone()
        out.copy_(_arbitrary(out))[: TOKENS // 2] = 0

    def attend_paged(_: Any, __: Any, q: Any, *args: Any, output: Any = None, **___: Any) -> None:
        attend(q, args[-1] if output is None else output)

    def mix(qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
        results["gates"] = ba.clone()
        attend(qkvz, out)

    def alike(router: Any, given: torch.Tensor) -> torch.Tensor:
        scale = vars(router).get("logit_scale", 1.0)  # which vLLM applies before its router
        results["router logits"] = given * scale
        return given if logits is None else logits / scale

    def select_alike(router: Any, hidden_states: Any, router_logits: Any, *a: Any, **k: Any) -> Any:
        return select(router, hidden_states, alike(router, router_logits), *a, **k)

    with contextlib.ExitStack() as stack:
        for owner, name, tap in (
            (PagedAttentionImpl, "forward", attend_paged),
            (MLAImpl, "attend", lambda _, __, q, out, scales: attend(q, out)),
            (BaseRouter, "select_experts", select_alike),
            (TritonRouter, "route", lambda self, x, **more: route(self, alike(self, x), **more)),
            *((module, "mix_into", mix) for module in layer.modules() if is_delta_net(module)),
        ):
            stack.enter_context(mock.patch.object(owner, name, tap))
        yield


class FusionCheck:
    def __init__(self, model: Any, stack: Stack, config: VllmConfig, device: torch.device) -> None:
        self._model, self._stack, self._config, self._device = model, stack, config, device
        self._tolerance = _TOLERANCES[config.model_config.dtype]
        self._seed: torch.Tensor | None = None  # the first layer's input
        self._expected: list[torch.Tensor] = []

    def _run_model(self, forwards: dict[nn.Module, Forward]) -> list[torch.Tensor]:
        """Return the model's results with these forwards, at positions up to the last."""
        config, slots = self._config.model_config, torch.arange(TOKENS, device=self._device)
        positions = (config.max_model_len - 1) * slots**2 // (TOKENS - 1) ** 2
        if axes := position_axes(config):
            positions = torch.stack([positions.roll(axis) for axis in range(axes)])
        tokens = config.get_vocab_size() * (slots + 1) // (4 * TOKENS)
        received = None
        if not get_pp_group().is_first_rank:
            make = self._model.make_empty_intermediate_tensors
            tokens, received = None, make(TOKENS, config.dtype, self._device)
            for tensor in received.tensors.values():
                tensor.copy_(_arbitrary(tensor) / 16)
        layers = attention_layers(self._model)
        with contextlib.ExitStack() as stack:
            stack.enter_context(scratch_step(layers, self._config, slots, is_exact=True))
            for module, forward in forwards.items():
                stack.enter_context(mock.patch.object(module, "forward", forward))
            result = self._model(
                input_ids=tokens, positions=positions, intermediate_tensors=received
            )
        if isinstance(result, IntermediateTensors):
            result = dict(result.tensors)
            result["hidden_states"] = result["hidden_states"] + result.pop("residual", 0)
        return [tensor.clone() for tensor in _pytree.tree_leaves(result)]

    def _run_layer(
        self, layer: FusedLayer, run: Callable[..., Any], given: Any, logits: Any = None
    ) -> _Results:
        results: _Results = {}
        args, kwargs = _pytree.tree_map_only(torch.Tensor, torch.clone, given)
        caches = [attention.kv_cache.zero_() for attention in attention_layers(layer.module)]
        with _taps(layer.module, results, logits):
            total = self._stack.calls.total(run(*args, **kwargs))
        if caches:
            results["cached keys and values"] = torch.stack(caches)
        results["MLP's result"], results["result"] = total.chunk(2, -2)
        return results

    def _differences(self, layer: FusedLayer, forward: Forward, given: Any) -> Iterator[str]:
        calls, name, watch = self._stack.calls, type(layer.module).__name__, OpWatch()
        named = inspect.signature(forward).bind_partial(*given[0]).arguments | given[1]
        for argument in named.keys() - calls.known_tensors:
            if any(map(torch.is_tensor, _pytree.tree_leaves(named[argument]))):
                yield f"the argument {argument} of their {name}"
        with mock.patch.object(layer.module, "forward", forward), watch.over(layer.blocks):
            vllms = self._run_layer(layer, layer.module.forward, given)
        yield from (f"the op {op} in their {name}" for op in watch.others)
        fused = calls.forward(layer, copies_input=False)
        ours = self._run_layer(layer, fused, given, vllms.get("router logits"))
        for what, expected in vllms.items():
            if not (error := relative_error(ours[what], expected)) <= self._tolerance:
                yield f"their {name}, whose {what} would change by {error:.1%}"

    def _added(self, index: int, stream: torch.Tensor) -> torch.Tensor:
        """Return what a layer adds to the residual in place of its own result."""
        if self._seed is None:
            self._seed = stream.clone()
        return self._seed.roll(index + 1, -1).view_as(stream) / 2

    def compare_layers(self, forwards: dict[nn.Module, Forward]) -> list[str]:
        """List how the fused layers differ from these forwards of vLLM's, where they have one."""
        adapted = []
        if (lora := self._config.lora_config) is not None:
            with adapter_selected(self._model, TOKENS, slot := lora.max_loras - 1):
                adapted = [f"{each} with an adapter" for each in self._compare(forwards, slot)]
        return self._compare(forwards, None) or adapted

    def _compare(self, forwards: dict[nn.Module, Forward], slot: int | None) -> list[str]:
        found: list[str] = []
        calls, called = self._stack.calls, set()
        identity = calls.forward(lambda stream, inputs: None, copies_input=True)

        def trial(index: int, layer: FusedLayer, *args: Any, **kwargs: Any) -> Any:
            called.add(layer.module)
            if layer.module in forwards:
                with contextlib.ExitStack() as stack:
                    if slot is not None:
                        stack.enter_context(adapter_filled(layer.module, slot, _arbitrary))
                    found.extend(self._differences(layer, forwards[layer.module], (args, kwargs)))
            stream = calls.total(identity(*args, **kwargs))
            return calls.result(stream, self._added(index, stream))

        self._seed, layers = None, enumerate(self._stack.layers)
        trials = {layer.module: functools.partial(trial, index, layer) for index, layer in layers}
        self._expected = self._run_model(forwards | trials)
        return found if called == trials.keys() else [*found, "a layer that is not always called"]

    def model_accepts(self, *, copies_inputs: bool) -> bool:
        """Tell whether the model's own code makes the same of the fused layers' results.

        It does not if it keeps a layer's input that is then overwritten, as for a drafter.
        `compare_layers` must have run.
        """
        bodies: Any = [
            lambda stream, inputs, index=index: stream.add_(self._added(index, stream))
            for index in range(len(self._stack.layers))
        ]
        ours = self._run_model(self._stack.forwards(bodies, copies_inputs=copies_inputs))
        pairs = zip(ours, self._expected, strict=True)
        return all(relative_error(*pair) <= self._tolerance for pair in pairs)
