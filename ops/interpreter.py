"""Repairs to Triton's interpreter, which runs kernels on the CPU through NumPy.

tests/ops/test_interpreter.py fails once Triton no longer needs a repair, CPU-specific ones aside.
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
from triton.language.extra import libdevice
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from vllm_plugin.ops.policies import invariance_is_asked_for


def is_on() -> bool:
    """Return whether Triton runs kernels in its interpreter."""
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def repair() -> None:
    """Patch the interpreter, once a process."""
    _make_dot_batch_invariant()
    _make_comparisons_boolean()
    _compute_in_bfloat16()
    _make_loop_variables_tensors()
    _interpret_functions_defined_earlier()
    _skip_repeated_work()
    _follow_aliases()
    _skip_autotuning()
    _size_grids_from_the_real_arguments()
    _provide_libdevice()


def _make_dot_batch_invariant() -> None:
    """Under batch invariance, run `tl.dot` on NumPy's own loop, which is slower than BLAS.

    On some CPUs, BLAS accumulates a row in an order that depends on its place in the tile.
    """
    through_blas = InterpreterBuilder.create_dot

    def create_dot(self: Any, a: TensorHandle, b: TensorHandle, acc: Any, *options: Any) -> Any:
        if not invariance_is_asked_for():
            return through_blas(self, a, b, acc, *options)
        if a.dtype.scalar.is_fp8():
            a, b = (self.create_fp_to_fp(each, tl.float16, None) for each in (a, b))
        rows = np.ascontiguousarray(a.data, acc.data.dtype)
        columns = np.ascontiguousarray(b.data.swapaxes(-1, -2), acc.data.dtype)
        result = np.einsum("...ik,...jk->...ij", rows, columns)
        return TensorHandle(result + acc.data, acc.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


def _make_comparisons_boolean() -> None:
    """Give a comparison's result the type int1.

    Triton labels it with its operands' type, so broadcasting a scalar one makes numbers of it.
    Triton 3.9 refuses those as a mask, and no release can `&` floats.
    """
    compute = InterpreterBuilder.binary_op

    def binary_op(self: Any, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        result = compute(self, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    InterpreterBuilder.binary_op = binary_op


def _upcast(value: Any) -> Any:
    if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(values: np.ndarray) -> TensorHandle:
    """Round to the nearest bf16, ties to even."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _compute_in_bfloat16() -> None:
    """Run bf16 arithmetic through fp32.

    NumPy has no bfloat16. Triton holds its bits as uint16, and then computes on the integers.
    """
    cast = InterpreterBuilder.cast_impl

    def cast_impl(self: Any, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return _round_to_bfloat16(_upcast(source).data)
        return cast(self, _upcast(source), target)

    def through_float32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
        def upcast_operation(self: Any, first: TensorHandle, *others: Any) -> TensorHandle:
            if first.dtype.scalar != tl.bfloat16:
                return operation(self, first, *others)
            result = operation(self, _upcast(first), *map(_upcast, others))
            if result.data.dtype == np.bool_ or operation.__name__ == "create_dot":
                return result
            return _round_to_bfloat16(result.data)

        return upcast_operation

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.get_bf16 = lambda self, value: _round_to_bfloat16(np.array([value]))
    for name in "binary_op", "unary_op", "create_fma", "create_dot":
        setattr(InterpreterBuilder, name, through_float32(getattr(InterpreterBuilder, name)))


def _make_loop_variables_tensors() -> None:
    """Make the i of `for i in range(...)` a tensor, as the compiler does, instead of an int."""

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
    """Interpret the `triton.jit` functions that were defined before the interpreter was on.

    Triton, and the ops too, may be imported before the plugin can ask for the interpreter. By then
    `tl.sum` and our kernels have been defined as functions to compile.
    """
    interpreted = functools.cache(InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *a, **kw: interpreted(self.fn)(*a, **kw)
    triton.JITFunction.run = lambda self, *a, **kw: interpreted(self.fn).run(*a, **kw)


def _skip_repeated_work() -> None:
    """Patch `triton.language` only once, and drop the overflow check and NumPy's warnings.

    Triton patches its whole language for every call, and redoes each integer sum in 64 bits for an
    overflow check that is only reported in debug mode.
    """
    patch_lang = triton_interpreter._patch_lang

    @functools.cache
    def patch_permanently() -> None:
        patch_lang(is_on)  # a function whose module holds triton.language
        patch_lang(tl.sum.fn)  # and one whose module holds triton.language.core

    def patch_once(function: Callable[..., Any]) -> Any:
        patch_permanently()
        return triton_interpreter._LangPatchScope()

    triton_interpreter._patch_lang = patch_once
    builder = triton_interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Masked lanes hold any number, and a GPU computes on them without complaint.
    executor = triton_interpreter.GridExecutor
    executor.__call__ = np.errstate(all="ignore")(executor.__call__)


def _follow_aliases() -> None:
    """Rebind a module's aliases, such as `exp = tl.exp`, from the compiler's builtin to NumPy's."""
    patch_lang = triton_interpreter._patch_lang

    @functools.cache
    def rebind(function: Callable[..., Any]) -> None:
        names = function.__globals__
        if not names["__name__"].startswith("triton."):
            aliases = {name: value for name, value in names.items() if _is_builtin(value)}
            names.update({name: getattr(tl, value.__name__) for name, value in aliases.items()})

    def patch_with_aliases(function: Callable[..., Any]) -> Any:
        scope = patch_lang(function)
        rebind(function)
        return scope

    triton_interpreter._patch_lang = patch_with_aliases


def _is_builtin(value: Any) -> bool:
    return inspect.isfunction(value) and tl.core.is_builtin(value) and hasattr(tl, value.__name__)


def _skip_autotuning() -> None:
    """Make the autotuner take its first config, by equal times: its timer needs a GPU's driver."""
    triton.runtime.Autotuner._bench = lambda self, *args, **options: [0.0]


def _size_grids_from_the_real_arguments() -> None:
    """Call a grid function with the launch's own arguments.

    Triton hands it the kernel's own pointers, among which it may put torch's tensors.
    """
    executor = triton_interpreter.GridExecutor
    launch = executor.__call__

    def size_and_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(self.grid):
            named = {name: value for name, value in kwargs.items() if name in self.arg_names}
            self.grid = self.grid(inspect.getcallargs(self.fn, *args, **named))
        return launch(self, *args, **kwargs)

    executor.__call__ = size_and_launch


def _provide_libdevice() -> None:
    """Compute on NumPy the libdevice functions that vLLM's models call. Triton's return None."""

    def elementwise(function: np.ufunc) -> Callable[[tl.tensor], tl.tensor]:
        builder = triton_interpreter.interpreter_builder
        return lambda x: tl.tensor(builder.unary_op(x.handle, function), x.type)

    for name in "exp", "log1p", "tanh":
        setattr(libdevice, name, elementwise(getattr(np, name)))
