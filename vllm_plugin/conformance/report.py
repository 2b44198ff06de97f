"""The results of a run, as text and as JSON."""

import json
from dataclasses import asdict, dataclass, field

from vllm_plugin.conformance.check import Result

_LABELS = {"passed": "ok", "failed": "FAIL", "skipped": "skip"}


def as_line(result: Result) -> str:
    line = f"{_LABELS[result.status]:6}{result.name}"
    if result.blamed not in (None, result.op):
        line += f", because of {result.blamed}"
    return line if result.reason is None else f"{line}: {' '.join(result.reason.split())}"


@dataclass
class Report:
    target: str
    device: str
    replaced_ops: list[str]  # by the target's own kernels
    torch_ops: list[str]
    results: list[Result] = field(default_factory=list)

    @property
    def failing_ops(self) -> list[str]:
        """The ops that are to blame, in the order in which that was found."""
        return list(dict.fromkeys(each.blamed for each in self.results if each.blamed))

    @property
    def counts(self) -> dict[str, int]:
        return {status: sum(each.status == status for each in self.results) for status in _LABELS}

    @property
    def exit_status(self) -> int:
        return 1 if self.counts["failed"] else 0

    def heading(self) -> str:
        lines = [f"Target {self.target} on {self.device}"]
        if self.replaced_ops:
            lines.append(f"The target's own kernels: {', '.join(self.replaced_ops)}")
        if self.torch_ops:
            lines.append(f"On torch, so their kernels are not checked: {', '.join(self.torch_ops)}")
        return "\n".join(lines)

    def summary(self) -> str:
        lines = [", ".join(f"{count} {status}" for status, count in self.counts.items())]
        if self.failing_ops:
            first, *others = self.failing_ops
            lines.append(f"The first op whose kernel fails is {first}.")
            lines += [f"These fail too: {', '.join(others)}."] * bool(others)
        for result in self.results:
            if result.fatal:
                lines.append(
                    f"The device stopped working in {result.name}, so no later check ran. Repair "
                    f"or replace {result.blamed}, or name the other ops to check them."
                )
        return "\n".join(lines)

    def as_json(self) -> str:
        first = next(iter(self.failing_ops), None)
        found = {"first_failing_op": first, "failing_ops": self.failing_ops, **self.counts}
        return json.dumps(found | asdict(self), indent=2)
