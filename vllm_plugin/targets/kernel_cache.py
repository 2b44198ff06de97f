"""Triton's cache of compiled kernels, made to outlast a full or read-only folder and damage."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import zlib
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger

_FIX = "Make room or grant access, or point TRITON_CACHE_DIR at another folder."


def _checksum(data: bytes) -> bytes:
    return f"{len(data)} {zlib.crc32(data)}".encode()


def _is_intact(path: str) -> bool:
    """Check a cached file against its checksum.

    A file that was written without the plugin has none, and is compiled once more.
    """
    try:
        if Path(f"{path}.crc").read_bytes() == _checksum(Path(path).read_bytes()):
            return True
    except OSError:
        return False
    logger.warning("%s is damaged, so it is compiled again.", path)
    return False


def _write(path: Path, data: bytes) -> str:
    """Write a file and its checksum, each atomically, and return the file's path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, content in (path.name, data), (f"{path.name}.crc", _checksum(data)):
        partial = path.with_name(f"tmp.{os.urandom(8).hex()}")
        try:
            partial.write_bytes(content)
            partial.replace(path.with_name(name))
        finally:
            partial.unlink(missing_ok=True)
    return str(path)


@functools.cache
def _fallback_folder() -> str:
    folder = tempfile.mkdtemp(prefix="vllm-plugin-kernels-")
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)  # A forked worker skips atexit.
    return folder


class GuardedCache(FileCacheManager):
    """A cache manager that checksums its files, and falls back to a temporary folder.

    Triton loads what it finds unchecked: a damaged binary is a crash, or a wrong kernel.
    """

    def __init__(self, key: str, **kind: bool) -> None:
        self._overrides = kind.get("override", False)  # These are files that a user has edited.
        with contextlib.suppress(OSError):  # from making the folder, which `put` tries again
            super().__init__(key, **kind)

    def has_file(self, filename: str) -> bool:
        path = self._make_path(filename)
        return os.path.exists(path) and (self._overrides or _is_intact(path))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Find all of a kernel's files, or none. Triton 3.6 would return those that are left.

        They are looked for beside the list, whose own paths go stale when a cache is moved.
        """
        if (listing := self.get_file(f"__grp__{filename}")) is None:
            return None
        names = json.loads(Path(listing).read_bytes())["child_paths"]
        group = {name: self._make_path(name) for name in names}
        return group if all(map(_is_intact, group.values())) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        """List a kernel's files, unless one is in the fallback folder, which is temporary.

        Programs without the plugin share the cache, and would trust the list.
        """
        if all(Path(path).parent == Path(self.cache_dir) for path in group.values()):
            super().put_group(filename, group)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return _write(Path(self.cache_dir, filename), content)
        except OSError as error:
            problem = f"{Path(self.cache_dir).parent} cannot be written: {error.strerror}"
        try:
            path = _write(Path(_fallback_folder(), self.key, filename), content)
        except OSError as error:
            raise UnsupportedError(
                f"The kernel cache {problem}. Nor can a temporary folder. {_FIX}"
            ) from error
        logger.warning_once(
            "The kernel cache %s. Every start will compile again. %s", problem, _FIX
        )
        return path


def guard_kernel_cache() -> None:
    """Install `GuardedCache`, unless the user names a manager in TRITON_CACHE_MANAGER."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = GuardedCache
