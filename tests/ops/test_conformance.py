"""What `conformance` notices of a wrong kernel, and which op it blames."""

from functools import partial

import pytest
import torch

from tests.ops.helpers import with_kernels
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.conformance.checks import CHECKS
from vllm_plugin.conformance.command import certify
from vllm_plugin.conformance.kernels import KernelChecker, check_op
from vllm_plugin.ops import runtime
from vllm_plugin.ops.reference import TORCH_OPS
from vllm_plugin.targets.target import Target


def run(kernels, *patterns):
    with with_kernels(kernels):
        return certify(Target("test", None, ()), torch.device(DEVICE), patterns, models=False)


def test_every_op_has_a_check_and_every_check_a_name_of_its_own():
    assert {check.op for check in CHECKS} == runtime.replaceable_ops().keys()
    names = [check.name(dtype) for check in CHECKS for dtype in check.dtypes]
    assert len(set(names)) == len(names)


def test_our_kernels_pass_the_checks_that_need_fp8():
    """The interpreter target skips them, since its limits have none."""
    with with_kernels({}):
        checker = KernelChecker(torch.device(DEVICE))
        results = [checker.result_of(each, torch.bfloat16) for each in CHECKS if each.needs_fp8]
    assert {each.status for each in results} == {
        "passed" if checker.runtime.limits.fp8 else "skipped"
    }, results


def test_an_fp8_cache_needs_no_ptx_on_another_vendors_chip_with_fp8():
    assert run({}, "paged_attention, FP8 cache (bfloat16)").counts["passed"] == 1


def in_place(x, *args, **options):
    return x.copy_(TORCH_OPS["rms_norm"](x, *args, **options))


def past_its_view(x, *args, **options):
    x.as_strided((1,), (1,), 0).add_(x.ndim == 3)
    return TORCH_OPS["rms_norm"](x, *args, **options)


def in_fp32(x, *args, **options):
    return TORCH_OPS["rms_norm"](x.float(), *args, **options)


def with_a_nan(*args, **options):
    out = TORCH_OPS["rms_norm"](*args, **options)
    out[0, 0] = torch.nan
    return out


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (in_place, "elements in or around x must not change"),
        (past_its_view, "1 elements in or around x must not change"),
        (in_fp32, r"must be tensors of \[torch.bfloat16\], not \[torch.float32\]"),
        (with_a_nan, "1 numbers differ where one side is NaN"),
        (lambda x, *args, **options: x[:1], r"its shape is \[1, 4096\]"),
        (lambda *args, **options: None, r"not \[\]"),
    ],
)
def test_a_fault_besides_the_formula_is_named(kernel, message):
    with with_kernels({"rms_norm": kernel}), pytest.raises(AssertionError, match=message):
        check_op("rms_norm", torch.device(DEVICE), torch.bfloat16)


def test_a_cache_write_that_rounds_to_fp8_towards_zero_fails():
    def truncating(k, v, k_cache, *args, **scales):
        if k_cache.dtype != k.dtype:
            k = (k.view(torch.int16) & ~0xF).view(k.dtype)
        ops.write_kv_cache.__wrapped__(k, v, k_cache, *args, **scales)

    report = run({"write_kv_cache": truncating}, "write_kv_cache*(bfloat16)")
    assert [each.status for each in report.results] == ["passed", "failed"]
    assert "k_cache is wrong" in report.results[1].reason


def plan_without_padding(query_start_loc, seq_lens, shape, **options):
    plan = TORCH_OPS["plan_attention"](query_start_loc, seq_lens, shape, **options)
    plan.passes[0].work_tiles[0, 0] -= 1
    return plan


def attention_with_another_scale(*args, scale, **options):
    return TORCH_OPS["paged_attention"](*args, scale=1.1 * scale, **options)


@pytest.mark.parametrize(
    ("op", "kernel"),
    [("plan_attention", plan_without_padding), ("paged_attention", attention_with_another_scale)],
)
def test_of_a_plan_and_its_reader_the_wrong_one_is_blamed(op, kernel):
    report = run({op: kernel}, "*window*(bfloat16)")
    assert [each.op for each in report.results] == ["paged_attention", "plan_attention"]
    assert [each.blamed for each in report.results] == [op, op]


def test_an_op_is_not_blamed_because_its_replacement_steers_a_caller_past_a_fault():
    def wrong_beside_our_linear(x, *args, **options):
        is_ours = "linear" not in runtime.runtime_for("x", x).kernels
        return TORCH_OPS["lora_linear"](2 * x if is_ours else x, *args, **options)

    report = run({"lora_linear": wrong_beside_our_linear}, "lora_linear (bfloat16)")
    assert report.failing_ops == ["lora_linear"]


def test_after_a_fatal_error_only_its_op_is_blamed(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("an illegal memory access was encountered")

    def fatal(x, **options):
        monkeypatch.setattr(torch.Tensor, "to", refuse)  # It shows only in later calls.
        return x

    report = run({"gelu": fatal}, "layer_norm", "gelu", "sample")
    monkeypatch.undo()
    assert (report.failing_ops, report.exit_status) == (["gelu"], 1)
    assert report.counts == {"passed": 3, "failed": 1, "skipped": 8}
    assert "The device stopped working in gelu (bfloat16)" in report.summary()


def test_ops_on_torch_are_listed_apart_from_the_targets_own():
    report = run({"gelu": TORCH_OPS["gelu"], "rms_norm": in_fp32}, "gelu")
    assert (report.torch_ops, report.replaced_ops, report.exit_status) == (
        ["gelu"],
        ["rms_norm"],
        0,
    )


def ignoring_strides(op, x, *args, **options):
    return op(x.as_strided(x.shape, x.contiguous().stride()), *args, **options)


def up_to_128_rows(op, *args, **options):
    out = op(*args, **options)
    out[128:] = 0
    return out


def with_positions_in_fp16(op, positions, *args, **options):
    return op((positions.half().long()).clamp(max=4999), *args, **options)


def with_pythons_negative_index(op, *args, **options):
    return op(*args[:-1], args[-1] % 48, **options)


def writing_before_the_cache(op, k, v, k_cache, *args, **options):
    op(k, v, k_cache, *args, **options)
    k_cache.as_strided((1,), (1,), k_cache.storage_offset() - k_cache.stride(1)).zero_()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, ignoring_strides) for name in ("sample", "log_probabilities", "linear")),
        *((name, up_to_128_rows) for name in ("rms_norm", "layer_norm", "silu_and_mul")),
        *((name, with_positions_in_fp16) for name in ("rotary_embedding", "norm_rotate_and_cache")),
        ("write_latent_cache", with_pythons_negative_index),
        ("write_kv_cache", writing_before_the_cache),
    ],
)
def test_a_kernel_that_is_right_only_for_easy_inputs_fails(name, fault):
    check = f"{name} (float32)"
    assert run({name: TORCH_OPS[name]}, check).counts["failed"] == 0
    (result,) = run({name: partial(fault, TORCH_OPS[name])}, check).results
    assert result.blamed == name
    assert "Error" not in result.reason
