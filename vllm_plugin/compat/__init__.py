"""All that differs between vLLM releases, and every patch."""
