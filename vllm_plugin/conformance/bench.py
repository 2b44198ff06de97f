"""One call made twice, on the device and in float64 on the CPU, and the comparison of the two."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from vllm_plugin.conformance.copies import Memory, moved, tensors_in
from vllm_plugin.ops import QuantisedActivations, interpreter
from vllm_plugin.ops.fp8 import as_stored
from vllm_plugin.ops.limits import INTERPRETER_LIMITS
from vllm_plugin.ops.reference import FLOAT64_OPS
from vllm_plugin.ops.runtime import Runtime, using
from vllm_plugin.ops.samples import assert_rounded
from vllm_plugin.ops.shapes import FLOAT_DTYPES, FP8
from vllm_plugin.ops.tiles import InterpreterTiles

# It takes a result on the CPU and its float64 reference, and raises AssertionError.
Tolerance = Callable[[torch.Tensor, torch.Tensor], None]

_REFERENCE = Runtime(INTERPRETER_LIMITS, InterpreterTiles(), FLOAT64_OPS, invariant=False)


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = as_stored(a), as_stored(b)
    return (a == b) | (a.isnan() & b.isnan())


def _assert_codes_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Allow the next FP8 or INT8 code for a few numbers, which lie halfway between two."""

    def in_order(codes: torch.Tensor) -> torch.Tensor:
        bits = as_stored(codes).int()
        return torch.where(bits < 128, bits, 128 - bits)  # FP8 has a sign and a magnitude.

    steps, written = (in_order(actual) - in_order(expected)).abs(), ~expected.float().isnan()
    if steps.max() > 1 or steps.sum() > written.sum() / 20:
        raise AssertionError(f"{steps.count_nonzero()} codes are off, by up to {steps.max()}")


def _assert_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
    if expected.dtype in (FP8, torch.int8):
        _assert_codes_close(actual, expected)
    elif not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        special = ~(actual.isfinite() & expected.isfinite())
        if wrong := int((special & ~_same(actual, expected)).sum()):
            raise AssertionError(f"{wrong} numbers differ where one side is NaN or infinite")
        tolerance(actual.masked_fill(special, 0), expected.double().masked_fill(special, 0))


def _for_a_float64_model(value: Any) -> Any:
    is_quantised = isinstance(value, QuantisedActivations)
    return replace(value, dtype=torch.float64) if is_quantised else value


@dataclass(frozen=True)
class Bench:
    """Makes a check's inputs on the CPU, for a model of `dtype`, and tries them on `device`."""

    device: torch.device
    dtype: torch.dtype

    @property
    def is_compiled(self) -> bool:
        """Whether real models' sizes are cheap, and have tiles of their own."""
        return not interpreter.is_on()

    def randn(self, *shape: int, std: float = 1.0) -> torch.Tensor:
        return (std * torch.randn(shape)).to(self.dtype)

    def compare(
        self,
        run: Callable[..., Any],
        /,
        *args: Any,
        close: Tolerance | Mapping[str, Tolerance] = assert_rounded,
        returns: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        """Assert that an op, or a function that calls ops, does on the device what it should.

        That is its result, what it writes to its arguments, and that it changes nothing else of
        the memory around them. `close` may be given by an argument's name or "result". The floats
        of the result must be of the dtype `returns`, by default the model's.
        """
        before = Memory.behind((args, kwargs))
        exact, on_device = before.in_float64(), before.to(self.device)
        with using(_REFERENCE):
            exact_args = map(_for_a_float64_model, exact.view_as(args))
            expected = run(*exact_args, **exact.view_as(kwargs))
        actual = run(*on_device.view_as(args), **on_device.view_as(kwargs))
        after = on_device.to("cpu")

        def compare_part(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
            tolerance = close if callable(close) else close.get(name, assert_rounded)
            try:
                _assert_close(ours, theirs, tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name} is wrong: {error}") from None

        for ours, theirs in self._pair_results(actual, expected, returns or self.dtype):
            compare_part("result", ours, theirs)
        for name, given in inspect.signature(run).bind(*args, **kwargs).arguments.items():
            versions = (tensors_in(memory.view_as(given)) for memory in (before, after, exact))
            for old, ours, theirs in zip(*versions, strict=True):
                if not _same(old, theirs).all():
                    compare_part(name, ours, theirs)
            storages = (memory.storages_of(given) for memory in (before, after, exact))
            for old, ours, theirs in zip(*storages, strict=True):
                if strays := int((_same(old, theirs) & ~_same(old, ours)).sum()):
                    raise AssertionError(f"{strays} elements in or around {name} must not change")

    @staticmethod
    def _pair_results(
        actual: Any, expected: Any, float_dtype: torch.dtype
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        ours, theirs = tensors_in(actual), tensors_in(expected)
        floats = (*FLOAT_DTYPES, torch.float64)
        wanted = [float_dtype if each.dtype in floats else each.dtype for each in theirs]
        if (given := [each.dtype for each in ours]) != wanted:
            raise AssertionError(f"the result must be tensors of {wanted}, not {given}")
        return [(moved(one, "cpu"), other) for one, other in zip(ours, theirs, strict=True)]
