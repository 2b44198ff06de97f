"""The step profile of the benchmarks, on the models that the engine builds."""

import pytest
import safetensors.torch

from benchmarks.step_profile import weight_bytes_a_token
from tests.e2e import forked
from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import TINY, build_model


def counted(llm):
    return weight_bytes_a_token(forked.runner(llm).get_model())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2"])
def test_a_token_reads_the_head_the_layers_and_its_share_of_the_experts(tmp_path, family):
    config = TINY | FAMILIES[family].tiny
    model = build_model(tmp_path, family, **config)
    stored = safetensors.torch.load_file(model / "model.safetensors")
    share = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    expected = stored["model.embed_tokens.weight"].nbytes + sum(
        tensor.nbytes * (share if ".experts." in name else 1)
        for name, tensor in stored.items()
        if ".layers." in name
    )
    with forked.engine(model) as call:
        assert call(counted) == round(expected)
