"""From what the user names (a version, a wheel, a folder) to vLLM's source files."""

import contextlib
import importlib.util
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from packaging.version import InvalidVersion, Version

from vllm_plugin.upstream import download
from vllm_plugin.upstream.findings import InputError


@dataclass(frozen=True)
class VllmSource:
    package: Path  # the folder that is imported as `vllm`
    version: str | None  # a checkout that was never built has none
    origin: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, ["vLLM", self.version, self.origin and f"({self.origin})"]))


def _version_in(package: Path) -> str | None:
    for file in (package / "_version.py", package / "version.py"):
        text = file.read_text(errors="replace") if file.is_file() else ""
        if match := re.search(r"""^__version__ = (?:version = )?['"](\d[^'"]*)""", text, re.M):
            return match[1]
    return None


def installed() -> VllmSource:
    spec = importlib.util.find_spec("vllm")  # for a top-level name, this imports nothing
    if spec is None or spec.origin is None:
        raise InputError("vLLM is not installed. Name a version, a wheel or a checkout instead")
    package = Path(spec.origin).parent
    return VllmSource(package, _version_in(package), "installed")


def _unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            if "vllm/__init__.py" not in archive.namelist():
                raise InputError(f"{wheel} is not a vLLM wheel: it has no vllm/__init__.py")
            for name in archive.namelist():
                path = PureWindowsPath(name)  # splits at either slash, and knows drives
                if path.anchor or ".." in path.parts:
                    raise InputError(f"{wheel} is damaged: {name!r} points outside it")
                if name.startswith("vllm/") and name.endswith((".py", ".pyi")):
                    archive.extract(name, folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{wheel} is damaged, or is not a wheel: {error}") from error


def _published(version: str) -> VllmSource:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "vllm-plugin" / "upstream" / version
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as work:
            unpacked = Path(work, "unpacked")
            _unpack(download.download_wheel(version, Path(work)), unpacked)
            try:
                unpacked.rename(folder)  # atomic, so an interrupted run leaves no half release
            except OSError:
                if not folder.is_dir():  # or else another run was faster
                    raise
    if not (folder / "vllm/__init__.py").is_file():
        raise InputError(f"the cached vLLM {version} is damaged. Delete {folder}")
    return VllmSource(folder / "vllm", _version_in(folder / "vllm") or version)


def _folder(path: Path) -> VllmSource:
    for package in (path / "vllm", path.resolve()):
        if package.name == "vllm" and (package / "__init__.py").is_file():
            return VllmSource(package, _version_in(package), str(path))
    raise InputError(f"{path} is not vLLM: it has no vllm/__init__.py")


def _named_release(name: str) -> VllmSource:
    if name == "installed":
        return installed()
    try:
        version = Version(download.latest_version() if name == "latest" else name)
    except InvalidVersion:
        raise InputError(f"{name!r} is neither a vLLM version nor a file or folder") from None
    return release(str(version))


def release(version: str, other_than: VllmSource | None = None) -> VllmSource:
    """The installed vLLM if it has this version, and otherwise the published one."""
    with contextlib.suppress(InputError, InvalidVersion):
        vllm = installed()
        is_excluded = (
            other_than is not None and vllm.package.resolve() == other_than.package.resolve()
        )
        if Version(vllm.version or "") == Version(version) and not is_excluded:
            return vllm
    return _published(version)


@contextlib.contextmanager
def open_vllm(name: str) -> Iterator[VllmSource]:
    path = Path(name).expanduser()
    if name and path.is_dir():
        yield _folder(path)
    elif path.is_file():
        with tempfile.TemporaryDirectory(prefix="vllm-wheel-") as folder:
            _unpack(path, Path(folder))
            package = Path(folder, "vllm")
            yield VllmSource(package, _version_in(package), path.name)
    else:
        yield _named_release(name)
