"""A target is a device family. This is all that a target's author imports; see docs/targets.md."""

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets.hooks import Device, Hardware, hookimpl

__all__ = ["Device", "Hardware", "UnsupportedError", "hookimpl"]
