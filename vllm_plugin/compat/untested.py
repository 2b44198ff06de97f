"""What happens on a vLLM release that is not among the tested ones."""

import functools
from importlib.metadata import version
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_plugin.compat.releases import SUPPORTED, is_older_than
from vllm_plugin.errors import USE_STOCK, UnsupportedError

if TYPE_CHECKING:
    from vllm_plugin.upstream import Finding


def _is_tested() -> bool:
    return Version(version("vllm")).public in SUPPORTED


@functools.cache
def contract_findings() -> "list[Finding]":
    """Check the plugin against the installed vLLM, which takes seconds."""
    from vllm_plugin.upstream import check_installed

    return check_installed()


def turned_off() -> set[str]:
    """Return the optimisations that bypass code which an untested vLLM has changed.

    Each process finds them by itself, so workers on any machine follow their own vLLM.
    """
    findings = [] if _is_tested() else contract_findings()
    return {name for finding in findings for name in finding.optimisations}


@functools.cache
def check_release() -> str | None:
    """Stop on a vLLM that cannot work. Returns a warning for one that is merely untested."""
    if _is_tested():
        return None
    installed = version("vllm")
    if is_older_than(SUPPORTED[0]):
        raise UnsupportedError(
            f"vllm-triton-platform needs vLLM {SUPPORTED[0]} or later, and {installed} is "
            f"installed. Run `pip install vllm=={SUPPORTED[-1]}`, or {USE_STOCK}."
        )

    untested = f"vllm-triton-platform has not been tested with vLLM {installed}"
    findings = contract_findings()
    if breaks := [f"\n  {finding}" for finding in findings if finding.is_break]:
        raise UnsupportedError(
            f"{untested}, which changed what the plugin depends on:{''.join(breaks)}\n"
            f"Upgrade the plugin, run `pip install vllm=={SUPPORTED[-1]}`, or {USE_STOCK}."
        )
    changes = [f"\n  {finding}" for finding in findings if finding.kind == "changed"]
    if not changes:
        return f"{untested}. All that it uses is still there, and what it bypasses is unchanged."
    off = f", so these are off: {', '.join(sorted(names))}" if (names := turned_off()) else ""
    return (
        f"{untested}, which changed code that the plugin bypasses{off}.{''.join(changes)}\n"
        "`vllm-plugin check-upstream installed` shows the diffs. For a tested pair, upgrade the "
        f"plugin or run `pip install vllm=={SUPPORTED[-1]}`."
    )
