import pytest

from benchmarks.engines import check_agreement
from benchmarks.report import Report, Row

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


@pytest.mark.parametrize("wrong", [[-3.0, -1.0, -2.0], [-1.0, float("nan"), -3.0]])
def test_engines_that_disagree_stop_the_benchmark(wrong):
    check_agreement([-1.01, -2.0, -3.0], [-1.0, -2.0, -3.0])
    with pytest.raises(SystemExit, match="disagree"):
        check_agreement(wrong, [-1.0, -2.0, -3.0])
