"""The plugin's errors."""

from collections.abc import Iterable

USE_STOCK = "set VLLM_TRITON_TARGET=off to run stock vLLM"


class UnsupportedError(RuntimeError):
    """A start-up error that says what was asked, why it cannot be done, and what to change.

    It is no ValueError, which vLLM's configs would bury in a validation report.
    """


class RefusedError(UnsupportedError):
    """Settings that cannot be served, each as (what was asked, how to fix it)."""

    def __init__(self, refusals: Iterable[tuple[str, str]]) -> None:
        self.refusals = list(dict(refusals).items())
        super().__init__(self.refusals)

    def __str__(self) -> str:
        lines = [f"{what}. {fix}" for what, fix in self.refusals]
        if len(lines) == 1:
            return f"vllm-triton-platform does not support {lines[0]}, or {USE_STOCK}."
        listed = "".join(f"\n  - {line}." for line in lines)
        return f"vllm-triton-platform does not support:{listed}\nChange each, or {USE_STOCK}."
