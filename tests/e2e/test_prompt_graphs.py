"""Engines whose prompts attend by a graph's plan, as on a GPU, give the answers that they should.

The interpreter has no graphs, so this is the only check of that plan on several ranks.
"""

from functools import partial

import pytest

from tests.e2e import test_families, test_lora, test_mixes, test_speculation, test_vision
from tests.e2e.seeded import TINY, build_model
from tests.e2e.test_families import ENGINE, build_family
from tests.e2e.test_gemma4 import GEMMA4, SHARED_LAYERS
from tests.e2e.test_hybrid import QWEN3_5
from tests.e2e.test_parallel import EP, one_front_end
from tests.support import environment

pytestmark = [pytest.mark.slow, pytest.mark.interpreter]


@pytest.fixture
def ranks_that_planned(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("ranks")
    asking = partial(environment, PROBE_PLANNED_STEPS=folder)
    monkeypatch.setattr("tests.e2e.server.environment", asking)
    return lambda: len(list(folder.iterdir()))


@pytest.mark.parametrize("flag", ["-tp", "-pp"])
def test_windows_on_two_ranks(tmp_path, ranks_that_planned, flag):
    test_families.check(build_family(tmp_path, "gemma2"), flag, 2)
    assert ranks_that_planned() == 2


def test_experts_over_replicas(tmp_path, ranks_that_planned):
    test_mixes.check(build_family(tmp_path, "qwen3_moe"), *ENGINE, "-dp", 2, EP, *one_front_end())
    assert ranks_that_planned() == 2


def test_layers_that_share_a_cache_and_differ_in_heads(tmp_path, ranks_that_planned):
    model = build_model(tmp_path, "gemma4_text", **GEMMA4, **SHARED_LAYERS)
    test_families.check(model, "--block-size", 16)
    assert ranks_that_planned() == 1


def test_recurrent_states(tmp_path, ranks_that_planned):
    test_families.check(build_model(tmp_path, "qwen3_5_text", **QWEN3_5), "--block-size", 16)
    assert ranks_that_planned() == 1


def test_latent_attention_absorbs_a_short_prompt(tmp_path, ranks_that_planned):
    model = build_family(tmp_path, "deepseek_v3")
    test_families.check(model, "--max-num-batched-tokens", 80)
    assert ranks_that_planned() == 1


def test_adapters(tmp_path, ranks_that_planned):
    test_lora.check(tmp_path, build_model(tmp_path / "model", "qwen3", **TINY))
    assert ranks_that_planned() == 1


def test_images(tmp_path, ranks_that_planned):
    test_vision.check(test_vision.build_qwen3_vl(tmp_path, deepstack=[0]), 48)
    assert ranks_that_planned() == 1


def test_drafts_across_stages(tmp_path, ranks_that_planned):
    model, drafter = test_speculation.build_eagle3(tmp_path)
    test_speculation.check(model, "-pp", 2, **drafter)
    assert ranks_that_planned() == 2
