"""Changes in the code that a plugin bypasses, whose names may all have stayed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import griffe

from vllm_plugin.upstream import digests
from vllm_plugin.upstream.bypasses import Bypass
from vllm_plugin.upstream.findings import Facts, Finding, Survey, group
from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.records import Record, Records, describe, is_function
from vllm_plugin.upstream.tree import syntax

_MOST_NAMED = 4  # parts in a message; the diff has them all


def _is_stub(bypass: Bypass) -> bool:
    return bypass.target is not None and digests.is_stub(syntax(bypass.target))


def _stub_fact(bypass: Bypass) -> str:
    return f"stub {bypass.name.replace('.', ' ')}"


class Meaning:
    def __init__(self, inference: Inference, bypasses: Iterable[Bypass], survey: Survey) -> None:
        self._survey = survey
        self._records = Records(inference)
        self._bypasses: list[Bypass] = []
        for bypass in bypasses:
            same = [other for other in self._bypasses if other.target is bypass.target]
            if bypass.target is None:
                self._report_absence(bypass)
            elif same and bypass.optimisations:
                for other in same:
                    other.optimisations |= bypass.optimisations
            else:
                self._bypasses.append(bypass)
        for bypass in self._bypasses:
            record = self._record(bypass)
            survey.excerpts |= {f"{bypass.name} {name}": part for name, part in record.items()}
            if _is_stub(bypass):
                survey.facts.add(_stub_fact(bypass))
            else:
                survey.facts |= {f"body {bypass.name} {n}={p.digest}" for n, p in record.items()}
        survey.comparisons.append(self._compare)

    def _report_absence(self, bypass: Bypass) -> None:
        """Warn that bypassed code is gone: nothing breaks, but its work has moved elsewhere."""
        message = f"{bypass.subject}, and `{bypass.path}` does not exist"
        finding = bypass.site.finding("changed", bypass.path, message, None, is_break=False)
        self._survey.report(replace(finding, optimisations=tuple(sorted(bypass.optimisations))))

    def _record(self, bypass: Bypass) -> Record:
        target = bypass.target
        assert target is not None
        roots = [target]
        if isinstance(target, griffe.Class | griffe.Module):
            members = (each for each in target.members.values() if isinstance(each, griffe.Object))
            roots = list(filter(is_function, members))
        in_folder = bool(bypass.optimisations)
        return self._records.of(roots, bypass.lineage, bypass.shared, in_folder=in_folder)

    def _compare(self, baseline: Facts) -> Iterator[tuple[Finding, str]]:
        before, now = group(baseline), group(self._survey.facts)
        changes = []
        for bypass in self._bypasses:
            old, new = (facts.get(f"body {bypass.name}", set()) for facts in (before, now))
            if (old or _stub_fact(bypass) in baseline) and old != new and not _is_stub(bypass):
                cls = bypass.lineage.classes[0].name if bypass.lineage else ""
                names = sorted({part.rpartition("=")[0] for part in old ^ new})
                changes.append((bypass, {describe(name, cls): name for name in names}))

        reported: set[str] = set()
        for bypass, parts in changes:
            # An override is told of all. A declaration adds only what no finding has yet.
            if bypass.site.is_declaration:
                parts = {text: name for text, name in parts.items() if text not in reported}
            if not parts:
                continue
            reported |= parts.keys()
            affected = (other for other, theirs in changes if theirs.keys() & parts.keys())
            optimisations = {name for other in affected for name in other.optimisations}
            texts = list(parts)
            if len(texts) > _MOST_NAMED + 1:
                texts[_MOST_NAMED:] = [f"and {len(texts) - _MOST_NAMED} more"]
            message = f"{bypass.subject}, where vLLM changed: {'; '.join(texts)}"
            finding = replace(
                bypass.site.finding("changed", bypass.path, message, None, is_break=False),
                optimisations=tuple(sorted(optimisations)),
                excerpts=tuple(f"{bypass.name} {name}" for name in parts.values()),
            )
            yield finding, ""
