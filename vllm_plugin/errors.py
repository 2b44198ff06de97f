"""The plugin's one error."""


class UnsupportedError(RuntimeError):
    """Raised at start-up. Says what was asked, why it cannot be done, and what to change.

    It is no ValueError, which vLLM's configs would bury in a validation report.
    """


USE_STOCK = "set VLLM_TRITON_TARGET=off to run stock vLLM"
