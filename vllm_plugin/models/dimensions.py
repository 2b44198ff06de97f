"""The shapes that a model will give the kernels on one rank, from its config alone."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

from vllm_plugin.models.coverage import describe
from vllm_plugin.models.description import Family
from vllm_plugin.ops.shapes import AttentionShape, ProductShape


def attention_shapes(config: VllmConfig) -> list[AttentionShape]:
    """Of ordinary attention layers."""
    model, parallel = config.model_config, config.parallel_config
    if model.use_mla:
        return []
    family = describe(model)
    windows = (family.windows or (None,)) if family else (None, model.get_sliding_window())
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    size = model.get_head_size()
    return [AttentionShape(*heads, size, size, model.dtype, w) for w in dict.fromkeys(windows)]


def _attention_products(config: VllmConfig, family: Family) -> dict[str, tuple[int, int, bool]]:
    model, parallel, latent = config.model_config, config.parallel_config, family.latent
    outer, heads = model.hf_config.hidden_size, model.get_num_attention_heads(parallel)
    queries = heads * family.head_size
    if latent is None:
        columns = queries + 2 * model.get_num_kv_heads(parallel) * family.head_size
        return {
            "qkv_proj": (columns, outer, family.norm != "layer"),
            "o_proj": (outer, queries, False),
        }
    return {
        "kv_a_proj": ((latent.query_rank or 0) + latent.rank + latent.rotated, outer, True),
        "q_proj": (queries, latent.query_rank or outer, True),
        "o_proj": (outer, heads * latent.value_size, False),
    }


def product_shapes(config: VllmConfig) -> dict[str, ProductShape]:
    """Of the decoder's linear layers. Other models' products are torch's, so they have none."""
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    if (family := describe(model)) is None:
        return {}
    outer, dtype, experts = model.hf_config.hidden_size, model.dtype, family.experts
    shapes = {
        name: ProductShape(columns, depth, dtype, norm)
        for name, (columns, depth, norm) in _attention_products(config, family).items()
    }
    if experts is None or len(experts.layers) < model.hf_config.num_hidden_layers:
        inner, gated, norm = family.inner_size // ranks, family.gated, family.norm != "layer"
        shapes["gate_up_proj"] = ProductShape((1 + gated) * inner, outer, dtype, norm, gated)
        shapes["down_proj"] = ProductShape(outer, inner, dtype)
    if experts is not None:
        shapes["router"] = ProductShape(experts.count, outer, dtype)
        if shared := experts.shared_size // ranks:
            shapes["shared gate_up_proj"] = ProductShape(2 * shared, outer, dtype, gated=True)
            shapes["shared down_proj"] = ProductShape(outer, shared, dtype)
    shapes["lm_head"] = ProductShape(pad_vocab_size(model.get_vocab_size()) // ranks, outer, dtype)
    return shapes
