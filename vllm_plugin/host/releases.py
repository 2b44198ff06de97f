"""The vLLM releases that are tested. CI and the compatibility table read this list."""

import functools
from importlib.metadata import version

from vllm_plugin.errors import USE_STOCK, UnsupportedError

# Oldest first, each with what differs there from the newest.
NOTES = {
    "0.34.0": "A start takes longer, and a step of more than 512 tokens has no graph. On a GPU, "
    "linear attention needs keys and values of one width, as Qwen3.5's are.",
    "0.35.0": "",
    "0.36.0": "",
}
SUPPORTED = tuple(NOTES)


def is_older_than(release: str) -> bool:
    """For a difference that no name of vLLM's gives away."""
    from packaging.version import Version

    return Version(Version(version("vllm")).base_version) < Version(release)


@functools.cache
def check_release() -> str | None:
    """Stop on a vLLM that cannot work. Returns a warning for one that is merely untested."""
    from packaging.version import Version  # The Makefile reads SUPPORTED before any install.

    installed = Version(version("vllm"))
    release = Version(installed.base_version)
    if release < Version(SUPPORTED[0]):
        raise UnsupportedError(
            f"vllm-triton-platform needs vLLM {SUPPORTED[0]} or later, and {installed} is "
            f"installed. Run `pip install vllm=={SUPPORTED[-1]}`, or {USE_STOCK}."
        )
    if installed.public in SUPPORTED:
        return None

    from vllm_plugin.upstream import check_installed

    untested = f"vllm-triton-platform has not been tested with vLLM {installed}"
    if breaks := [f"\n  {finding}" for finding in check_installed() if finding.is_break]:
        raise UnsupportedError(
            f"{untested}, which changed what the plugin depends on:{''.join(breaks)}\n"
            f"Upgrade the plugin, run `pip install vllm=={SUPPORTED[-1]}`, or {USE_STOCK}."
        )
    return f"{untested}. All that it uses of vLLM is still there, but its meaning may have changed."
