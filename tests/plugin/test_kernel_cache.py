"""Triton's real compiler on a cache that is damaged, full or read-only."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, environment, on_small_disk, run_python

pytestmark = pytest.mark.slow


def compile_in(cache, under=(), **variables):
    done = subprocess.run(
        [*under, sys.executable, "-m", "tests.plugin.compile_with_faults"],
        env=environment(TRITON_CACHE_DIR=cache, **variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    result = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None
    return result, done.stdout + done.stderr


def test_damaged_entries_are_compiled_again(tmp_path):
    first, _ = compile_in(tmp_path)
    assert (first["cached"], first["module"]) == (False, "loaded")
    (binary,), (module,) = tmp_path.glob("*/*.cubin"), tmp_path.glob("*/*.so")
    content = bytearray(binary.read_bytes())
    content[len(content) // 2] ^= 1
    binary.write_bytes(content)
    module.write_bytes(module.read_bytes()[:5000])

    second, log = compile_in(tmp_path)
    assert second == first
    assert f"{binary} is damaged" in log
    assert f"{module} is damaged" in log
    assert compile_in(tmp_path)[0] == {**first, "cached": True}


def test_an_entry_that_is_half_there_is_compiled_again_and_a_moved_cache_is_used(tmp_path):
    printed = run_python("-m", "tests.plugin.break_the_cache", tmp_path).stdout
    report = json.loads(printed.splitlines()[-1])
    cases = {"fill_kernel.cubin deleted", "__grp__fill_kernel.json emptied"}
    assert report["rebuilt"].keys() > cases | {"fill_kernel.cubin sent elsewhere"}
    assert any(case.startswith("launcher") for case in report["rebuilt"])
    assert report["rebuilt"] == {case: [False, True] for case in report["rebuilt"]}
    assert report["stale lists"] == []
    assert report["relocated"] == [True] * 6


def test_the_cache_is_guarded_as_soon_as_vllm_has_its_platform():
    code = """
from vllm.triton_utils import triton
print(triton.knobs.cache.manager_class.__name__)"""
    assert run_python("-c", code).stdout.splitlines()[-1] == "GuardedCache"


@pytest.mark.parametrize(
    ("options", "cause"), [("size=16k", "No space left on device"), ("ro", "Read-only file system")]
)
def test_a_folder_that_cannot_be_written_is_worked_around(tmp_path, options, cause):
    result, log = compile_in(tmp_path, on_small_disk(tmp_path, options))
    assert result["module"] == "loaded"
    assert log.count(f"{tmp_path} cannot be written: {cause}") == 1


def test_with_nowhere_to_write_the_error_names_the_way_out(tmp_path):
    result, log = compile_in(tmp_path, on_small_disk(tmp_path, "size=8k"), TMPDIR=tmp_path)
    assert result is None
    assert "UnsupportedError: The kernel cache" in log
    assert "point TRITON_CACHE_DIR at another folder" in log
