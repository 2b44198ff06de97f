"""vLLM's kernels for Qwen3.5's linear attention: their choice, and their launch on a CPU."""

import pkgutil
from typing import Any

import torch

LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_STATE_OPS = "vllm.model_executor.layers.mamba.ops"


def choose_triton_kernels(layer: Any) -> None:
    """vLLM verifies drafts in a compiled kernel, and asks only CUDA and ROCm whether it exists."""
    if hasattr(layer, "gdn_decode_kernel"):
        layer.gdn_decode_kernel, layer.enable_fused_gdn_spec_decode = "triton", False


class _AsIfOnGpu(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def gather_states(state: torch.Tensor, *args: Any) -> Any:
    gather = pkgutil.resolve_name(f"{_STATE_OPS}.gather_initial_states:gather_initial_states")
    return gather(state.as_subclass(_AsIfOnGpu), *args)


def scatter_states(state: torch.Tensor, *args: Any) -> None:
    scatter = pkgutil.resolve_name(f"{_STATE_OPS}.scatter_states:scatter_states")
    scatter(state.as_subclass(_AsIfOnGpu), *args)


def chunks_in_any_dtype(*, use_qk_l2norm_in_kernel: bool, **inputs: Any) -> tuple[Any, Any]:
    from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule_fwd

    assert not use_qk_l2norm_in_kernel, "the layer normalises queries and keys itself"
    inputs = {name: x.contiguous() if torch.is_tensor(x) else x for name, x in inputs.items()}
    _, out, _, state, *_ = chunk_gated_delta_rule_fwd(scale=inputs["k"].shape[-1] ** -0.5, **inputs)
    return out, state
