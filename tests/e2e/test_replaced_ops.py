"""A target can replace every kernel, and its op needs only the arguments that its models use."""

import re
import sys
from unittest import mock

import pytest
from vllm import SamplingParams

from tests.e2e import drafters, forked, replayed, simulated
from tests.e2e.random_schedule import ENGINE, add_tokenizer, make_schedule, play
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_hybrid import EXPERTS, QWEN3_5
from tests.support import ROOT, with_path
from vllm_plugin import ops

LACKING = {
    "fused_experts": {"w13_bias", "w2_bias", "interleaved", "weight_on_input"},
    "route_experts": {"logit_scale", "expert_scales", "shared_logits"},
    "norm_rotate_and_cache": {"norm_values", "axes"},
    "rms_norm_into": {"scale"},
}


def without(op, lacking):
    def narrower(*args, **kwargs):
        if given := lacking & kwargs.keys():
            raise TypeError(f"{op.__name__} does not take {given}")
        return op(*args, **kwargs)

    return narrower


def narrow_the_ops():
    for name, lacking in LACKING.items():
        setattr(ops, name, without(getattr(ops, name), lacking))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mixtral", "gemma2"])
def test_ops_without_the_arguments_of_other_models_are_fused(tmp_path, model_type):
    model = build_model(tmp_path, model_type, **TINY)
    with forked.engine(model, before=narrow_the_ops) as call:
        assert call(forked.is_fused)
        completions = call(forked.complete, random_prompts([20], TINY["vocab_size"]))
    assert_equal_in_fp32(model, completions)


OWN_ALL_REDUCE = """
from vllm_plugin.targets import hookimpl

def all_reduce_add_norm(stream, part, ranks, *, norm_weight=None, eps=1e-6, norm_offset=0.0):
    import torch

    torch.distributed.all_reduce(part := part.clone(), group=ranks.device_group)
    stream += part
    if norm_weight is not None:
        return torch.rms_norm(stream, stream.shape[1:], norm_weight + norm_offset, eps)

@hookimpl
def target_base(): return "interpreter"

@hookimpl
def target_kernels(): return {"all_reduce_add_norm": all_reduce_add_norm}
"""


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_a_targets_all_reduce_spares_the_next_norm(tmp_path, install_package, model_type):
    folder = install_package("vllm_plugin.targets", "collective", OWN_ALL_REDUCE)
    machine = {"PYTHONPATH": with_path(folder), "VLLM_TRITON_TARGET": "collective"}
    model = build_model(tmp_path / "model", model_type, **TINY)
    flags = "--skip-tokenizer-init", "--dtype", "float32", "-tp", 2
    with serve(model, *flags, **machine) as server:
        completions = complete(server, random_prompts([20], TINY["vocab_size"]), 3)
        report = server.call("report")
    assert_equal_in_fp32(model, completions)
    steps, norms = (report["launches"][name] for name in ("gather_tables_kernel", "norm_kernel"))
    assert report["fused"]
    assert norms == steps * (TINY["num_hidden_layers"] + 1)  # each layer's first, and the last


# It replaces every op and the listed kernels of vLLM's by themselves, and notes other launches.
EVERYTHING = """
import functools, pkgutil
from vllm_plugin.targets import hookimpl

inside, called, unreached = [], set(), set()

def noting(name, function):
    def replacement(*args, **kwargs):
        called.add(name)
        inside.append(name)
        try:
            return function(*args, **kwargs)
        finally:
            inside.pop()
    return replacement

class Kernel:
    def __init__(self, name):
        self.name, self.kernel = name, [pkgutil.resolve_name(name)]
    def __getitem__(self, grid):
        return noting(self.name, self.kernel[0][grid])

@hookimpl
def target_base(): return "interpreter"

@hookimpl
def target_kernels(): return replacements()

@functools.cache
def replacements():
    from triton.runtime.interpreter import GridExecutor
    from vllm_plugin.ops.runtime import replaceable_ops

    launch = GridExecutor.__call__
    def watched(kernel, *args, **kwargs):
        if not inside:
            unreached.add(f"{kernel.fn.__module__}.{kernel.fn.__name__}")
        return launch(kernel, *args, **kwargs)
    GridExecutor.__call__ = watched
    ours = {name: noting(name, op) for name, op in replaceable_ops().items()}
    return ours | {name: Kernel(name) for name in OF_VLLM}
"""


def listed_kernels_of_vllm():
    page = (ROOT / "docs/porting.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (`_.*_kernel`) \|$", page, re.M)
    return [
        f"vllm.v1.worker.gpu.{module}.{kernel}"
        for module, kernels in rows
        for kernel in re.findall(r"\w+", kernels)
    ]


def generate_plainly(llm):
    """On the fast step, and then on vLLM's path."""
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    for fast_step in runner.fast_step, None:
        with mock.patch.object(runner, "fast_step", fast_step):
            prompt = {"prompt_token_ids": [3, 4, 5]}
            llm.generate(prompt, SamplingParams(max_tokens=3), use_tqdm=False)


def play_without_graphs(llm):
    with mock.patch.object(replayed, "capture"):  # A replay would launch outside of any op.
        play(llm, make_schedule(drafters.VOCABULARY, 16))


def launches(llm):
    target = sys.modules["vendor_everything"]
    return target.called, target.unreached


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_every_kernel_that_a_request_launches_can_be_replaced(tmp_path, install_package, is_hybrid):
    of_vllm = listed_kernels_of_vllm()
    folder = install_package(
        "vllm_plugin.targets", "everything", f"OF_VLLM = {of_vllm}{EVERYTHING}"
    )
    machine = {"PYTHONPATH": with_path(folder), "VLLM_TRITON_TARGET": "everything"}
    kind, sizes = ("qwen3_5_moe_text", QWEN3_5 | EXPERTS) if is_hybrid else ("qwen3", TINY)
    model = build_model(tmp_path / "model", kind, **sizes | {"vocab_size": drafters.VOCABULARY})
    add_tokenizer(model, drafters.VOCABULARY)
    with simulated.engine(machine, model, **ENGINE | {"num_gpu_blocks_override": 32}) as call:
        call(generate_plainly)
        called, unreached = call(launches)
        assert called >= {*of_vllm, "paged_attention", "sample"}
        assert len(of_vllm) == 6
        assert is_hybrid or not unreached
        call(play_without_graphs)
        _, unreached = call(launches)
    assert unreached  # vLLM's for penalties, which this target leaves as they are
    assert [name for name in unreached if not name.startswith("vllm.")] == []
