"""A check's result as text, Markdown or JSON."""

import json
from dataclasses import asdict, dataclass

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

    def _summary(self) -> str:
        counts = f"{_count(self.breaks, 'break')} and {_count(self.warnings, 'warning')}"
        return f"{counts} in {_count(self.uses, 'use')} of vLLM. Baseline: {self.baseline}."

    def text(self) -> str:
        title = f"{self.plugin} against {self.target}"
        return "\n".join([title, *map(str, self.findings), self._summary()])

    def markdown(self) -> str:
        lines = [f"## {self.plugin} against {self.target}", "", self._summary()]
        if self.findings:
            lines += ["", "| Severity | Where | Kind | What changed | Likely replacement |"]
            lines += ["|---|---|---|---|---|"]
        for f in self.findings:
            cells = [f.severity, f"`{f.file}:{f.line}`", f.kind, f.message, f.replacement or ""]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        return "\n".join(lines)

    def json(self) -> str:
        report = {"breaks": self.breaks, "warnings": self.warnings, **asdict(self)}
        report["findings"] = [{"severity": f.severity, **asdict(f)} for f in self.findings]
        return json.dumps(report, indent=2)
