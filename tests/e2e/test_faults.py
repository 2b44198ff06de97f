"""A server on cache folders that it cannot use, and the death of one worker of two."""

import pytest
import torch

from tests.e2e.seeded import assert_equal_in_fp32, complete
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, PROMPTS, build_family
from tests.e2e.test_soak import assert_a_killed_worker_ends
from tests.support import ON_GPU, on_small_disk

pytestmark = pytest.mark.slow


def serve_on_cache(model, cache, *arguments, under=()):
    folders = {"VLLM_CACHE_ROOT": cache / "vllm", "TRITON_CACHE_DIR": cache / "triton"}
    return serve(model, "--dtype", "float32", *ENGINE, *arguments, under=under, **folders)


@pytest.mark.parametrize("options", ["ro", "size=4k,nr_inodes=1"], ids=["read-only", "full"])
def test_cache_folders_that_cannot_be_written(tmp_path, options):
    model, cache = build_family(tmp_path / "model", "qwen3"), tmp_path / "cache"
    cache.mkdir()
    with serve_on_cache(model, cache, under=on_small_disk(cache, options)) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS[1:2], 3))
        assert f"{cache / 'vllm'} cannot be written" in server.log
        assert (f"{cache / 'triton'} cannot be written" in server.log) == ON_GPU


def test_every_cache_entry_is_cut_short(tmp_path):
    model, cache = build_family(tmp_path / "model", "qwen3"), tmp_path / "cache"
    with serve_on_cache(model, cache):
        entries = [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".crc"]
    assert entries
    for path in entries:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with serve_on_cache(model, cache) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS[1:2], 3))


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_one_killed_worker_of_two_ends_the_server(tmp_path):
    model = build_family(tmp_path, "qwen3")
    with serve(model, "--dtype", "float32", *ENGINE, "-tp", 2) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS[1:2], 3))
        assert_a_killed_worker_ends(server)
