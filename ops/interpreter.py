"""Repairs to Triton's interpreter, which runs kernels on the CPU through NumPy.

tests/ops/test_interpreter.py fails once Triton no longer needs one of those that any CPU needs.
"""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from vllm_plugin.ops.policies import invariance_is_asked_for


def is_on() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def repair() -> None:
    _sum_all_rows_alike()
    _make_comparisons_boolean()
    _compute_in_bfloat16()
    _make_loop_variables_tensors()
    _interpret_functions_defined_earlier()
    _skip_repeated_work()
    _follow_aliases()
    _skip_autotuning()
    _size_grids_from_the_real_arguments()


def _sum_all_rows_alike() -> None:
    """On some CPUs, BLAS adds up a row in an order that depends on its place in the tile. Batch
    invariance takes NumPy's own loop, which is slower."""
    through_blas = InterpreterBuilder.create_dot

    def create_dot(self: Any, a: TensorHandle, b: TensorHandle, total: Any, *options: Any) -> Any:
        if not invariance_is_asked_for():
            return through_blas(self, a, b, total, *options)
        if a.dtype.scalar.is_fp8():
            a, b = (self.create_fp_to_fp(each, tl.float16, None) for each in (a, b))
        rows = np.ascontiguousarray(a.data, total.data.dtype)
        columns = np.ascontiguousarray(b.data.swapaxes(-1, -2), total.data.dtype)
        product = np.einsum("...ik,...jk->...ij", rows, columns)
        return TensorHandle(product + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


def _make_comparisons_boolean() -> None:
    """A comparison's result is labelled with its operands' type, so broadcasting a scalar one makes
    numbers of it. Triton 3.9 refuses those as a mask, and no release can `&` floats."""
    compute = InterpreterBuilder.binary_op

    def binary_op(self: Any, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        result = compute(self, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    InterpreterBuilder.binary_op = binary_op


def _widen(value: Any) -> Any:
    if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(values: np.ndarray) -> TensorHandle:
    """To nearest, ties to even."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _compute_in_bfloat16() -> None:
    """NumPy has no bfloat16. Triton holds its bits as uint16, and then computes on the integers."""
    cast = InterpreterBuilder.cast_impl

    def cast_impl(self: Any, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return _round_to_bfloat16(_widen(source).data)
        return cast(self, _widen(source), target)

    def through_float32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
        def widened(self: Any, first: TensorHandle, *others: Any) -> TensorHandle:
            if first.dtype.scalar != tl.bfloat16:
                return operation(self, first, *others)
            result = operation(self, _widen(first), *map(_widen, others))
            if result.data.dtype == np.bool_ or operation.__name__ == "create_dot":
                return result
            return _round_to_bfloat16(result.data)

        return widened

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.get_bf16 = lambda self, value: _round_to_bfloat16(np.array([value]))
    for name in "binary_op", "unary_op", "create_fma", "create_dot":
        setattr(InterpreterBuilder, name, through_float32(getattr(InterpreterBuilder, name)))


def _make_loop_variables_tensors() -> None:
    """A compiled `for i in range(...)` makes i a tensor; the interpreter leaves it an int."""

    def visit_for(self: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        iterates_over = ast.unparse(loop.iter)
        if isinstance(loop.target, ast.Name) and iterates_over.startswith(("range(", "tl.range(")):
            # The interpreter turns the right side of every assignment into a tensor.
            name = loop.target.id
            assign = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
            loop.body.insert(0, ast.fix_missing_locations(ast.copy_location(assign, loop)))
        return self.generic_visit(loop)

    triton_interpreter.ASTTransformer.visit_For = visit_for


def _interpret_functions_defined_earlier() -> None:
    """Triton, and the ops too, may be imported before the plugin can ask for the interpreter. By
    then `tl.sum` and our kernels have been defined as functions to compile."""
    interpreted = functools.cache(InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *a, **kw: interpreted(self.fn)(*a, **kw)
    triton.JITFunction.run = lambda self, *a, **kw: interpreted(self.fn).run(*a, **kw)


def _skip_repeated_work() -> None:
    """Triton rewires its whole language for every call, and redoes each integer sum in 64 bits for
    an overflow check that is only reported in debug mode."""
    rewire = triton_interpreter._patch_lang

    @functools.cache
    def rewire_for_good() -> None:
        rewire(is_on)  # a function whose module holds triton.language
        rewire(tl.sum.fn)  # and one whose module holds triton.language.core

    def rewire_once(function: Callable[..., Any]) -> Any:
        rewire_for_good()
        return triton_interpreter._LangPatchScope()

    triton_interpreter._patch_lang = rewire_once
    builder = triton_interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Masked lanes hold any number, and a GPU computes on them without complaint.
    executor = triton_interpreter.GridExecutor
    executor.__call__ = np.errstate(all="ignore")(executor.__call__)


def _follow_aliases() -> None:
    """After a module's `exp = tl.exp`, its kernels call the compiler's function, not NumPy's."""
    rewire = triton_interpreter._patch_lang

    @functools.cache
    def rebind(function: Callable[..., Any]) -> None:
        names = function.__globals__
        if not names["__name__"].startswith("triton."):
            aliases = {name: value for name, value in names.items() if _is_builtin(value)}
            names.update({name: getattr(tl, value.__name__) for name, value in aliases.items()})

    def rewire_with_aliases(function: Callable[..., Any]) -> Any:
        scope = rewire(function)
        rebind(function)
        return scope

    triton_interpreter._patch_lang = rewire_with_aliases


def _is_builtin(value: Any) -> bool:
    return inspect.isfunction(value) and tl.core.is_builtin(value) and hasattr(tl, value.__name__)


def _skip_autotuning() -> None:
    """The autotuner asks a GPU's driver for a timer. With equal times, it takes the first tile."""
    triton.runtime.Autotuner._bench = lambda self, *args, **options: [0.0]


def _size_grids_from_the_real_arguments() -> None:
    """A grid function is handed the kernel's own pointers, and may put torch's tensors there."""
    executor = triton_interpreter.GridExecutor
    launch = executor.__call__

    def size_and_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(self.grid):
            named = {name: value for name, value in kwargs.items() if name in self.arg_names}
            self.grid = self.grid(inspect.getcallargs(self.fn, *args, **named))
        return launch(self, *args, **kwargs)

    executor.__call__ = size_and_launch
