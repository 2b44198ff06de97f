"""Every text architecture that both vLLM and Transformers know is right, refused or listed."""

import pytest

from tests.e2e import forked
from tests.e2e.architectures import (
    ARCHITECTURES,
    EXCEPTIONS,
    PROMPT,
    assert_equal_as_prefix_lm,
    build,
    prepare_child,
    serve,
)
from tests.e2e.tiers import recorded
from vllm_plugin.compat.releases import SUPPORTED, is_older_than
from vllm_plugin.errors import UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]
IS_RECORDED_RELEASE = not is_older_than(SUPPORTED[-1])
RECORD_IT = "if that is meant, run python -m tests.e2e.tiers"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_equals_transformers_or_is_refused_or_listed(architecture, tmp_path):
    outcome = serve(architecture, build(architecture, tmp_path))
    if IS_RECORDED_RELEASE:
        assert ("differs" in outcome) == (architecture in EXCEPTIONS), "it is no exception now"
        assert outcome == recorded().get(architecture), f"{RECORD_IT} {architecture}"


@pytest.mark.skipif(not IS_RECORDED_RELEASE, reason="the record is of the newest release")
def test_the_record_and_the_exceptions_name_only_architectures_that_exist():
    assert {*recorded(), *EXCEPTIONS} <= set(ARCHITECTURES), f"{RECORD_IT} all"


@pytest.mark.skipif(not is_older_than("0.36.0"), reason="vLLM raises the budget by itself")
def test_hrm_text_needs_steps_that_hold_a_whole_prompt(tmp_path):
    model = build("HrmTextForCausalLM", tmp_path)
    with (
        pytest.raises(UnsupportedError, match="--max-num-batched-tokens 128"),
        forked.engine(model, before=prepare_child),
    ):
        pass
    with forked.engine(model, before=prepare_child, max_num_batched_tokens=128) as call:
        assert_equal_as_prefix_lm(model, call(forked.complete, [PROMPT]))


def test_glm_4_moe_lite_heeds_a_rotary_embedding_that_is_not_interleaved(tmp_path):
    name = "Glm4MoeLiteForCausalLM"
    assert "refused" not in serve(name, build(name, tmp_path, rope_interleave=False))


@pytest.mark.parametrize(
    ("architecture", "config", "settings", "cause"),
    [
        ("HrmTextForCausalLM", {"prefix_lm": False}, {}, "prefix_lm: false"),
        ("Gemma3nForCausalLM", {}, {"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ("Gemma3nForCausalLM", {}, {"tensor_parallel_size": 2}, "with sparse activations"),
    ],
)
def test_a_setting_that_vllm_would_get_wrong_is_refused(
    architecture, config, settings, cause, tmp_path
):
    model = build(architecture, tmp_path, **config)
    with (
        pytest.raises(UnsupportedError, match=cause),
        forked.engine(model, before=prepare_child, **settings),
    ):
        pass
