"""Copies of the installed vLLM, with another version and some changes."""

import os
import re
import shutil

from vllm_plugin.upstream import sources


def copy_vllm(folder, version="0.99.0"):
    """Files are links until `rewrite` changes them. `folder` can go on a PYTHONPATH."""
    package = folder / "vllm"
    ignore = shutil.ignore_patterns("*.so", "__pycache__", "vllm-rs", "*.h", "*.hpp")
    shutil.copytree(sources.installed().package, package, ignore=ignore, copy_function=os.symlink)
    rewrite(package / "_version.py", r"(?m)^(__version__ = version = ).*", rf"\1'{version}'")
    (folder / f"vllm-{version}.dist-info").mkdir()
    (folder / f"vllm-{version}.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    return package


def rewrite(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text())
    assert count, f"{file} has no {pattern}"
    file.unlink()
    file.write_text(text)


def add_statement(file, function, statement):
    """At the start of each function of this name."""
    rewrite(
        file, rf"(?s)(\n( *)def {function}\(.*?\)(?: -> [^\n]*)?:\n)", rf"\1\2    {statement}\n"
    )
