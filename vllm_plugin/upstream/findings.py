"""What a check observes in one vLLM, and the findings that follow given a baseline."""

import difflib
import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace

# Words about one vLLM, of which the last is the particular: "has GPUModelRunner req_states".
Facts = Set[str]


def group(facts: Facts) -> dict[str, set[str]]:
    """Group the facts' last words by what comes before them."""
    groups = defaultdict(set)
    for fact in facts:
        subject, _, last = fact.rpartition(" ")
        groups[subject].add(last)
    return dict(groups)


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
    is_new: bool = True  # the baseline does not have it
    optimisations: tuple[str, ...] = ()  # those that rest on what changed
    diff: str | None = None
    excerpts: tuple[str, ...] = ()  # what a diff would show, as keys of `Survey.excerpts`

    @property
    def severity(self) -> str:
        return "break" if self.is_break else "warning"

    @property
    def description(self) -> str:
        affected = f". This affects {', '.join(self.optimisations)}" if self.optimisations else ""
        return self.message + affected

    def __str__(self) -> str:
        label = f"{'new ' * self.is_new}{self.severity} [{self.kind}]"
        advice = f" Likely replacement: {self.replacement}" if self.replacement else ""
        return f"{self.file}:{self.line}: {label} {self.description}.{advice}"


@dataclass(frozen=True)
class Excerpt:
    """A piece of vLLM's source. Only its digest is ever stored."""

    digest: str
    file: str
    text: str


class When(enum.Enum):
    """Which baseline turns a suspicion into a finding."""

    ALWAYS = enum.auto()
    NEW = enum.auto()  # one that lacks the fact
    UNPROVEN = enum.auto()  # any, but one that has the fact and is known to work makes it a warning
    LOST = enum.auto()  # one that has it
    RETIRED = enum.auto()  # the same, for code that does not run on this vLLM: never a break


@dataclass
class Survey:
    """One plugin against one vLLM. Its `facts` are all that it takes to serve as a baseline."""

    is_strict: bool = False  # whether a guard is no excuse for a name that is lost
    facts: set[str] = field(default_factory=set)
    suspicions: list[tuple[Finding, When, str]] = field(default_factory=list)
    # Checks that begin at the baseline's facts. Each gives findings, with the fact that is lost.
    comparisons: list[Callable[[Facts], Iterable[tuple[Finding, str]]]] = field(
        default_factory=list
    )
    excerpts: dict[str, Excerpt] = field(default_factory=dict)
    uses: int = 0

    def report(self, finding: Finding, when: When = When.ALWAYS, fact: str = "") -> None:
        if when is When.ALWAYS:
            detail = finding.message if finding.kind == "signature" else finding.symbol
            fact = f"fails {detail}"
        self.suspicions.append((finding, when, fact))
        if when not in (When.LOST, When.RETIRED):
            self.facts.add(fact)

    def _losses(self, baseline: Facts) -> Iterator[tuple[Finding, str]]:
        for finding, when, fact in self.suspicions:
            if when in (When.LOST, When.RETIRED) and fact in baseline:
                yield finding, fact if when is When.LOST else ""
        for compare in self.comparisons:
            yield from compare(baseline)

    def findings(
        self, baseline: Facts, *, is_known_to_work: bool = False, tested: Facts | None = None
    ) -> list[Finding]:
        """List the findings against a baseline. `tested` is the plugin's own, if it differs."""
        needed = (baseline if tested is None else tested) if self.is_strict else frozenset()
        found = {
            replace(finding, is_break=finding.is_break or fact in needed)
            for finding, fact in self._losses(baseline)
        }
        for finding, when, fact in self.suspicions:
            if when in (When.LOST, When.RETIRED) or (when is When.NEW and fact in baseline):
                continue
            finding = replace(finding, is_new=fact not in baseline)
            if when is When.UNPROVEN and is_known_to_work and not finding.is_new:
                message = f"{finding.message}, as in the baseline"
                finding = replace(finding, message=message, is_break=False)
            found.add(finding)
        found -= {replace(finding, is_break=False) for finding in found if finding.is_break}
        return sorted(found, key=lambda f: (not f.is_break, f.file, f.line, f.message))

    def with_diff(self, finding: Finding, earlier: "Survey") -> Finding:
        lines: list[str] = []
        for key in finding.excerpts:
            sides = earlier.excerpts.get(key), self.excerpts.get(key)
            old, new = (side.text.splitlines() if side else [] for side in sides)
            name = key.partition(" ")[2].partition(">")[0].rpartition(".")[2]
            before, after = (f"{side.file} ({name})" if side else "/dev/null" for side in sides)
            lines += difflib.unified_diff(old, new, before, after, lineterm="")
        return replace(finding, diff="\n".join(lines) or None)
