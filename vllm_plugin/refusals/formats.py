"""The quantised formats that the plugin serves, and the refusal of all others."""

from typing import NoReturn

from vllm_plugin.errors import RefusedError

# vLLM's names, once it has read the checkpoint
METHODS = (
    *("fp8", "compressed-tensors", "gpt_oss_mxfp4", "inc"),
    *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_int8", "modelopt_mixed"),
    *("auto_awq", "awq", "awq_marlin", "auto_gptq", "gptq", "gptq_marlin"),
    *("fp8_per_tensor", "fp8_per_channel", "fp8_per_block"),
)
_WHAT_WORKS = (
    "These work: FP8 by tensor, by channel or in blocks of 128x128 (fp8, compressed-tensors and "
    "ModelOpt checkpoints, or --quantization fp8_per_tensor, fp8_per_channel or fp8_per_block); "
    "INT4 and INT8 by channel or in groups of 32, 64 or 128 (compressed-tensors, AutoRound, "
    "symmetric GPTQ without desc_act, four-bit AWQ, and ModelOpt's INT8_PB_WO); and NVFP4, MXFP4 "
    "and MXFP8 checkpoints"
)


def refuse_quantisation(what: str, way_out: str | None = None) -> NoReturn:
    raise RefusedError([(what, f"{_WHAT_WORKS}. {way_out or 'Serve one of those'}")])
