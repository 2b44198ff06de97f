"""The serving benchmark: its requests, its plan, its tables, and one run on a tiny model."""

import json
import textwrap
from argparse import Namespace
from unittest import mock

import pytest
from transformers import AutoConfig

from benchmarks.load_client import figures
from benchmarks.load_curves import LATENCIES, LoadCurves
from benchmarks.load_run import Run, compile_every_size
from benchmarks.servers import as_flags, environment, own_settings
from benchmarks.serving import plan
from benchmarks.workloads import WORKLOADS, Load
from tests.e2e.seeded import TINY
from tests.support import ON_GPU, run_python

CLIENTS, FULL, ARRIVALS = map(Load.parse, ("64", "256", "90%"))


def point(throughput, latency):
    rates = {"output_throughput": throughput, "request_throughput": throughput / 200}
    return dict.fromkeys(LATENCIES, latency) | rates


def test_runs_do_the_same_work_and_share_only_the_prefixes():
    first, second = (WORKLOADS["agents"].requests(60, seed, 1000) for seed in "ab")
    assert first == WORKLOADS["agents"].requests(60, "a", 1000)
    assert len({tuple(prompt[:4096]) for prompt, _ in first}) == 8
    assert len({len(prompt) for prompt, _ in first}) > 50
    for (prompt, new_tokens), (other, its_tokens) in zip(first, second, strict=True):
        assert (prompt[:4096], len(prompt), new_tokens) == (other[:4096], len(other), its_tokens)
        assert prompt[4096:4112] != other[4096:4112]


def test_the_peer_goes_first_and_measures_its_capacity_before_any_rate():
    missing = plan(LoadCurves("load", "stock", ""), ["plugin", "stock"], ["chat"], [ARRIVALS])
    assert list(missing.items()) == [
        ("stock", {"chat": [FULL, ARRIVALS]}),
        ("plugin", {"chat": [ARRIVALS]}),
    ]


def test_a_later_run_takes_the_capacity_and_the_points_that_are_there():
    curves = LoadCurves("load", "stock", "")
    with pytest.raises(SystemExit, match="Add stock to --servers"):
        plan(curves, ["plugin"], ["chat"], [ARRIVALS])
    curves.add("chat", "stock", FULL, point(5000, 1))
    curves.add("chat", "plugin", CLIENTS, point(5000, 1))
    assert curves.capacity("chat") == 25
    assert plan(curves, ["plugin"], ["chat"], [CLIENTS, ARRIVALS]) == {
        "plugin": {"chat": [ARRIVALS]}
    }
    assert plan(curves, ["plugin"], ["chat"], [CLIENTS]) == {}


def test_throughput_is_against_stocks_best_budget_and_latency_against_its_defaults(tmp_path):
    curves = LoadCurves("load", "stock", "", "A card")
    runs = {"stock": (400, 10), "stock-512": (200, 5), "stock-4096": (500, 40), "plugin": (600, 20)}
    for server, values in runs.items():
        curves.add("chat", server, CLIENTS, point(*values))
    curves.save(tmp_path)
    curves.plot("chat", tmp_path)
    assert LoadCurves.load(tmp_path / "load.json") == curves
    lines = (tmp_path / "load.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[2:5]] for line in lines if "clients" in line]
    assert rows == [
        ["stock", "400", "10.0"],
        ["stock-4096", "500", "40.0"],
        ["plugin", "600 (1.20x)", "20.0 (0.50x)"],
    ]
    assert (tmp_path / "load-chat.png").read_bytes().startswith(b"\x89PNG")


def test_under_arrivals_throughput_is_against_a_stock_server_that_is_not_shown():
    curves = LoadCurves("load", "stock", "")
    runs = {"stock": (400, 10), "stock-512": (410, 8), "stock-4096": (500, 9), "plugin": (450, 9)}
    for server, values in runs.items():
        curves.add("chat", server, ARRIVALS, point(*values))
    assert "stock-4096" not in curves.table()
    assert "450 (0.90x)" in curves.table()


@pytest.mark.parametrize(("workload", "count"), [("agents", 8), ("chat", 0)])
def test_every_prefix_is_warm_however_few_the_clients(workload, count):
    server, run = mock.Mock(), Run(Namespace(scale=0.01), LoadCurves("", "", ""), "", range(99))
    with mock.patch("benchmarks.load_client.send", return_value={"duration": 1}):
        run._warm_up(server, workload, [Load(clients=2)])
    warm = {tuple(call.args[0]) for call in server.complete.call_args_list}
    assert len(warm) == count
    assert warm <= {
        tuple(prompt[:41]) for prompt, _ in WORKLOADS[workload].requests(99, "", 99, 0.01)
    }


def time_a_point(folder, compile_seconds):
    """Runs take 10 s, and each has a higher throughput than the one before."""
    server, curves = mock.Mock(), LoadCurves("load", "stock", "")
    server.name, server.take_compile_seconds.side_effect = "stock", [9.0, *compile_seconds]
    runs = (point(throughput, 1) | {"duration": 10} for throughput in range(100, 999, 100))
    run = Run(Namespace(rounds=1, scale=0.01, out=folder), curves, "", range(99))
    with (
        mock.patch.multiple(Run, _note_setup=mock.DEFAULT, _warm_up=mock.DEFAULT),
        mock.patch("benchmarks.load_client.send", side_effect=runs),
    ):
        run.measure(server, {"chat": [CLIENTS]})
    return curves.get("chat", "stock", CLIENTS)["output_throughput"]


def test_a_point_is_the_first_run_in_which_the_server_compiled_nothing(tmp_path):
    assert time_a_point(tmp_path, [0.0]) == 100
    assert time_a_point(tmp_path, [6.0, 0.2, 0.05, 0.0]) == 400
    with pytest.raises(SystemExit, match="stock still compiled kernels in each of 6 runs"):
        time_a_point(tmp_path, [1.0] * 6)


def test_prompts_of_every_size_are_sent_while_they_compile():
    server = mock.Mock()
    server.call.return_value = "1024"
    server.take_compile_seconds.side_effect = [0.5, 0.0, 0.0, 0.5, 0.0, 0.0, 0.0, 0.0]
    compile_every_size(server)
    lengths = [len(call.args[0]) for call in server.complete.call_args_list]
    assert lengths == [start + more for start in range(992, 736, -32) for more in (16, 1)]


@pytest.mark.parametrize("longest", [7, 63, 70, 256])
def test_the_prompts_reach_every_kernel_of_stock_vllms_router(longest):
    def kernel(tokens):
        return -(-tokens // 32), tokens % 16 == 0

    server = mock.Mock()
    server.call.return_value, server.take_compile_seconds.return_value = str(longest), 1.0
    compile_every_size(server)
    reached = {kernel(len(call.args[0])) for call in server.complete.call_args_list}
    assert reached == set(map(kernel, range(1, longest + 1)))


def test_the_compile_clock_counts_a_compilation_once():
    code = """
        from benchmarks.compile_clock import CompileClock
        from tests.ops.offline_compiler import compiling_for
        from vllm_plugin.ops.pdl import spacer_kernel

        clock = CompileClock()
        with compiling_for("sm_90"):
            for _ in range(2):
                spacer_kernel[(1,)]()
                print(clock.take() > 0)
    """
    assert run_python("-c", textwrap.dedent(code)).stdout.split() == ["True", "False"]


def test_a_short_answer_stops_the_benchmark():
    with pytest.raises(SystemExit, match="did not finish every request: Bad Request"):
        figures({"output_lens": [7, 0], "errors": ["", "Bad Request"]}, [7, 9])


def test_a_servers_name_gives_its_flags():
    assert as_flags(own_settings("stock-2048")) == ["--max-num-batched-tokens", "2048"]
    _, options = as_flags(own_settings("paced-512-6"))
    assert json.loads(options) == {"pacing": {"step_tokens": 512, "drain_steps": 6}}
    for name in "paced", "stock-big", "plugin-3":
        with pytest.raises(SystemExit, match=f"no server named {name}"):
            own_settings(name)


def test_stock_gets_no_variable_that_the_plugin_has_set(monkeypatch):
    monkeypatch.setenv("SET_BY_AN_IMPORT", "1")
    assert "SET_BY_AN_IMPORT" not in environment("stock")
    assert environment("stock-2048")["VLLM_TRITON_TARGET"] == "off"
    assert environment("unpaced")["VLLM_TRITON_TARGET"] != "off"


@pytest.mark.slow
def test_a_run_on_a_tiny_model_is_continued_by_the_next(tmp_path):
    settings = TINY | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1}
    AutoConfig.for_model("qwen3", **settings).save_pretrained(model := tmp_path / "tiny")
    command = ["-m", "benchmarks.serving", "--model", model, "--out", tmp_path, "--peer", "unpaced"]
    command += ["--workloads", "long", "--scale", 0.003, "--rounds", 1, "--seconds", 4]
    command += ["--kv-gib", 0.01, "--flags=--max-model-len 64 --max-num-seqs 24"]
    target = {"VLLM_TRITON_TARGET": "cuda" if ON_GPU else "interpreter"}
    run_python(*command, "--loads", "90%", "--servers", "unpaced", **target)
    table = run_python(*command, "--loads", 2, "90%", "--servers", "paced-16", **target).stdout
    curves = LoadCurves.load(tmp_path / "load.json")
    unpaced, paced = (curves.points["long"][server] for server in ("unpaced", "paced-16"))
    assert (list(unpaced), list(paced)) == (["24", "90%"], ["2", "90%"])
    assert paced["90%"]["completed"] == unpaced["90%"]["completed"]
    assert all(paced["2"][key] > 0 for key in LATENCIES)
    assert "`paced-16`: Prompts are paced: they join decodes in steps of 16 tokens." in table
    assert "`unpaced`: Prompts are not paced" in table
    assert (tmp_path / "load-long.png").exists()
    other = run_python(*command, "--rounds", 2, check=False, **target)
    assert "Give the same options, or another --name" in other.stderr
