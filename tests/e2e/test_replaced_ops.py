"""A target's op needs only the arguments that its models use."""

import pytest

from tests.e2e import forked
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from vllm_plugin import ops

LACKING = {
    "fused_experts": {"w13_bias", "w2_bias", "interleaved", "weight_on_input"},
    "route_experts": {"logit_scale", "expert_scales", "shared_logits"},
    "norm_rotate_and_cache": {"norm_values", "axes"},
    "rms_norm_into": {"scale"},
}


def without(op, lacking):
    def narrower(*args, **kwargs):
        if given := lacking & kwargs.keys():
            raise TypeError(f"{op.__name__} does not take {given}")
        return op(*args, **kwargs)

    return narrower


def narrow_the_ops():
    for name, lacking in LACKING.items():
        setattr(ops, name, without(getattr(ops, name), lacking))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mixtral", "gemma2"])
def test_ops_without_the_arguments_of_other_models_are_fused(tmp_path, model_type):
    model = build_model(tmp_path, model_type, **TINY)
    with forked.engine(model, before=narrow_the_ops) as call:
        assert call(forked.is_fused)
        completions = call(forked.complete, random_prompts([20], TINY["vocab_size"]))
    assert_equal_in_fp32(model, completions)
