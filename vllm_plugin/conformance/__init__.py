"""`vllm-plugin conformance`: every op against its float64 reference, and then whole models."""
