"""The fused blocks that families share. Each reads its modules from a layer that vLLM built."""
