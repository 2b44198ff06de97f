"""The shapes that a model will give the kernels on one rank, from its config alone."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

from vllm_plugin.models.families import describe
from vllm_plugin.ops.shapes import AttentionShape, ProductShape


def attention_shapes(config: VllmConfig) -> list[AttentionShape]:
    model, parallel = config.model_config, config.parallel_config
    family = describe(model)
    windows = (family.windows or (None,)) if family else (None, model.get_sliding_window())
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    size = model.get_head_size()
    return [AttentionShape(*heads, size, size, model.dtype, w) for w in dict.fromkeys(windows)]


def product_shapes(config: VllmConfig) -> dict[str, ProductShape]:
    """By the decoder's module names. Other models' products are torch's, so they have none."""
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    if describe(model) is None:
        return {}
    attention, dtype = attention_shapes(config)[0], model.dtype
    outer, inner = model.hf_config.hidden_size, model.hf_config.intermediate_size // ranks
    queries, keys = (n * attention.head_size for n in (attention.heads, attention.kv_heads))
    return {
        "qkv_proj": ProductShape(queries + 2 * keys, outer, dtype, norm=True),
        "o_proj": ProductShape(outer, queries, dtype),
        "gate_up_proj": ProductShape(2 * inner, outer, dtype, norm=True, gated=True),
        "down_proj": ProductShape(outer, inner, dtype),
        "lm_head": ProductShape(pad_vocab_size(model.get_vocab_size()) // ranks, outer, dtype),
    }
