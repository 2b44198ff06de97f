"""The vLLM releases that are tested. CI and the compatibility table read this list."""

from importlib.metadata import version

# Oldest first, each with what differs there from the newest.
NOTES = {
    "0.34.0": "A start takes longer, and a step of more than 512 tokens has no graph.",
    "0.35.0": "",
    "0.36.0": "",
}
SUPPORTED = tuple(NOTES)


def is_older_than(release: str) -> bool:
    """Compare the installed vLLM's version, for a difference that none of its names shows."""
    from packaging.version import Version  # The Makefile reads SUPPORTED before any install.

    return Version(Version(version("vllm")).base_version) < Version(release)
