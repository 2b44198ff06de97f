"""Layers are fused only if they compute what vLLM's do. Otherwise the engine says why not."""

import functools
import re

import pytest
import safetensors.torch
import torch
from vllm.model_executor.models import qwen3

from tests.e2e import forked
from tests.e2e.seeded import (
    TINY,
    assert_equal_in_fp32,
    build_model,
    random_prompts,
    transformers_log_probabilities,
)
from tests.e2e.test_families import build_family
from tests.e2e.test_mismatches import change
from tests.e2e.test_reload import reload_tensors
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger

slow = pytest.mark.slow
PROMPTS = random_prompts([20], TINY["vocab_size"])
_log = []  # the child's


def log(llm):
    return "\n".join(_log)


def keep_log(then=None):
    logger.info_once = lambda message, *arguments: _log.append(message % arguments)
    if then is not None:
        then()


def answers(model, before=None, **settings):
    """Returns the completions, whether the layers were fused, and the plugin's log."""
    with forked.engine(model, before=functools.partial(keep_log, before), **settings) as call:
        return call(forked.complete, PROMPTS), call(forked.is_fused), call(log)


def scaled(folder, part, factor):
    """Qwen3 with one of its tensors, by the end of its name, multiplied."""
    model = build_model(folder, "qwen3", **TINY)
    weights = safetensors.torch.load_file(model / "model.safetensors")
    return change(model, add={n: w * factor for n, w in weights.items() if n.endswith(part)})


def two_in_the_last(mlp):
    return 2 if ".1." in mlp.down_proj.prefix else 1


def double_the_last_mlp():
    forward = qwen3.Qwen3MLP.forward
    qwen3.Qwen3MLP.forward = lambda mlp, x: forward(mlp, x) * two_in_the_last(mlp)


def double_the_queries():
    forward = qwen3.Qwen3Attention.forward

    def doubling(attention, **inputs):
        with attention.attn.register_forward_pre_hook(lambda _, qkv: (qkv[0] * 2, *qkv[1:])):
            return forward(attention, **inputs)

    qwen3.Qwen3Attention.forward = doubling


@pytest.mark.parametrize(
    ("before", "part", "reason"),
    [
        (double_the_last_mlp, "1.mlp.down_proj.weight", "MLP's result would change"),
        pytest.param(double_the_queries, "q_norm.weight", "queries would change", marks=slow),
    ],
)
def test_a_changed_forward_is_kept(tmp_path, before, part, reason):
    completions, is_fused, said = answers(scaled(tmp_path / "served", part, 1), before)
    assert not is_fused
    assert f"slower forward, because of their Qwen3DecoderLayer, whose {reason}" in said
    assert_equal_in_fp32(scaled(tmp_path / "expected", part, 2), completions)


def clamp_far_out():
    forward = qwen3.Qwen3MLP.forward
    qwen3.Qwen3MLP.forward = lambda mlp, x: forward(mlp, x.clamp(-1e4, 1e4))


LIMITER = f"{qwen3.Qwen3MLP.__name__}.limiter"  # In vLLM 0.34, the class is Qwen2's.


def add_a_module():
    build = qwen3.Qwen3MLP.__init__

    def with_more(mlp, *args, **kwargs):
        build(mlp, *args, **kwargs)
        mlp.limiter = torch.nn.Hardtanh()

    qwen3.Qwen3MLP.__init__ = with_more


def pass_an_argument():
    call = qwen3.Qwen3DecoderLayer.__call__
    forward = qwen3.Qwen3DecoderLayer.forward

    def taking_more(layer, positions, hidden_states, residual, gain):
        return forward(layer, positions, hidden_states * gain, residual)

    qwen3.Qwen3DecoderLayer.forward = taking_more
    qwen3.Qwen3DecoderLayer.__call__ = lambda layer, *args: call(layer, *args, torch.ones(()))


@slow
@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (clamp_far_out, "the op clamp in their Qwen3DecoderLayer"),
        (add_a_module, LIMITER),
        (pass_an_argument, "the argument gain of their Qwen3DecoderLayer"),
    ],
)
def test_what_a_few_tokens_would_not_show_is_not_fused(tmp_path, before, reason):
    model = build_model(tmp_path, "qwen3", **TINY)
    completions, is_fused, said = answers(model, before)
    assert not is_fused
    assert f"because of {reason}" in said
    assert_equal_in_fp32(model, completions)


def double_the_last_layers_result():
    """Only the model's own code changes: it treats the two halves of a layer's result apart."""
    call = qwen3.Qwen3DecoderLayer.__call__

    def doubling(layer, *args):
        added, residual = call(layer, *args)
        return added * two_in_the_last(layer.mlp), residual

    qwen3.Qwen3DecoderLayer.__call__ = doubling


@slow
def test_a_model_that_does_more_than_add_up_a_layers_results(tmp_path):
    model = build_model(tmp_path / "served", "qwen3", **TINY)
    completions, is_fused, said = answers(model, double_the_last_layers_result)
    assert not is_fused
    assert "because of what the model does between them" in said
    assert_equal_in_fp32(scaled(tmp_path / "expected", "1.mlp.down_proj.weight", 2), completions)


def add_the_embedding_again():
    """The model keeps its first layer's input, which a fused layer would overwrite."""
    from transformers.models.llama import modeling_llama

    build = modeling_llama.LlamaModel.__init__

    def with_a_skip(model, config):
        build(model, config)
        kept = []
        model.layers[0].register_forward_pre_hook(lambda _, args: kept.append(args[0]))
        model.layers[-1].register_forward_hook(lambda _, args, out: out + kept.pop())

    modeling_llama.LlamaModel.__init__ = with_a_skip


@slow
def test_a_model_that_keeps_a_layers_input(tmp_path):
    model = build_model(tmp_path, "llama", **TINY)
    settings = {"before": add_the_embedding_again, "model_impl": "transformers"}
    ((tokens, served),), is_fused, _ = answers(model, **settings)
    (expected,), *_ = answers(model, **settings, additional_config={"fuse_layers": False})
    assert is_fused
    assert tokens == expected[0]
    torch.testing.assert_close(served, expected[1], rtol=0, atol=2e-4)
    plain = transformers_log_probabilities(model, [(tokens, served)], torch.float32)
    assert (served - plain).abs().max() > 0.01


@slow
def test_olmos_clipped_queries_are_not_fused(tmp_path):
    model = build_family(tmp_path, "olmo", clip_qkv=50.0)
    completions, is_fused, said = answers(model)
    assert (is_fused, "the op clamp_ in their OlmoDecoderLayer" in said) == (False, True)
    assert_equal_in_fp32(model, completions)


@slow
def test_batch_invariance_needs_fused_layers(tmp_path):
    model, variables = build_model(tmp_path, "qwen3", **TINY), {"VLLM_BATCH_INVARIANT": "1"}
    refusal = pytest.raises(UnsupportedError, match=re.escape(f"not fused, because of {LIMITER}"))
    with refusal, forked.engine(model, variables, add_a_module):
        pass


def add_what_dummy_weights_hide():
    """A norm's dummy weights are all 1, so which norm comes first makes no difference."""
    forward = qwen3.Qwen3DecoderLayer.forward

    def swapped(layer, positions, hidden_states, residual):
        modules, names = layer._modules, ("input_layernorm", "post_attention_layernorm")
        own = [modules[name] for name in names]
        modules.update(zip(names, own[::-1], strict=True))
        result = forward(layer, positions, hidden_states, residual)
        modules.update(zip(names, own, strict=True))
        return result

    qwen3.Qwen3DecoderLayer.forward = swapped


@slow
def test_layers_that_agreed_on_dummy_weights_are_checked_on_real_ones(tmp_path):
    model = build_model(tmp_path, "qwen3", **TINY)
    with forked.engine(model, before=add_what_dummy_weights_hide, load_format="dummy") as call:
        assert call(forked.is_fused)
        with pytest.raises(ValueError, match=r"must not be fused.*fuse_layers"):
            call(reload_tensors, model)
