"""The worker and the model runner, which extend vLLM's."""
