"""gpt-oss with unquantised experts, whose rows of gate and up alternate."""

import pytest
from vllm import EngineArgs

from tests.e2e import forked
from tests.e2e.architectures import build, prepare_child
from tests.e2e.schedules import PROMPTS
from tests.e2e.seeded import assert_equal_in_fp32, complete
from tests.e2e.server import serve
from tests.e2e.test_parallel import EP, needs
from tests.e2e.test_reload import reload_path, with_other_weights
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError

pytestmark = pytest.mark.slow


def test_answers_before_and_after_a_reload(tmp_path):
    old = build("GptOssForCausalLM", tmp_path / "old")
    new = with_other_weights(old)
    with forked.engine(old, before=prepare_child) as call:
        assert_equal_in_fp32(old, call(forked.complete, PROMPTS[2:]))
        if is_older_than("0.36.0"):  # Its reload by layer never sees gpt-oss's experts.
            with pytest.raises(ValueError, match=r"The reload lacks .*w13_weight"):
                call(reload_path, new)
        else:
            call(reload_path, new)
            assert_equal_in_fp32(new, call(forked.complete, PROMPTS[2:]))


def test_its_norms_take_the_configs_epsilon(tmp_path):
    model = build("GptOssForCausalLM", tmp_path, rms_norm_eps=0.01)
    with forked.engine(model, before=prepare_child) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[2:3]))


def test_a_tied_head_and_yarn_with_its_default_betas(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    model = build("GptOssForCausalLM", tmp_path, tie_word_embeddings=True, rope_parameters=rope)
    with forked.engine(model, before=prepare_child) as call:
        assert_equal_in_fp32(model, call(forked.complete, PROMPTS[2:3]))


def test_other_rotary_scaling_is_refused(tmp_path):
    model = build("GptOssForCausalLM", tmp_path, rope_parameters={"rope_type": "default"})
    with pytest.raises(UnsupportedError, match="gpt-oss with the rope_type default"):
        EngineArgs(str(model), skip_tokenizer_init=True).create_engine_config()


@needs(2)
@pytest.mark.parametrize("arguments", [[], [EP]], ids=["sliced experts", "whole experts"])
def test_two_ranks_add_each_bias_once(tmp_path, arguments):
    model = build("GptOssForCausalLM", tmp_path)
    engine = "--dtype", "float32", "--skip-tokenizer-init", "--max-model-len", 128
    with serve(model, *engine, "--max-num-seqs", 4, "-tp", 2, *arguments) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS[2:], 3))
