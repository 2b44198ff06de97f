"""vLLM's layers on our ops. This is how every model reaches the kernels."""


def register_layers() -> None:
    """Importing each module registers its layers, once."""
    from vllm_plugin.layers import activation, experts, latent, norm, rotary, vision  # noqa: F401
