"""Breaks a cache entry in every way, and prints what Triton's next compile makes of each."""

import errno
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import triton

from tests.plugin.compile_with_faults import build, build_module
from vllm_plugin.targets import kernel_cache

DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-2]),
}


def use(folder, like=None):
    if like:
        shutil.copytree(like, folder)
    triton.knobs.cache.dir = str(folder)


def twice(file, binary):
    """Whether each of two starts finds the file's entry. Both must get the right binary."""
    if ".so" in file.suffixes:
        found = []
        for _ in range(2):
            with mock.patch.object(kernel_cache, "_write", wraps=kernel_cache._write) as write:
                assert build_module() == "loaded"
            found.append(not write.called)
        return found
    results = build(), build()
    assert [each["binary"] for each in results] == [binary] * 2
    return [each["cached"] for each in results]


def full_for(name, folder):
    write = kernel_cache._write

    def write_or_fail(path, data):
        if path.name == name and path.is_relative_to(folder):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    return mock.patch.object(kernel_cache, "_write", write_or_fail)


def report(root):
    use(whole := root / "whole")
    binary, _ = build()["binary"], build_module()
    files, rebuilt = [path.relative_to(whole) for path in whole.glob("*/*")], {}
    for file in files:
        for name, damage in DAMAGE.items():
            use(folder := root / f"{name}-{file.name}", like=whole)
            damage(folder / file)
            rebuilt[f"{file.name} {name}"] = twice(file, binary)

    stale_lists = []
    for file in (each for each in files if each.suffix != ".crc"):
        use(folder := root / f"full-{file.name}")
        with full_for(file.name, folder):
            build_module() if ".so" in file.suffixes else build()
        shutil.rmtree(kernel_cache._fallback_folder())  # as when the process ends
        stale_lists += map(str, folder.glob("*/__grp__*"))
        rebuilt[f"{file.name} sent elsewhere"] = twice(file, binary)

    use(root / "copied", like=whole)
    next(whole.glob("*/*.cubin")).write_bytes(b"another kernel")
    copied = twice(Path("fill_kernel.cubin"), binary)
    shutil.rmtree(whole)
    use((root / "copied").rename(root / "moved"))
    moved = twice(Path("fill_kernel.cubin"), binary) + twice(Path("launcher.so"), binary)
    return {"rebuilt": rebuilt, "stale lists": stale_lists, "relocated": copied + moved}


if __name__ == "__main__":
    kernel_cache.guard_kernel_cache()
    print(json.dumps(report(Path(sys.argv[1]))))
