"""A vendor's machine: it has the simulated device, and its torch and Triton have no CUDA."""

import contextlib
import importlib.util
import multiprocessing
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

from tests.e2e import forked
from tests.support import ROOT, run_python, with_path

PACKAGE = ROOT / "examples/simulated_target"
_NVIDIAS = "backends/nvidia", "language/extra/cuda", "tools/extra/cuda"


def vendors_machine(folder):
    """Lay it out in `folder`, and return the variables that make a process run on it."""
    site, project = folder / "site", shutil.copytree(PACKAGE, folder / "project")
    options = "--quiet", "--no-deps", "--no-build-isolation", "--offline", "--target", site
    run_python("-m", "uv", "pip", "install", *options, project)
    triton = Path(importlib.util.find_spec("triton").origin).parent
    shutil.copytree(triton, site / "triton", copy_function=os.symlink)
    for part in _NVIDIAS:
        shutil.rmtree(site / "triton" / part)
    shutil.copy(Path(__file__).with_name("without_cuda.py"), site / "sitecustomize.py")
    return {
        "PYTHONPATH": with_path(site),
        "TRITON_BACKENDS_IN_TREE": "1",  # or its entry points would name the part that is gone
        "VLLM_TRITON_TARGET": "simulated",
    }


@contextlib.contextmanager
def engine(machine, model, **settings):
    """`forked.engine`, in a new process that has the variables of `machine`."""
    with (
        mock.patch.dict(os.environ, machine),
        mock.patch.object(sys, "path", [*machine["PYTHONPATH"].split(os.pathsep), *sys.path]),
        mock.patch.object(forked, "_CONTEXT", multiprocessing.get_context("spawn")),
        forked.engine(model, **settings) as call,
    ):
        yield call
