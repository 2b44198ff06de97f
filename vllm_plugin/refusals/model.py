"""Architectures that the plugin cannot serve."""

from collections.abc import Iterator

from vllm.config import ModelConfig

_OTHER_MODEL = "Serve another model"
_SPARSE_ATTENTION = {  # by the config's setting that asks for it
    "index_topk": "sparse MLA",
    "compress_ratios": "compressed sparse attention",
    "blocksparse_block_size": "block-sparse attention",
    "dual_chunk_attention_config": "dual-chunk attention",
}


def unsupported_in_model(model: ModelConfig) -> Iterator[tuple[str, str]]:
    name = model.architecture
    for setting, feature in _SPARSE_ATTENTION.items():
        if getattr(model.hf_text_config, setting, None):
            yield f"{feature}, which {name} uses", _OTHER_MODEL
    if model.is_hybrid or model.is_attention_free:
        yield f"state-space or linear-attention layers, which {name} has", _OTHER_MODEL
    if model.is_mm_prefix_lm:
        yield f"{name}'s attention in both directions over images", "Pass --language-model-only"
