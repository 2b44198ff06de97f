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
    UNPROVEN = enum.auto()  # any, but one that has the fact and is known to work makes it a warning
    LOST = enum.auto()  # one that has it


@dataclass
class Survey:
    """One plugin against one vLLM. Its `facts` are all that it takes to serve as a baseline."""

    facts: set[str] = field(default_factory=set)
    suspicions: list[tuple[Finding, When, str]] = field(default_factory=list)
    uses: int = 0

    def report(self, finding: Finding, when: When = When.ALWAYS, fact: str = "") -> None:
        self.suspicions.append((finding, when, fact))
        if when in (When.NEW, When.UNPROVEN):
            self.facts.add(fact)

    def findings(self, baseline: Set[str], *, is_known_to_work: bool = False) -> list[Finding]:
        found = set()
        for finding, when, fact in self.suspicions:
            if when is When.UNPROVEN and is_known_to_work and fact in baseline:
                message = f"{finding.message}, as in the baseline"
                found.add(replace(finding, message=message, is_break=False))
            elif when in (When.ALWAYS, When.UNPROVEN) or (fact in baseline) == (when is When.LOST):
                found.add(finding)
        found -= {replace(finding, is_break=False) for finding in found if finding.is_break}
        return sorted(found, key=lambda f: (not f.is_break, f.file, f.line, f.message))
