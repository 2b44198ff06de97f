"""`vllm-plugin tune` and `warm`, and servers that start on what they leave."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from transformers import AutoConfig

from tests.e2e.catalogue import LATENT
from tests.e2e.quantised import settings_of
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import SMALL_CACHE, serve
from tests.support import ON_GPU, ROOT, run_python
from vllm_plugin.ops.tiles import ProductTile
from vllm_plugin.ops.tuning.table import Choice, Table

ENGINE = ["--dtype", "float32", "--max-num-seqs", 4, "--max-num-batched-tokens", 48]
PROMPTS = random_prompts([100, 7, 61], TINY["vocab_size"])


def vllm_plugin(*arguments, **options):
    return run_python("-m", "vllm_plugin.cli", *arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.interpreter)])
def test_a_server_takes_up_the_tuned_table_and_its_products_are_right(tmp_path, ranks):
    model = build_model(tmp_path / "model", "llama", **TINY, attention_bias=True, mlp_bias=True)
    cache, engine = {"VLLM_CACHE_ROOT": tmp_path / "cache"}, [*ENGINE, "-tp", ranks]
    printed = vllm_plugin("tune", model, *engine, **cache).stdout
    (path,) = (tmp_path / "cache").rglob("tiles/*.json")
    assert f"Saved to {path}" in printed
    table = Table.load(path)
    assert (len(table.products), len(table.attention)) == (5 * 5, 2)

    # At these sizes torch's product wins, so the table is made to choose ours.
    for shape, rows in table.products:
        table.products[shape, rows] = Choice(ProductTile(rows, 64, 64 if ON_GPU else 128, 4), 2.0)
    table.save(path)
    with serve(model, *engine, "--skip-tokenizer-init", **cache) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS, 5))
        before = server.call("report")["launches"]
        assert_equal_in_fp32(model, complete(server, [[5]], 3, echo=False))
        launches = server.call("report")["launches"]
        assert f"Using the tuned tiles in {path}" in server.log
    if not ON_GPU:  # where graphs hide the launches
        assert launches["gemv_kernel"] - before.get("gemv_kernel", 0) == 3 * (2 * 4 + 1)
        assert launches["small_m_kernel"] > 0
        assert "activation_kernel" not in launches


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_quantised_models_shapes_come_from_its_config_alone(tmp_path):
    code = """
import sys
from vllm_plugin import prepare
from vllm_plugin.targets.selection import start_kernels
target, device = start_kernels()
flags = ["--dtype", "bfloat16", "-tp", "2"]
config = prepare.config_without_weights([sys.argv[1], *flags])
from vllm_plugin.worker.tuning_cases import cases_to_tune
print(*cases_to_tune(config, target.configure_kernels(device), "products").values(), sep="\\n")
"""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
    sizes |= {"vocab_size": 512, "q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 128}
    config = AutoConfig.for_model("deepseek_v3", **TINY | LATENT | sizes)
    config.architectures = ["DeepseekV3ForCausalLM"]
    config.quantization_config = settings_of("fp8 in blocks")
    config.save_pretrained(tmp_path)
    labels = run_python("-c", code, tmp_path).stdout.splitlines()
    assert {"fp8 512 x 256, norm, gated, 1 row", "bfloat16 256 x 256, up to 8 rows"} <= set(labels)


def test_a_damaged_table_is_reported_and_ignored(tmp_path):
    code = """
from vllm_plugin.targets.selection import start_kernels
target, device = start_kernels()
from vllm_plugin.targets.tables import table_path
path = table_path(target.name, target.card(device))
path.parent.mkdir(parents=True)
path.write_text('{"version": 1, "sha')
assert target.configure_kernels(device).tiles.__class__.__name__ != "TunedTiles"
"""
    done = run_python("-c", code, VLLM_CACHE_ROOT=tmp_path)
    assert f"Ignoring the tile table {tmp_path}" in done.stdout + done.stderr
    assert "run `vllm-plugin tune` again" in done.stdout + done.stderr


@pytest.mark.slow
def test_tune_refuses_another_cards_table_and_two_runs_at_once_keep_both(tmp_path):
    model, out = build_model(tmp_path / "model", "llama", **TINY), tmp_path / "table.json"
    shutil.copy(ROOT / "ops/tuning/sm_90.json", out)
    replace(Table.load(out), card="Another card").save(out)
    before = out.read_bytes()
    refused = vllm_plugin("tune", model, *ENGINE, "--out", out, check=False)
    assert (refused.returncode, out.read_bytes()) == (2, before)
    assert f"Cannot add to {out}: it is for" in refused.stderr

    out.unlink()
    with ThreadPoolExecutor() as pool:
        command = partial(vllm_plugin, "tune", model, *ENGINE, "--out", out, "--only")
        list(pool.map(command, ["products", "attention"]))
    table = Table.load(out)
    assert (len(table.products), len(table.attention)) == (5 * 5, 2)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["tune", "warm"])
def test_a_folder_that_is_no_model_is_named(tmp_path, command):
    done = vllm_plugin(command, tmp_path, check=False)
    assert done.returncode == 2
    assert f"vllm-plugin: vLLM cannot set up {tmp_path}" in done.stderr


@pytest.mark.gpu
def test_after_warm_a_server_compiles_nothing(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    (tmp_path / "config").mkdir()
    shutil.copy(model / "config.json", tmp_path / "config")
    cache = {"TRITON_CACHE_DIR": tmp_path / "cache"}
    vllm_plugin("warm", tmp_path / "config", *ENGINE, *SMALL_CACHE, "--port", 9000, **cache)
    warmed = set((tmp_path / "cache").rglob("*.cubin"))
    with serve(model, *ENGINE, "--skip-tokenizer-init", **cache) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS, 5))
    assert len(warmed) > 10
    assert set((tmp_path / "cache").rglob("*.cubin")) == warmed


@pytest.mark.slow
def test_ops_on_torch_are_not_tuned(tmp_path):
    model, out = build_model(tmp_path / "model", "llama", **TINY), tmp_path / "tiles.json"
    words = "tune", model, *ENGINE, "--out", out
    assert "not tuned: linear\n" in vllm_plugin(*words, VLLM_TRITON_TORCH_OPS="linear").stdout
    table = Table.load(out)
    assert (len(table.products), len(table.attention)) == (0, 2)
    done = vllm_plugin(*words, check=False, VLLM_TRITON_TORCH_OPS="all")
    assert (done.returncode, "not tuned: linear, paged_attention" in done.stderr) == (2, True)
