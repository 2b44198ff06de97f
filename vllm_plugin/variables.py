"""The plugin's environment variable."""

import os

TARGET_VARIABLE = "VLLM_TRITON_TARGET"


def requested_target() -> str:
    return os.environ.get(TARGET_VARIABLE, "").strip() or "auto"
