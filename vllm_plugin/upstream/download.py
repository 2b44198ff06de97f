"""Wheels from the package index. pip fetches them, so its mirrors, proxies and logins apply."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

from vllm_plugin.upstream.findings import InputError

# Only the Python files are read, so any machine can take the wheel that every release has.
_PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 50))]
_WHEELS_ONLY = [
    "--only-binary=:all:",  # pip would run an sdist's setup.py
    "--ignore-requires-python",
    *(f"--platform={platform}_x86_64" for platform in _PLATFORMS),
]


def _pip() -> list[str]:
    """Return a command that runs pip. A uv environment has none, but ensurepip usually has one."""
    if PathFinder.find_spec("pip"):  # Asked for pip, setuptools' finder would break its own import.
        return [sys.executable, "-P", "-m", "pip"]  # -P: never a `pip.py` of the current folder
    for bundled in Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl"):
        return [sys.executable, str(bundled / "pip")]
    if pip := shutil.which("pip") or shutil.which("pip3"):
        return [pip]
    if uv := shutil.which("uv"):
        return [uv, "tool", "run", "pip"]
    raise InputError("fetching vLLM needs pip or uv. Install one, or pass the path of a wheel")


def _run_pip(wanted: str, *arguments: str) -> str:
    environment = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
    if index := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        environment.setdefault("PIP_INDEX_URL", index)
    command = [*_pip(), *arguments, *_WHEELS_ONLY]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return result.stdout
    offered = re.search(r"from versions: (\d[^)]*)\)", result.stderr)
    if offered:
        newest = ", ".join(offered[1].split(", ")[-3:])
        raise InputError(f"the package index has no wheel of vLLM {wanted}; its newest: {newest}")
    reason = (result.stderr.strip().splitlines() or ["pip failed"])[-1]
    raise InputError(f"cannot fetch vLLM {wanted}; is the package index reachable? {reason}")


def latest_version() -> str:
    listing = _run_pip("latest", "index", "versions", "vllm")
    if newest := re.search(r"^vllm \((\S+)\)", listing, re.MULTILINE):
        return newest[1]
    raise InputError("pip did not say which vLLM is the latest. Pass a version")


def download_wheel(version: str, folder: Path) -> Path:
    _run_pip(version, "download", f"vllm=={version}", "--no-deps", f"--dest={folder}")
    return next(folder.glob("*.whl"))
