"""The baseline for our own plugin, shipped because start-up has no older vLLM to compare with.

`python -m vllm_plugin.upstream.snapshot` rewrites it.
"""

import json
from pathlib import Path

from vllm_plugin.host.releases import SUPPORTED
from vllm_plugin.upstream import check, plugins, sources

FILE = Path(__file__).with_name("baseline.json")


def load() -> dict[str, set[str]]:
    """The facts of each release."""
    stored = json.loads(FILE.read_text())
    return {release: {*stored["all"], *facts} for release, facts in stored["releases"].items()}


def baseline_for(version: str | None) -> tuple[str, set[str]]:
    """A supported release is its own baseline, and the newest is that of every other."""
    facts = load()
    release = (version or "").partition("+")[0]
    if release not in facts:
        release = list(facts)[-1]
    return release, facts[release]


def regenerate() -> None:
    facts = {}
    for release in SUPPORTED:
        with sources.open_host(release) as host:
            facts[release] = check.survey(plugins.own(), host).facts
    common = set.intersection(*facts.values())
    releases = {release: sorted(own - common) for release, own in facts.items()}
    FILE.write_text(json.dumps({"all": sorted(common), "releases": releases}, indent=1) + "\n")


if __name__ == "__main__":
    regenerate()
