"""vLLM attention backends on `vllm_plugin.ops`."""
