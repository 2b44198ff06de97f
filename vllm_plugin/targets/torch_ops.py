"""Which ops run on their torch references, while a chip is being brought up."""

import os
from collections.abc import Iterable

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.variables import TORCH_OPS_VARIABLE


def _apply(chosen: set[str], words: Iterable[str], source: str) -> None:
    for word in filter(None, (str(word).strip().lower() for word in words)):
        from vllm_plugin.ops.reference import TORCH_OPS

        name = word.removeprefix("-")
        if name != "all" and name not in TORCH_OPS:
            raise UnsupportedError(
                f"{source} names {name!r}, which is no op. "
                f"Use all, or some of: {', '.join(sorted(TORCH_OPS))}."
            )
        names = set(TORCH_OPS) if name == "all" else {name}
        (chosen.update if name == word else chosen.difference_update)(names)


def choose_torch_ops(target: str, asked_for: Iterable[str]) -> tuple[str, ...]:
    """Apply the target's words and then the user's: an op's name or "all", with "-" to undo it."""
    chosen: set[str] = set()
    words = asked_for.split(",") if isinstance(asked_for, str) else asked_for
    _apply(chosen, words, f"target_torch_ops of the target {target!r}")
    _apply(chosen, os.environ.get(TORCH_OPS_VARIABLE, "").split(","), TORCH_OPS_VARIABLE)
    return tuple(sorted(chosen))


def describe_torch_ops(names: Iterable[str]) -> str:
    return f"These ops run on their torch references, slowly and without graphs: {', '.join(names)}"
