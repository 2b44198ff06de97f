"""Which files make up a plugin, and the name under which each is imported."""

import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import vllm_plugin
from vllm_plugin.upstream.findings import InputError

_NEVER_SHIPPED = {"tests", "test", "benchmarks", "site-packages", "node_modules", "__pycache__"}
# Inside a package these names may be real subpackages.
_BESIDE_PACKAGES = {"benchmark", "build", "ci", "dist", "docs", "examples", "scripts", "tools"}
_BESIDE_PACKAGES |= {"third_party"}


@dataclass(frozen=True)
class Plugin:
    name: str
    root: Path  # findings give paths from here
    modules: dict[str, Path]

    @property
    def is_ours(self) -> bool:
        """Whether it is this project, installed or in any checkout."""
        return "vllm_plugin.compat.releases" in self.modules


def _is_vllm(folder: Path) -> bool:
    """Recognise vLLM's own package or checkout. A plugin's folder may have the same name."""
    marks = "envs.py", "sampling_params.py", "platforms/interface.py"
    packages = folder, folder / "vllm"
    return folder.name == "vllm" and any(
        all((package / mark).is_file() for mark in marks) for package in packages
    )


def _folders(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk like `os.walk`, following symlinks last, so that a folder keeps its own name."""
    seen, starts = set(root.resolve().parents), [str(root)]
    for start in starts:
        for folder, subfolders, files in os.walk(start):
            if (real := Path(folder).resolve()) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            yield folder, subfolders, files
            starts += filter(os.path.islink, (os.path.join(folder, name) for name in subfolders))


def _is_tooling(name: str) -> bool:
    return name in ("setup.py", "conftest.py") or name.startswith("test_")


def _sources(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in _folders(root):
        modules = sorted(name for name in files if name.endswith(".py") and not _is_tooling(name))
        is_a_project = Path(folder) == root or {"setup.py", "pyproject.toml"} & {*files}
        is_a_package = "__init__.py" in files or (modules and not is_a_project)
        skipped = _NEVER_SHIPPED if is_a_package else _NEVER_SHIPPED | _BESIDE_PACKAGES
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not (name in skipped or name.startswith("."))
            and not _is_vllm(Path(folder, name))
            and not Path(folder, name, "pyvenv.cfg").exists()
            and not Path(folder, name, "conda-meta").exists()
        )
        yield from (Path(folder, name) for name in modules)


def _module_name(file: Path, root: Path, packages: dict[Path, str]) -> str:
    mapped = next((folder for folder in file.parents if folder in packages), None)
    if mapped:
        parts = [*packages[mapped].split("."), *file.relative_to(mapped).with_suffix("").parts]
    else:
        inside = [folder for folder in file.parents if folder.is_relative_to(root)]
        top = next((f for f in reversed(inside) if (f / "__init__.py").is_file()), root)
        while (top / "__init__.py").is_file() and top != top.parent:
            top = top.parent
        parts = list(file.relative_to(top).with_suffix("").parts)
    parts = [part for part in parts if part not in ("", "__init__")]
    if parts[:1] == ["vllm"]:  # What it imports under that name is still vLLM.
        parts[0] = "vllm_"
    return ".".join(parts)


def _package_folders(root: Path) -> dict[Path, str]:
    """Folders that setuptools installs under another name, as it does three of ours."""
    file = root / "pyproject.toml"
    try:
        project = tomllib.loads(file.read_text()) if file.is_file() else {}
        folders = project.get("tool", {}).get("setuptools", {}).get("package-dir", {})
        return {root / folder: name for name, folder in folders.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read tool.setuptools.package-dir in {file}: {error}") from error


def at(path: Path) -> Plugin:
    """Find any plugin at a path: a checkout, a package's folder or one file."""
    if not path.exists():
        raise InputError(f"the plugin {path} does not exist")
    found = path.resolve()
    if _is_vllm(found) and (found / "envs.py").is_file():
        raise InputError(f"the plugin {path} is vLLM itself. Pass that as the target")
    root, files = (found, list(_sources(found))) if found.is_dir() else (found.parent, [found])
    if not any(file.suffix == ".py" for file in files):
        raise InputError(f"the plugin {path} has no Python source")
    packages, modules = _package_folders(root), {}
    for file in files:
        name = _module_name(file, root, packages)
        if name in modules:  # Two packages have one name, so the second goes by its path.
            name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        modules[name] = file
    return Plugin(str(path), root, modules)


def own() -> Plugin:
    package = Path(vllm_plugin.__file__).parent
    root = package.parent
    in_checkout = len(vllm_plugin.__path__) > 1
    packages = _package_folders(root) if in_checkout else {package: "vllm_plugin"}
    modules = {
        _module_name(file, root, packages): file
        for folder in packages
        for file in _sources(folder)
        if file.parent != Path(__file__).parent
    }
    return Plugin("vllm-triton-platform", root, modules)
