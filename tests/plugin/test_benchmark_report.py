import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.agreement import check_agreement, while_alike
from benchmarks.heat_map import POINTS, HeatMap
from benchmarks.report import Report, Row
from benchmarks.step_profile import FIRST_KERNEL, time_by_kernel
from benchmarks.turns import Job, run_in_turn
from tests.support import ROOT

ROWS = [
    Row("decode", "a", "us", plugin=5, peer=20),
    Row("decode", "b", "us", plugin=10, peer=10),
    Row("", "c", "tokens/s", plugin=3000, peer=2000),
]


def test_a_report_is_written_as_json_table_and_plot(tmp_path):
    report = Report("run", "Peer", "A card", ROWS)
    report.write(tmp_path)
    assert Report.load(tmp_path / "run.json") == report
    ratios = [
        line.split("|")[4].strip() for line in (tmp_path / "run.md").read_text().splitlines()[4:]
    ]
    assert ratios == ["4.00x", "1.00x", "1.50x", "**2.00x**"]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_less_memory_is_better():
    assert Row("", "weights", "GiB", plugin=4, peer=5).ratio == 1.25


def test_a_heat_map_is_a_report_with_another_plot(tmp_path):
    rows = [Row("", f"{point}", "us", plugin=10, peer=8 + n / 4) for n, point in enumerate(POINTS)]
    HeatMap("map", "Peer", "A card", rows).write(tmp_path)
    assert Report.load(tmp_path / "map.json").rows == rows
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrong", [[-3.0, -1.0, -2.0], [-1.0, float("nan"), -3.0]])
def test_engines_that_disagree_stop_the_benchmark(wrong):
    check_agreement([-1.01, -2.0, -3.0], [-1.0, -2.0, -3.0], spread=1.0)
    with pytest.raises(SystemExit, match="disagree"):
        check_agreement(wrong, [-1.0, -2.0, -3.0], spread=1.0)


def test_greedy_steps_are_compared_until_the_engines_part():
    ours = [[(1, -1.0), (2, -2.0), (3, -3.0), (4, -4.0)]]
    assert while_alike(ours, [[(1, -1.1), (2, -2.1), (9, -3.1), (4, -4.1)]]) == ([-2.0], [-2.1])
    with pytest.raises(SystemExit, match="disagree"):
        while_alike(ours, [[(1, -1.0), (9, -2.0), (3, -3.0), (4, -4.0)]])


def test_a_profile_gives_each_kernel_the_time_since_the_last_one_ended():
    step = [(1, FIRST_KERNEL), (4, "at::gemm<8>"), (9, "at::gemm<8>")]
    ends = [(10 * number + end, name) for number in range(5) for end, name in step]
    assert time_by_kernel(ends) == [("gemm", 2, 8), ("begin_decode_kernel", 1, 2)]


def prepare(delay):
    began = time.time()
    time.sleep(delay)
    prepared = time.time()

    def measure():
        start = time.time()
        time.sleep(0.2)
        return os.environ["SIDE"], prepared, start, time.time(), began

    return measure


def test_jobs_measure_one_at_a_time_once_all_are_prepared(monkeypatch):
    monkeypatch.chdir(ROOT)
    jobs = [Job(f"{__name__}:prepare", {"delay": n}, {"SIDE": str(n)}) for n in (0, 1)]
    first, second = run_in_turn(jobs)
    assert (first[0], second[0]) == ("0", "1")
    assert max(first[1], second[1]) <= first[2] < first[3] <= second[2]
    with pytest.raises(SystemExit, match="failed to start"):
        run_in_turn([jobs[0], jobs[1]._replace(arguments={})])


def test_no_benchmark_measures_while_another_starts(monkeypatch):
    monkeypatch.chdir(ROOT)
    runs = [[Job(f"{__name__}:prepare", {"delay": n}, {"SIDE": ""})] for n in (0, 3)]
    with ThreadPoolExecutor(2) as pool:
        (quick,), (slow,) = pool.map(run_in_turn, runs)
    (*_, start, end, _), (_, prepared, *_, began) = quick, slow
    assert prepared <= start or end <= began
