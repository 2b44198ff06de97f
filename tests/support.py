"""Picks the target that the suites run on. It must be imported before Triton is."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
if "PYTEST_XDIST_WORKER" in os.environ:  # or idle threads spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
_USERS_ENVIRONMENT = dict(os.environ)
for _name in "TRITON_INTERPRET", "VLLM_USE_BREAKABLE_CUDAGRAPH":  # from pytest-xdist's parent
    _USERS_ENVIRONMENT.pop(_name, None)

import pytest  # noqa: E402
import torch  # noqa: E402

ROOT = Path(__file__).parent.parent
ON_GPU = os.environ.get("VLLM_TRITON_TARGET") != "interpreter" and torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
torch.backends.cudnn.allow_tf32 = False  # or a reference's fp32 convolutions keep 10 bits
if not ON_GPU:
    assert os.environ.get("VLLM_TRITON_TARGET") != "cuda", "torch finds no GPU to test on"
    os.environ["TRITON_INTERPRET"] = "1"


def environment(**changes):
    """For a child process: the environment that the tests were started in. None unsets."""
    merged = {**_USERS_ENVIRONMENT, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def with_path(folder):
    """A PYTHONPATH that adds `folder`."""
    return os.pathsep.join(filter(None, [str(folder), _USERS_ENVIRONMENT.get("PYTHONPATH")]))


def run_python(*arguments, check=True, **changes):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**changes),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def isolated(namespace, preparation, *arguments):
    """A command's prefix, which runs it in a namespace of its own that a shell prepares."""
    prefix = ["unshare", "--map-root-user", namespace, "sh", "-c", f'{preparation} && exec "$@"']
    prefix += map(str, arguments or ["sh"])
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip(f"needs unshare {namespace}")
    return prefix


def on_small_disk(folder, options):
    """File modes do not stop root, so `folder` becomes a file system that is small or read-only."""
    return isolated("--mount", f'mount -t tmpfs -o {options} tmpfs "$0"', folder)
