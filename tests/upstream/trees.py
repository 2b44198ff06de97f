"""Small made-up vLLMs and plugins."""

import textwrap
import zipfile


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return root


def vllm_files(modules):
    """`modules` maps a path inside the package to its text. One text alone is vllm/core.py."""
    modules = {"core.py": modules} if isinstance(modules, str) else modules
    return {f"vllm/{name}": text for name, text in {"__init__.py": "", **modules}.items()}


def write_wheel(folder, version, files):
    folder.mkdir(exist_ok=True)
    path = folder / f"vllm-{version}-py3-none-any.whl"
    info = f"vllm-{version}.dist-info"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return path


def outline(findings):
    return [(finding["severity"], finding["kind"], finding["line"]) for finding in findings]
