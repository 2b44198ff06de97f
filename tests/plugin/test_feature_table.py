"""The feature table says what the recorded results say."""

import re

import pytest

from tests.e2e import features
from tests.support import ROOT


def test_the_page_is_current():
    text = features.PAGE.read_text()
    assert "| Tool calls" in text
    assert text == features.with_table(text), "run pytest --record-features"


def test_each_row_names_tests_that_exist():
    for start in (start for _, _, starts in features.ROWS for start in starts):
        path, function = re.match(r"([^:]+)(?:::(\w+))?", start).groups("test_")
        assert f"def {function}" in (ROOT / path).read_text(), start


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ({"a[1]": True, "b": True, "c": False}, "works"),
        ({"a[1]": True}, "not run"),
        ({"a[1]": True, "a[2]": False}, "FAILS"),
    ],
)
def test_a_feature_works_only_if_all_of_its_tests_passed(results, expected):
    assert features.verdict(results, ["a", "b"], "works") == expected
