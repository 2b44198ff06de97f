"""What a sweep runs for one shape: a correctness check, and the workloads that are timed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from vllm_plugin import ops
from vllm_plugin.ops import interpreter, reference
from vllm_plugin.ops.attention.samples import PagedBatch, assert_attention_close, make_paged_batch
from vllm_plugin.ops.fp8 import as_stored
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    empty_quantised,
)
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.reference import values_of
from vllm_plugin.ops.samples import assert_matmul_close
from vllm_plugin.ops.shapes import FP8, AttentionShape, ProductShape, ceil_div
from vllm_plugin.ops.tiles import QuantisedMatmulShape

# Launches cycle through layers of this much memory, several times any L2, as a model's do.
_WORKING_SET = 192 << 20
# With fewer kernels, a CUDA graph's own launch would hide what PDL gains.
_MIN_LAUNCHES = 16


def _is_real(device: torch.device) -> bool:
    """Say whether compiled kernels run there, and so whether a model's load is worth timing."""
    return device.type != "meta" and not interpreter.is_on()


def _float64_device(device: torch.device) -> torch.device:
    """Return where references are computed. Of the accelerators, only GPUs surely have float64."""
    return device if device.type in ("cuda", "meta") else torch.device("cpu")


def _for_reference(value: Any) -> Any:
    """Move a tensor to where references are computed, and leave anything else as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    return as_stored(value).to(_float64_device(value.device)).view(value.dtype)


def _num_layers(size: int, device: torch.device) -> int:
    return min(max(ceil_div(_WORKING_SET, size), 2), 48) if _is_real(device) else 1


def _through_layers(
    launch: Callable[[int], object], layers: int, device: torch.device
) -> list[object]:
    launches = layers * ceil_div(_MIN_LAUNCHES, layers) if _is_real(device) else layers
    return [launch(index % layers) for index in range(launches)]


class MatmulTrial:
    def __init__(self, shape: ProductShape, rows: int, device: torch.device) -> None:
        def randn(*size: int, std: float = 1.0) -> torch.Tensor:
            values = torch.empty(size, dtype=shape.dtype, device=device)
            return values if values.is_meta else values.normal_(0, std)

        layers = _num_layers(shape.columns * shape.depth * shape.dtype.itemsize, device)
        self.weights = randn(layers, shape.columns, shape.depth, std=shape.depth**-0.5).unbind()
        self.x = randn(rows, shape.depth)
        self.options: dict[str, Any] = {
            "norm_weight": randn(shape.depth) if shape.norm else None,
            "activation": "silu" if shape.gated else None,
            # In a decoder, a matmul with neither norm nor gate adds to the residual.
            "add_to": None if shape.norm or shape.gated else randn(rows, shape.columns),
        }
        self._expected: torch.Tensor | None = None
        add_to = self.options["add_to"]
        self._residual = None if add_to is None else add_to.clone()

    def launch(self, layer: int = 0) -> torch.Tensor:
        return ops.linear(self.x, self.weights[layer], settled_weight=True, **self.options)

    def check(self) -> None:
        if self._residual is not None:
            self.options["add_to"].copy_(self._residual)
        if self._expected is None:
            x, weight = map(_for_reference, (self.x, self.weights[0]))
            options = {name: _for_reference(value) for name, value in self.options.items()}
            self._expected = reference.linear(x, weight, **options)
        out = _for_reference(self.launch())
        assert_matmul_close(out, self._expected, gated=bool(self.options["activation"]))

    def workloads(self) -> list[Callable[[], object]]:
        return [partial(_through_layers, self.launch, len(self.weights), self.x.device)]


class QuantisedTrial:
    """A dense quantised matmul. An FP8 x comes quantised, so that the reference has its values."""

    def __init__(self, shape: QuantisedMatmulShape, m: int, device: torch.device) -> None:
        n, k, dtype = shape.n, shape.k, shape.dtype
        weight, self._values = shape.format.make_sample(
            (n, k), dtype, _float64_device(device), group=shape.group, zeros=shape.zeros
        )
        tensors = weight.tensors() | {"semaphores": weight.semaphores}
        on_device: dict[str, Any] = {name: each.to(device) for name, each in tensors.items()}
        weight = replace(weight, **on_device)
        scales = weight.scales
        if weight.scale_rows > shape.scale_rows:
            scales = scales.repeat_interleave(weight.scale_rows, 0)[:n]
        weight = replace(weight, scales=scales, fp8_inputs=shape.fp8_inputs)
        self.weights = [weight] + [
            replace(weight, codes=weight.codes.clone(), scales=scales.clone())
            for _ in range(_num_layers(weight.codes.nbytes, device) - 1)
        ]
        x = torch.zeros(m, k, dtype=dtype, device=device)
        self.x: Activations = (
            x if shape.x_group is None else empty_quantised(x, m, k, shape.x_group)
        )
        self.norm = InputNorm(torch.randn_like(x[0]) if shape.norm else None, 1e-6)
        residual = None if shape.norm or shape.gated else x.new_zeros((m, n))
        self.epilogue = Epilogue(activation="silu" if shape.gated else None, residual=residual)
        self._draw_inputs()

    def _draw_inputs(self) -> torch.Tensor:
        """Fill x and the residual with new random numbers, and return x's values."""
        if self.epilogue.residual is not None:
            self.epilogue.residual.normal_()
        if not isinstance(x := self.x, QuantisedActivations):
            return _for_reference(x.normal_())
        codes = torch.randn(x.codes.shape, device=_float64_device(x.device)).to(FP8)
        as_stored(x.codes).copy_(as_stored(codes))
        return values_of(
            replace(x, codes=codes, scales=_for_reference(x.scales.uniform_(0.5, 1.5)))
        )

    def launch(self, layer: int = 0) -> torch.Tensor:
        return cast(torch.Tensor, matmul(self.x, self.weights[layer], self.epilogue, self.norm))

    def check(self) -> None:
        """Check on new inputs, since reused memory may hold the last tile's right answer."""
        activation, semaphores = self.epilogue.activation, self.weights[0].semaphores
        expected = reference.linear(
            self._draw_inputs(), self._values, norm_weight=_for_reference(self.norm.weight),
            eps=self.norm.eps, activation=activation, add_to=_for_reference(self.epilogue.residual),
        )  # fmt: skip
        semaphores.zero_()  # A wrong tile may have left them set.
        assert_matmul_close(_for_reference(self.launch()), expected, gated=activation is not None)
        if semaphores.any():
            raise AssertionError("it leaves split-K semaphores set")

    def workloads(self) -> list[Callable[[], object]]:
        return [partial(_through_layers, self.launch, len(self.weights), self.x.device)]


# Requests of (query length, sequence length).
_TIMED = {
    "decode": [[(1, 1024)], [(1, 2048)] * 8, [(1, 1024)] * 64, [(1, 32_768)]],
    "prefill": [[(1024, 1024)] * 8, [(4096, 4096)]],
}
_CHECKED = {"decode": [(1, 17), (1, 2500)], "prefill": [(300, 300), (300, 1300)]}


class AttentionTrial:
    def __init__(self, shape: AttentionShape, name: str, device: torch.device) -> None:
        self.shape, self.name, self.device = shape, name, device
        self.checked = self._batch(_CHECKED[name])
        self._timed: list[list[PagedBatch]] = []

    def _batch(self, requests: list[tuple[int, int]]) -> PagedBatch:
        shape = self.shape
        return make_paged_batch(
            requests, device=self.device, dtype=shape.dtype, heads=shape.heads,
            kv_heads=shape.kv_heads, head_size=shape.head_size, value_size=shape.value_size,
            block_size=64,
        )  # fmt: skip

    def _attend(self, batch: PagedBatch, plan: ops.AttentionPlan | None = None) -> torch.Tensor:
        options: dict[str, Any] = {"scale": batch.scale, "window": self.shape.window, "plan": plan}
        return ops.paged_attention(*batch.tensors, **(batch.bounds | options))

    def launch(self) -> torch.Tensor:
        return self._attend(self.checked)

    def check(self) -> None:
        batch, window = self.checked, self.shape.window
        tensors = map(_for_reference, batch.tensors)
        expected = reference.paged_attention(*tensors, scale=batch.scale, window=window)
        assert_attention_close(_for_reference(self.launch()), expected)

    def _make_layers(self, requests: list[tuple[int, int]]) -> list[PagedBatch]:
        first = self._batch(requests)
        cache = torch.cat([first.k_cache, first.v_cache], dim=3)
        sizes = [self.shape.head_size, self.shape.value_size]
        copies = (
            cache.clone().split(sizes, 3) for _ in range(_num_layers(cache.nbytes, self.device))
        )
        return [replace(first, k_cache=k_cache, v_cache=v_cache) for k_cache, v_cache in copies]

    def workloads(self) -> list[Callable[[], object]]:
        cases = _TIMED[self.name] if _is_real(self.device) else [_CHECKED[self.name]]
        self._timed = self._timed or [self._make_layers(requests) for requests in cases]

        def run(layers: list[PagedBatch], plan: ops.AttentionPlan) -> None:
            for layer in layers:
                self._attend(layer, plan)

        def plan(batch: PagedBatch) -> ops.AttentionPlan:
            lengths = batch.query_start_loc, batch.seq_lens
            return ops.plan_attention(*lengths, self.shape, num_tokens=len(batch.q), **batch.bounds)

        return [partial(run, layers, plan(layers[0])) for layers in self._timed]
