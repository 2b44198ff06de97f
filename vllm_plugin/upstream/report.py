"""A check's result as text, Markdown or JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from vllm_plugin.upstream.findings import Finding


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Report:
    plugin: str
    target: str
    baseline: str
    uses: int
    findings: list[Finding]

    @property
    def breaks(self) -> int:
        return sum(finding.is_break for finding in self.findings)

    @property
    def warnings(self) -> int:
        return len(self.findings) - self.breaks

    @property
    def new(self) -> int:
        return sum(finding.is_new for finding in self.findings)

    def _summary(self) -> str:
        counts = f"{_count(self.breaks, 'break')} and {_count(self.warnings, 'warning')}"
        uses = f"{_count(self.uses, 'use')} of vLLM"
        return f"{counts} in {uses}. Baseline: {self.baseline}. New since then: {self.new}."

    def text(self) -> str:
        lines = [f"{self.plugin} against {self.target}"]
        for finding in self.findings:
            lines.append(str(finding))
            if finding.diff:
                lines += (f"    {line}" for line in finding.diff.splitlines())
        return "\n".join([*lines, self._summary()])

    def markdown(self) -> str:
        lines = [f"## {self.plugin} against {self.target}", "", self._summary()]
        if self.findings:
            lines += ["", "| Severity | New | Where | Kind | What changed | Likely replacement |"]
            lines += ["|---|---|---|---|---|---|"]
        for f in self.findings:
            cells = [f.severity, "yes" if f.is_new else "no", f"`{f.file}:{f.line}`", f.kind]
            cells += [f.description, f.replacement or ""]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        for f in self.findings:
            if f.diff:
                lines += ["", f"<details><summary>{f.file}:{f.line}: {f.symbol}</summary>", ""]
                lines += ["````diff", f.diff, "````", "", "</details>"]  # Docstrings have ```.
        return "\n".join(lines)

    def json(self) -> str:
        report: dict[str, Any] = {"breaks": self.breaks, "warnings": self.warnings, "new": self.new}
        report |= asdict(self)
        for finding, fields in zip(self.findings, report["findings"], strict=True):
            fields["severity"] = finding.severity
            del fields["excerpts"]
        return json.dumps(report, indent=2)
