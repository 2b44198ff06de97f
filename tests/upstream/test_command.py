"""The command's inputs, outputs and errors. The package index is a folder of made-up wheels."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.upstream.trees import vllm_files, write_tree, write_wheel

OLD = vllm_files("class A: ...")
NEW = vllm_files({"core.py": "", "v1.py": "class A: ...", "_C.so": ""})


@pytest.fixture
def plugin(tmp_path):
    return write_tree(tmp_path / "plugin", {"ours.py": "from vllm.core import A"})


@pytest.fixture
def options(tmp_path, plugin):
    return "--plugin", plugin, "--baseline", write_tree(tmp_path / "old", OLD)


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    write_wheel(tmp_path / "index", "1.0", OLD)
    write_wheel(tmp_path / "index", "2.0", NEW)
    return tmp_path / "index"


def assert_refused(result, *words):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert all(str(word) in result.err for word in words), result.err


def test_text_gives_the_place_the_change_the_replacement_and_the_baseline(run, index, options):
    result = run(index / "vllm-2.0-py3-none-any.whl", *options)
    assert result.status == 1
    assert result.out.splitlines()[1:] == [
        "ours.py:1: new break [moved] `vllm.core.A` has moved. Likely replacement: `vllm.v1.A`",
        f"1 break and 0 warnings in 1 use of vLLM. Baseline: vLLM ({options[-1]}). "
        "New since then: 1.",
    ]


def test_markdown_and_json_hold_the_same_finding(run, tmp_path, options):
    package = write_tree(tmp_path / "new", NEW) / "vllm"
    row = run(package, *options, "--format=markdown").out.splitlines()[-1]
    assert row == "| break | yes | `ours.py:1` | moved | `vllm.core.A` has moved | `vllm.v1.A` |"
    report = json.loads(run(package, *options, "--format=json").out)
    assert (report["breaks"], report["warnings"]) == (1, 0)
    assert report["findings"][0]["symbol"] == "vllm.core.A"


def test_every_format_tells_new_findings_from_those_of_the_baseline(run, tmp_path, plugin, options):
    write_tree(plugin, {"stale.py": "from vllm.core import Never"})
    arguments = write_tree(tmp_path / "new", NEW), *options
    text = run(*arguments).out
    assert "ours.py:1: new break" in text
    assert "stale.py:1: break" in text
    table = run(*arguments, "--format=markdown").out
    assert "| break | yes | `ours.py:1`" in table
    assert "| break | no | `stale.py:1`" in table
    report = json.loads(run(*arguments, "--format=json").out)
    assert [finding["is_new"] for finding in report["findings"]] == [True, False]
    assert (report["breaks"], report["new"]) == (2, 1)


def test_a_release_is_fetched_once_and_only_its_python_is_kept(run, tmp_path, index, options):
    assert "against vLLM 2.0" in run("latest", *options).out
    cached = {file.name for file in (tmp_path / "cache").rglob("*") if file.is_file()}
    assert cached == {"__init__.py", "core.py", "v1.py"}
    (index / "vllm-2.0-py3-none-any.whl").unlink()
    assert run("2.0", *options).status == 1


def test_setuptools_still_imports_after_a_download():
    """torch imports it, in any program that goes on to start vLLM."""
    code = "from vllm_plugin.upstream import sources; sources.release('2.0'); import setuptools"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_version_that_does_not_exist_is_named_and_not_cached(run, tmp_path, options):
    assert_refused(run("9.9.9", *options), "no wheel of vLLM 9.9.9", "2.0")
    assert list((tmp_path / "cache/vllm-plugin/upstream").iterdir()) == []


def test_a_release_with_only_an_sdist_is_refused_without_building_it(run, tmp_path, index, options):
    source = write_tree(tmp_path / "sdist", {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with tarfile.open(index / "vllm-3.0.tar.gz", "w:gz") as sdist:
        sdist.add(source, "vllm-3.0")
    assert_refused(run("3.0", *options), "no wheel of vLLM 3.0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:46] + b"??" + data[48:]]
)
def test_a_damaged_wheel_is_named(run, index, options, damage):
    wheel = index / "vllm-1.0-py3-none-any.whl"
    wheel.write_bytes(damage(wheel.read_bytes()))
    assert_refused(run(wheel, *options), wheel, "damaged")


def test_a_wheel_with_a_path_that_escapes_is_refused(run, index, options):
    wheel = write_wheel(index, "4.0", {**OLD, "vllm/../../escaped.py": ""})
    assert_refused(run(wheel, *options), wheel, "points outside")


def test_what_is_not_vllm_is_named(run, tmp_path, index, plugin, options):
    assert_refused(run(plugin, *options), plugin, "is not vLLM")
    other = write_wheel(index, "5.0", {"other/__init__.py": ""})
    assert_refused(run(other, *options), other, "is not a vLLM wheel")
    assert_refused(run(tmp_path / "absent.whl", *options), "absent.whl")
    assert_refused(run(options[-1], "--plugin", plugin, "--baseline", plugin), "is not vLLM")


def test_a_plugin_that_is_absent_empty_or_not_python_is_named(run, tmp_path, index, options):
    vllm = options[-1]
    assert_refused(run(vllm, "--plugin", tmp_path / "absent"), "absent", "does not exist")
    assert_refused(run(vllm, "--plugin", index), index, "no Python source")
    broken = write_tree(tmp_path / "broken", {"bad.py": "def ("})
    assert_refused(run(vllm, "--plugin", broken), "bad.py", "line 1")


def test_a_plugin_that_does_not_use_vllm_is_bad_input(run, tmp_path, options):
    unrelated = write_tree(tmp_path / "unrelated", {"a.py": "import os\nos.environ.get('vllm')"})
    assert_refused(run(options[-1], *options, "--plugin", unrelated), unrelated, "no use of vLLM")


@pytest.mark.parametrize(
    ("file", "given"),
    [
        ("vllm/ours.py", "vllm"),
        ("vllm/ours.py", "."),
        ("vllm/__init__.py", "vllm"),
        ("vllm/__init__.py", "."),
        ("src/vllm/core.py", "."),
        ("vllm.py", "vllm.py"),
    ],
)
def test_a_plugin_named_vllm_is_checked(findings, tmp_path, options, file, given):
    root = write_tree(tmp_path / "named", {file: "from vllm.core import A"})
    found = findings(write_tree(tmp_path / "new", NEW), *options, "--plugin", root / given)
    assert [finding["symbol"] for finding in found] == ["vllm.core.A"]


@pytest.mark.parametrize(
    ("file", "other"),
    [
        ("one/pk/__init__.py", "two/pk/__init__.py"),
        ("two/pk/__init__.py", "one/pk/__init__.py"),
        ("pk/tools/ours.py", "pk/other.py"),
    ],
)
def test_no_package_hides_another(findings, tmp_path, options, file, other):
    root = write_tree(tmp_path / "both", {file: "from vllm.core import A", other: "import vllm"})
    found = findings(write_tree(tmp_path / "new", NEW), *options, "--plugin", root)
    assert [finding["file"] for finding in found] == [file]


def test_a_malformed_pyproject_is_named(run, plugin, options):
    write_tree(plugin, {"pyproject.toml": "[tool.setuptools]\npackage-dir = 'src'"})
    assert_refused(run(options[-1], *options), "pyproject.toml", "package-dir")


def test_a_copy_of_vllm_is_no_plugin_and_no_part_of_one(run, findings, plugin, options):
    marks = "envs.py", "sampling_params.py", "platforms/interface.py"
    write_tree(plugin, vllm_files(dict.fromkeys(marks, "import vllm.absent")))
    assert findings(options[-1], *options) == []
    assert_refused(run(options[-1], *options, "--plugin", plugin / "vllm"), "is vLLM itself")


def test_links_are_followed_once(findings, tmp_path, plugin, options):
    checkout = write_tree(tmp_path / "checkout", {"setup.py": ""})
    for name, target in {"package": plugin, "twice": plugin, "up": tmp_path, "me": "."}.items():
        (checkout / name).symlink_to(target)
    (tmp_path / "link").symlink_to(checkout)
    found = findings(write_tree(tmp_path / "new", NEW), *options, "--plugin", tmp_path / "link")
    assert [finding["file"] for finding in found] == ["package/ours.py"]


@pytest.mark.parametrize(
    "code",
    ["A" + ".b" * 900, "A" + " + 1" * 20_000, "-" * 20_000 + "A", "(" * 300 + ")" * 300],
    ids=["attributes", "sum", "signs", "brackets"],
)
def test_deep_nesting_is_named(run, plugin, options, code):
    write_tree(plugin, {"deep.py": f"from vllm.core import A\ndef f(): return {code}"})
    assert_refused(run(options[-1], *options), "deep.py")


def test_tests_tools_and_environments_are_not_part_of_a_plugin(findings, plugin, options):
    names = ["tests/a.py", "benchmarks/a.py", ".venv/a.py", "env/a.py", "build/a.py", "setup.py"]
    write_tree(plugin, {**dict.fromkeys(names, "import vllm.absent"), "env/pyvenv.cfg": ""})
    assert findings(options[-1], *options) == []


def test_inspected_code_is_never_executed(run, tmp_path, index):
    trace = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    files = vllm_files(
        {"__init__.py": trace, "core.py": trace + "class A: ...", "version.py": trace}
    )
    plugin = {"ours/__init__.py": trace + "from vllm.core import A\nclass B(A): ...\nB()"}
    options = ["--plugin", write_tree(tmp_path / "traced", plugin)]
    options += ["--baseline", write_tree(tmp_path / "checkout", files)]
    for target in (tmp_path / "checkout", write_wheel(index, "6.0", files), "6.0"):
        assert run(target, *options).status == 0
    assert not (tmp_path / "ran").exists()


def test_importing_the_command_loads_no_heavy_library():
    code = "import sys, vllm_plugin.upstream.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"vllm", "torch", "griffe"} & set(loaded)
