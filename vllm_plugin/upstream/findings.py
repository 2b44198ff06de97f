"""What a check observes in one vLLM, and the findings that follow given a baseline."""

import enum
from collections.abc import Set
from dataclasses import dataclass, field, replace


class InputError(ValueError):
    """Something to check cannot be found or read. The message is one line that names it."""


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    kind: str
    symbol: str
    message: str
    replacement: str | None = None
    is_break: bool = True

    @property
    def severity(self) -> str:
        return "break" if self.is_break else "warning"

    def __str__(self) -> str:
        advice = f" Likely replacement: {self.replacement}" if self.replacement else ""
        return f"{self.file}:{self.line}: {self.severity} [{self.kind}] {self.message}.{advice}"


class When(enum.Enum):
    """Which baseline turns a suspicion into a finding."""

    ALWAYS = enum.auto()
    NEW = enum.auto()  # one that lacks the fact
    LOST = enum.auto()  # one that has it


@dataclass
class Survey:
    """One plugin against one vLLM. Its `facts` are all that it takes to serve as a baseline."""

    facts: set[str] = field(default_factory=set)
    suspicions: list[tuple[Finding, When, str]] = field(default_factory=list)
    uses: int = 0

    def report(self, finding: Finding, when: When = When.ALWAYS, fact: str = "") -> None:
        self.suspicions.append((finding, when, fact))
        if when is When.NEW:
            self.facts.add(fact)

    def findings(self, baseline: Set[str]) -> list[Finding]:
        found = {
            finding
            for finding, when, fact in self.suspicions
            if when is When.ALWAYS or (fact in baseline) == (when is When.LOST)
        }
        found -= {replace(finding, is_break=False) for finding in found if finding.is_break}
        return sorted(found, key=lambda f: (not f.is_break, f.file, f.line, f.message))
