"""The plugin's one error."""


class UnsupportedError(ValueError):
    """Raised at start-up. Says what was asked, why it cannot be done, and what to change."""


USE_STOCK = "set VLLM_TRITON_TARGET=off to run stock vLLM"
