"""The plugin's logger. Only loggers under "vllm" get vLLM's handlers and format."""

from vllm.logger import init_logger

logger = init_logger("vllm.triton_platform")
