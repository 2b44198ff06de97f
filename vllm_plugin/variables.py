"""The plugin's environment variables."""

import os

TARGET_VARIABLE = "VLLM_TRITON_TARGET"
TORCH_OPS_VARIABLE = "VLLM_TRITON_TORCH_OPS"


def requested_target() -> str:
    return os.environ.get(TARGET_VARIABLE, "").strip() or "auto"
