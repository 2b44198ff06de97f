"""What `vllm-plugin explain` found, as text and as JSON. docs/explain.md lists the fields."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str | None = None  # None if no flag helps


@dataclass(frozen=True)
class Ignored:
    flag: str
    reason: str


@dataclass(frozen=True)
class Tier:
    """The tier that the layers or the steps get, and what keeps them from the one above."""

    name: str
    limits: list[Obstacle] = field(default_factory=list)


@dataclass(frozen=True)
class Pacing:
    card: str | None  # None stands for every device that has no entry of its own.
    step_tokens: int | None = None
    cause: str | None = None  # why prompts are not paced

    def __str__(self) -> str:
        return (
            f"off, because of {self.cause}" if self.cause else f"steps of {self.step_tokens} tokens"
        )


_TIERS = {
    "fused": "fused, if they pass the start-up check",
    "ops": "vLLM's slower forward, on the plugin's ops",
    "fast": "the fast step",
    "eager": "the fast step, but launched from Python",
    "vllm": "vLLM's slower path",
    "none": "a pooling model has no decode steps",
}
_DEVICES = {"gpu": "a GPU", "interpreter": "the CPU, under Triton's interpreter"}
_VERDICTS = {True: "yes, as far as the config tells", False: "no", None: "unknown"}


@dataclass
class Explanation:
    model: str
    device: str  # "gpu", "interpreter", or the type of a vendor's
    architecture: str | None = None
    starts: bool | None = None
    refusals: list[Obstacle] = field(default_factory=list)
    ignored: list[Ignored] = field(default_factory=list)
    torch_ops: list[str] = field(default_factory=list)
    layers: Tier | None = None
    steps: Tier | None = None
    pacing: list[Pacing] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return {True: 0, False: 1, None: 2}[self.starts]

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "Model", f"{self.model} ({self.architecture})" if self.architecture else self.model
        yield "Device", _DEVICES.get(self.device, self.device)
        yield "Starts", _VERDICTS[self.starts]
        for refusal in self.refusals:
            yield "Refused", refusal.cause
            if refusal.remedy:
                yield "  way out", refusal.remedy
        for ignored in self.ignored:
            yield "Ignored", f"{ignored.flag}: {ignored.reason}"
        if self.torch_ops:
            yield "On torch", ", ".join(self.torch_ops)
        for label, tier in ("Layers", self.layers), ("Steps", self.steps):
            if tier is not None:
                yield label, _TIERS[tier.name]
                for limit in tier.limits:
                    yield "  because of", limit.cause
                    yield "  way up", limit.remedy or "No flag changes that"
        for index, pacing in enumerate(self.pacing):
            where = f"on {pacing.card or 'another GPU'}: " if len(self.pacing) > 1 else ""
            yield "" if index else "Pacing", f"{where}{pacing}"
        for index, unchecked in enumerate(self.unchecked):
            yield "" if index else "Not checked", unchecked

    def as_text(self) -> str:
        rows = ((label, text.replace("\n", "\n" + " " * 14)) for label, text in self._rows())
        return "\n".join(f"{label:<14}{text}" for label, text in rows)
