"""Which of its back ends stock vLLM has, which it uses, and its flags for those that it lacks."""

from typing import Any

from vllm import model_inspection
from vllm.utils.flashinfer import has_flashinfer
from vllm.utils.import_utils import has_cutedsl, has_deep_gemm


def missing_libraries() -> list[str]:
    checks = {"FlashInfer": has_flashinfer, "DeepGEMM": has_deep_gemm, "CUTLASS DSL": has_cutedsl}
    return [name for name, is_there in checks.items() if not is_there()]


def fallback_flags(family: str, missing: list[str], cache_dtype: str = "auto") -> dict[str, Any]:
    """Choose other kernels where vLLM would pick a library without checking that it is there."""
    flags: dict[str, Any] = {}
    if family.startswith("qwen3_5") and "FlashInfer" in missing:
        flags["gdn_prefill_backend"] = "triton"
    if "CUTLASS DSL" in missing:  # FlashAttention-4 is written in it.
        if family == "gemma4":
            flags["attention_backend"] = "TRITON_ATTN"
        elif cache_dtype == "fp8":
            flags["attention_config"] = {"flash_attn_version": 3}
    return flags


def describe_backends(model: Any) -> str:
    used = []
    if hasattr(model_inspection, "collect_layer_backends"):  # An older vLLM may lack it.
        selected = model_inspection.collect_layer_backends(model)
        used = [f"{each.kind}: {each.backend}" for each in selected]
    for layer in model.modules():
        if backend := getattr(layer, "gdn_prefill_backend", None):
            used.append(f"delta rule on prompts: {backend}")
    return (
        f"Stock vLLM's back ends: {'; '.join(dict.fromkeys(used)) or 'not reported'}. "
        f"Missing: {', '.join(missing_libraries()) or 'none'}."
    )
