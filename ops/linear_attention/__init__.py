"""The gated delta net, which is the linear attention of Qwen3.5 and Qwen3-Next."""
