"""`conformance` fails a replacement that ignores any one argument of its op, or any field of one.

The cases come from the ops' signatures. Each replacement is the op on torch, but for what it drops.
"""

import dataclasses
import inspect
import typing

import pytest
import torch

from tests.ops.helpers import with_kernels
from tests.support import DEVICE
from vllm_plugin.conformance.checks import CHECKS
from vllm_plugin.conformance.copies import map_leaves
from vllm_plugin.conformance.kernels import check_op
from vllm_plugin.ops import runtime
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.reference import TORCH_OPS

OPS, REQUIRED = runtime.replaceable_ops(), inspect.Parameter.empty
# What cannot change a result, and why.
HINTS = {
    "paged_attention.max_query_len": "an upper bound",
    "paged_attention.max_seq_len": "an upper bound",
    "paged_attention.plan": "a schedule for what the other arguments say",
    "paged_attention.out_scales": "the engine never passes it to a replacement",
    "plan_attention.max_query_len": "an upper bound",
    "plan_attention.max_seq_len": "an upper bound",
    "plan_attention.block_table": "it only lets shared prefixes be read once",
    "linear.settled_weight": "a promise that the weight may be read early",
    "fp8_linear.may_quantise": "a permission; the caller takes either kind of result",
    "BlockTableState.mirror": "the op's own cache",
    "BlockTableState.mirror_state": "the op's own cache",
    "QuantisedWeight.semaphores": "the op's own scratch",
    "QuantisedWeight.fp8_inputs": "a permission to quantise x",
    "QuantisedWeight.int8_inputs": "a permission to quantise x",
}


def fields_of(kind):
    """Map the fields of a named tuple or a quantised weight to their defaults."""
    if kind is QuantisedWeight or hasattr(kind, "_fields"):
        return {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    return {}


def structures_in(annotation):
    inner = typing.get_args(annotation)
    if fields_of(annotation):
        yield annotation
        inner = typing.get_type_hints(annotation).values()
    for each in inner:
        yield from structures_in(each)


def ops_by_structure():
    found = {}
    for op, function in OPS.items():
        for parameter in inspect.signature(function).parameters.values():
            for kind in structures_in(parameter.annotation):
                found.setdefault(kind, {})[op] = None
    return found


def dropped(value, default):
    """Return what an op that ignores `value` goes by: the default, or something neutral."""
    if default is not REQUIRED:
        return default
    if isinstance(value, torch.Tensor):
        return torch.zeros_like(value)  # What is written there is lost too.
    if isinstance(value, list | tuple) or dataclasses.is_dataclass(value):
        return map_leaves(lambda leaf: dropped(leaf, REQUIRED), value)
    return {bool: False, int: 1, float: 1e-6, str: "silu"}.get(type(value))


def without_field(value, kind, name):
    if isinstance(value, kind):
        change = {name: dropped(getattr(value, name), fields_of(kind)[name])}
        is_tuple = isinstance(value, tuple)
        return value._replace(**change) if is_tuple else dataclasses.replace(value, **change)
    if isinstance(value, tuple):
        parts = (without_field(each, kind, name) for each in value)
        return getattr(value, "_make", tuple)(parts)
    return value


def conforms(op, change):
    """Say whether the op's checks pass if `change(name, value)` is applied to its arguments."""
    signature = inspect.signature(OPS[op])

    def replacement(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        return TORCH_OPS[op](**{name: change(name, value) for name, value in given.items()})

    # The kernel that reads a plan is what shows its faults.
    readers = {check.through for check in CHECKS if check.op == op}
    others = {name: each for name, each in TORCH_OPS.items() if name not in readers}
    with with_kernels(others | {op: replacement}):
        if not runtime.runtime_for("x", torch.empty(0, device=DEVICE)).limits.fp8:
            pytest.skip("the chip has no FP8, so some arguments are never passed")
        try:
            check_op(op, torch.device(DEVICE), torch.bfloat16)
        except Exception:
            return False
    return True


@pytest.mark.parametrize("op", OPS)
def test_a_replacement_that_drops_nothing_conforms(op):
    assert conforms(op, lambda name, value: value)


ARGUMENTS = [f"{op}.{name}" for op in OPS for name in inspect.signature(OPS[op]).parameters]
FIELDS = {
    f"{kind.__name__}.{name}": (kind, name, list(takers))
    for kind, takers in ops_by_structure().items()
    for name in fields_of(kind)
}


@pytest.mark.parametrize("argument", ARGUMENTS)
def test_a_replacement_that_drops_an_argument_fails(argument):
    op, lost = argument.split(".")
    default = inspect.signature(OPS[op]).parameters[lost].default
    passes = conforms(op, lambda name, value: dropped(value, default) if name == lost else value)
    assert passes == (argument in HINTS)


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_of_an_argument_is_missed_by_some_op(field):
    kind, lost, takers = FIELDS[field]
    passes = (conforms(op, lambda _, value: without_field(value, kind, lost)) for op in takers)
    assert all(passes) == (field in HINTS)


def test_every_hint_exists():
    assert HINTS.keys() <= {*ARGUMENTS, *FIELDS}
