"""Generated parts of the docs are current, and the public names are listed."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks import report
from ci import releases
from tests.support import ROOT
from vllm_plugin import ops
from vllm_plugin.compat import patches
from vllm_plugin.compat.releases import SUPPORTED
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.tiles import TilePolicy
from vllm_plugin.targets import hooks
from vllm_plugin.targets.accelerator import Accelerator

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PORTED = Accelerator, DeviceLimits, TilePolicy


def members(kind):
    return [name for name in {*vars(kind), *kind.__annotations__} if not name.startswith("_")]


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_benchmark_tables_come_from_the_published_results(page):
    text = page.read_text()
    assert "<!-- results:" in text
    assert text == report.with_published_tables(text), "run python -m benchmarks.report"


def test_the_compatibility_table_comes_from_the_list_that_ci_uses():
    text = releases.PAGE.read_text()
    assert "<!-- releases -->" in text
    assert text == releases.with_table(text), "run python -m ci.releases --docs"


def test_the_page_on_adding_a_model_quotes_a_real_family():
    page = (ROOT / "docs" / "adding-a-model.md").read_text()
    quoted = re.search(r"```python\n(.*?)```", page, re.S)[1]
    assert (ROOT / "vllm_plugin/fusions/families/olmo2.py").read_text().endswith(quoted)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("kernels.md", ops.__all__),
        ("targets.md", [name for name in vars(hooks) if name.startswith("target_")]),
        ("porting.md", [f"`{name}`" for kind in PORTED for name in members(kind)]),
        ("architecture.md", [patch.name.rpartition(".")[2] for patch in patches.CONFIG_PATCHES]),
    ],
)
def test_every_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_wheel_admits_the_supported_releases_and_no_older_or_newer_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [admitted] = [
        r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "vllm"
    ]
    oldest, newest = Version(SUPPORTED[0]), Version(SUPPORTED[-1])
    others = [f"0.{oldest.minor - 1}.9", f"{newest}.post1", f"0.{newest.minor}.{newest.micro + 1}"]
    assert tuple(admitted.filter([*SUPPORTED, *others, f"0.{newest.minor + 1}.0"])) == SUPPORTED
    assert len(SUPPORTED) == 3
