"""Prints what becomes of Hopper's launches on other Tritons, and when a Gluon kernel fails."""

import json
import re
import threading
import warnings
from unittest import mock

import torch
import triton
from triton.experimental.gluon import language
from triton.runtime.errors import OutOfResources, PTXASError

from tests.ops.offline_compiler import QWEN3, compiling_for, launch_attention, meta
from tests.ops.offline_quantised import INT4, dense
from vllm_plugin import ops
from vllm_plugin.ops.gluon_fallback import triton_is_supported
from vllm_plugin.ops.precompile import Precompilation, record_launches
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.ops.tuning import sweep

VERSIONS = "3.5.1", "3.6.0", "3.8.0", "3.8.1+git1a2b", "3.9.0", "3.10.0", "3.60.0", "4.0.0"
FAULTS = [
    OutOfResources(2, 1, "shared memory"),
    PTXASError("out of registers"),
    RuntimeError("an illegal memory access"),
    OSError("no space left"),
    torch.OutOfMemoryError(),
]
LAUNCHES = {
    "attention": lambda: launch_attention(QWEN3, 1, 300, 300),
    "small M": lambda: dense(INT4, 4, gated=False),
    "persistent": lambda: dense(INT4, 16, gated=False),
}
META = torch.device("meta")


def note_launches():
    with record_launches(runtime_for("x", meta(1))) as launches:
        for launch in LAUNCHES.values():
            launch()
    return launches


def on_version(version):
    triton_is_supported.cache_clear()
    with (
        mock.patch.object(triton, "__version__", version),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        names = [kernel.__name__ for kernel, _, _ in note_launches()]
    triton_is_supported.cache_clear()
    launched = [name for name in names if re.search("attention|quantised|persistent", name)]
    return {"launched": launched, "warnings": [str(each.message) for each in caught]}


def run_sweep():
    case = ops.AttentionShape(*QWEN3), "prefill"
    trial = mock.Mock(launch=LAUNCHES["attention"], check=LAUNCHES["attention"])
    trial.workloads.return_value = [LAUNCHES["attention"]]
    with mock.patch.object(sweep, "AttentionTrial", return_value=trial):
        sweep.Sweep(runtime_for("x", meta(1)), META, [case]).run(case)


def error_of(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__


def with_fault(fault):
    def run(kernel, *args, **options):
        if kernel.is_gluon():
            raise fault

    callers = {
        "precompile": lambda: list(Precompilation(note_launches(), META)),
        "sweep": run_sweep,
    }
    with mock.patch.object(triton.JITFunction, "run", run):
        return {name: [error_of(c), error_of(c)] for name, c in (LAUNCHES | callers).items()}


def with_faults_on_threads():
    def run(kernel, *args, **options):
        if kernel.is_gluon() and threading.current_thread() is not threading.main_thread():
            raise SystemError("AST constructor recursion depth mismatch")
        return kernel.is_gluon()

    launches = note_launches()
    with mock.patch.object(triton.JITFunction, "run", run):
        return list(Precompilation(launches, META)).count(True)


if __name__ == "__main__":
    with compiling_for("sm_90"):
        report = {version: on_version(version) for version in VERSIONS}
        report |= {type(fault).__name__: with_fault(fault) for fault in FAULTS}
        report["compiled on the second try"] = with_faults_on_threads()
        del language.warp_specialize
        report["broken Gluon"] = [error_of(LAUNCHES[name]) for name in ("attention", "persistent")]
    print(json.dumps(report))
