"""The baseline for our own plugin, shipped because start-up has no older vLLM to compare with.

`python -m vllm_plugin.upstream.snapshot` rewrites it.
"""

import contextlib
import json
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_plugin.compat.releases import SUPPORTED
from vllm_plugin.upstream import check, plugins, sources
from vllm_plugin.upstream.findings import group

FILE = Path(__file__).with_name("baseline.json")


def _pack(facts: set[str]) -> dict[str, str]:
    return {subject: " ".join(sorted(words)) for subject, words in sorted(group(facts).items())}


def _unpack(packed: dict[str, str]) -> set[str]:
    return {f"{subject} {word}" for subject, words in packed.items() for word in words.split()}


def load() -> dict[str, set[str]]:
    """The facts of each release."""
    stored = json.loads(FILE.read_text())
    releases = stored["releases"]
    return {release: _unpack(stored["all"]) | _unpack(own) for release, own in releases.items()}


def baseline_for(version: str | None) -> tuple[str, set[str]]:
    """The last supported release that is not later than `version`, or else the newest."""
    facts = load()
    release = list(facts)[-1]
    with contextlib.suppress(InvalidVersion):
        base = Version(Version(version or "").base_version)
        release = max((r for r in facts if Version(r) <= base), key=Version, default=release)
    return release, facts[release]


def regenerate() -> None:
    facts = {}
    for release in SUPPORTED:
        with sources.open_vllm(release) as vllm:
            facts[release] = check.survey(plugins.own(), vllm).facts
    common = set.intersection(*facts.values())
    releases = {release: _pack(own - common) for release, own in facts.items()}
    FILE.write_text(json.dumps({"all": _pack(common), "releases": releases}, indent=1) + "\n")


if __name__ == "__main__":
    regenerate()
