"""Every name of vLLM's that this plugin reads is checked."""

import argparse
import ast
import builtins
import importlib
import inspect
import re
import sys
from pathlib import Path

import packaging.version
import prometheus_client
import psutil
import pytest
import torch
import transformers
import triton

from tests.upstream.copies import copy_vllm, rewrite
from vllm_plugin.upstream import check_installed, plugins, snapshot, sources

GPU = "v1/worker/gpu"
# Each in one file alone, so that other classes keep a member of that name.
RENAMED = {
    f"{GPU}/states.py": ["last_sampled_tokens", "total_len", "req_id_to_index", "prefill_len"],
    f"{GPU}/model_runner.py": [
        "finish_requests",
        "update_requests",
        "masked_token_ids",
        "attn_groups",
        "rejection_sampler",
        "use_aux_hidden_state_outputs",
    ],
    f"{GPU}/model_states/default.py": ["rope_state"],
    f"{GPU}/model_states/encoder_only.py": ["encoder_attn_groups"],
    f"{GPU}/block_table.py": ["redirect_writes_to_null_block", "slot_mappings"],
    f"{GPU}/buffer_utils.py": ["np"],
    f"{GPU}/cudagraph_utils.py": ["needs_capture", "_warmup_for_capture", "_capture_descs"],
    f"{GPU}/sample/sampler.py": ["logits_processors", "use_fp64_gumbel", "needs_logits_processing"],
    f"{GPU}/sample/states.py": ["max_num_logprobs"],
    "v1/worker/utils.py": ["layer_names", "metadata_builders"],
    "v1/worker/gpu_worker.py": ["cudagraph_memory_estimate"],
    "v1/outputs.py": ["to_cpu_nonblocking"],
    "compilation/breakable_cudagraph.py": ["entries"],
    "config/cache.py": ["_extensible_kv_cache_resolved"],
    "forward_context.py": ["cudagraph_runtime_mode"],
    "ir/op.py": ["register_impl"],
    "model_executor/layers/fused_moe/routed_experts.py": ["swiglu_limit", "expert_map"],
    "model_executor/layers/fused_moe/router/grouped_topk_router.py": ["num_expert_group"],
    "model_executor/models/qwen3_vl.py": ["deepstack_input_embeds_num_tokens"],
}


@pytest.fixture(scope="module")
def nodes():
    """Without the kernels, which are given tensors and never import vLLM."""
    modules = plugins.own().modules
    files = (file for name, file in modules.items() if not name.startswith("vllm_plugin.ops"))
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


@pytest.fixture(scope="module")
def recorded():
    _, facts = snapshot.baseline_for(sources.installed().version)
    return {fact.split()[-1] for fact in facts if fact.startswith(("has ", "overrides "))}


def members_read(nodes):
    """Not those of modules, whose loss is a finding without any record, or parsed flags."""
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    bound = {alias.asname or alias.name for node in imports for alias in node.names}
    modules = {name for name in bound if name.islower()} - {"current_platform"} | {"args", "parsed"}
    for node in nodes:
        match node:
            case ast.Attribute(value=owner) if ast.unparse(owner) not in modules:
                yield node.attr
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                yield name


def our_names(nodes):
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.ClassDef(body=body):
                fields = (each for each in body if isinstance(each, ast.Assign | ast.AnnAssign))
                inner = (part for each in fields for part in ast.walk(each))
                yield from (part.id for part in inner if isinstance(part, ast.Name))


def library_names(nodes):
    """Those of the other modules that we import and of their classes, and Transformers' keys."""
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
    modules = [builtins, torch.cuda, torch.nn, torch.return_types, packaging.version, triton.knobs]
    modules += [triton.runtime, prometheus_client]
    for name in {"enum", "logging", *imported}:
        if name.partition(".")[0] in {"torch", "numpy", "psutil", *sys.stdlib_module_names}:
            modules.append(importlib.import_module(name))
    for module in modules:
        yield from vars(module)
        for cls in filter(inspect.isclass, list(vars(module).values())):
            yield from (name for base in cls.__mro__ for name in vars(base))
    instances = [torch.nn.Module(), psutil.virtual_memory(), transformers.PretrainedConfig()]
    instances += [
        argparse.ArgumentParser(),
        triton.Config({}),
        triton.runtime.Heuristics(print, [], {}),
    ]
    for instance in instances:
        yield from dir(instance)
    yield from inspect.signature(triton.autotune).parameters  # An autotuner keeps them.
    for file in Path(transformers.__file__).parent.glob("**/configuration_*.py"):
        yield from re.findall(r"\n    (\w+): ", file.read_text())


def test_the_record_has_every_member_of_vllms_that_the_source_reads(nodes, recorded):
    kernels = (file for name, file in plugins.own().modules.items() if ".ops." in name)
    everything = nodes + [
        node for file in kernels for node in ast.walk(ast.parse(file.read_text()))
    ]
    unexplained = set(members_read(nodes)) - {*our_names(everything), *library_names(nodes)}
    files = (package := sources.installed().package).rglob("*.py")
    of_others = {"models", "third_party", "transformers_utils"}  # These repeat others' names.
    core = (file for file in files if of_others.isdisjoint(file.relative_to(package).parts))
    member = re.compile(r"\n    (?:def |    +self\.)?(\w+)(?:: | = |\(\s*(?:self|cls))")
    of_vllm = unexplained & {name for file in core for name in member.findall(file.read_text())}
    assert len(of_vllm) > 150
    assert sorted(of_vllm - recorded) == []


def test_each_renamed_member_is_a_break(tmp_path, monkeypatch):
    vllm = sources.installed()
    package, renamed = copy_vllm(tmp_path), set()
    for file, names in RENAMED.items():
        for name in names:
            if re.search(rf"\b{name}\b", (package / file).read_text()):  # Releases differ.
                rewrite(package / file, rf"\b{name}\b", f"{name}_v2")
                renamed.add(name)
    monkeypatch.setattr(
        sources, "installed", lambda: sources.VllmSource(package, f"{vllm.version}.1")
    )
    broken = {finding.symbol.split(".")[-1] for finding in check_installed() if finding.is_break}
    assert len(renamed) > 25
    assert renamed - broken == set()
