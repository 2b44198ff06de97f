"""Which libraries the communicator loads. Each is a stand-in that only has NCCL's names."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

from vllm_plugin.compat.nccl import UNUSED
from vllm_plugin.compat.patches import GPU_PATCHES
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets.accelerator import Cpu
from vllm_plugin.worker import communicator

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def library(folder, lacking):
    names = [each.name for each in NCCLLibrary.exported_functions if each.name not in lacking]
    source, path = "".join(f"int {name}() {{ return 0; }}" for name in names), folder / "nccl.so"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return str(path)


def patch_the_loader(monkeypatch):
    (patch,) = [each for each in GPU_PATCHES if "NCCLLibrary" in each.name]
    monkeypatch.setattr(patch.name, patch.replacement.wrap(NCCLLibrary.__init__))


@pytest.mark.parametrize("lacking", [UNUSED[:2], UNUSED], ids=["NCCL 2.28", "RCCL"])
def test_a_library_loads_that_vllm_alone_rejects(tmp_path, monkeypatch, lacking):
    path = library(tmp_path, lacking)
    with pytest.raises(AttributeError, match="ncclCommSuspend"):
        NCCLLibrary(path)
    patch_the_loader(monkeypatch)
    loaded = NCCLLibrary(path)
    absent = [each.name for each in loaded.exported_functions if not loaded.has_symbol(each.name)]
    assert absent == list(lacking)


@pytest.mark.parametrize(
    ("lacking", "variable", "cause"),
    [
        (["ncclAllReduce"], {}, "undefined symbol: ncclAllReduce. Point VLLM_NCCL_SO_PATH"),
        ([], {"VLLM_NCCL_SO_PATH": "/nowhere/libnccl.so"}, "No such file.*Point VLLM_NCCL_SO_PATH"),
        ([], {"VLLM_DISABLE_PYNCCL": "1"}, "Unset VLLM_DISABLE_PYNCCL"),
    ],
)
def test_the_refusal_names_the_cause(tmp_path, monkeypatch, lacking, variable, cause):
    patch_the_loader(monkeypatch)
    for name, value in ({"VLLM_NCCL_SO_PATH": library(tmp_path, lacking)} | variable).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(communicator.DeviceCommunicatorBase, "__init__", lambda *_: None)
    monkeypatch.setattr(communicator, "PyNcclCommunicator", lambda *_: SimpleNamespace(disabled=1))
    monkeypatch.setattr(Cpu, "dist_backend", "nccl")
    with pytest.raises(UnsupportedError, match=cause):
        communicator.Communicator(None, torch.device("cpu"))
