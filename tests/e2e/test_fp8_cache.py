"""An FP8 cache gives Transformers' answers with keys and values rounded the same way."""

from unittest import mock

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from tests.e2e.seeded import complete, transformers_log_probabilities
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, PROMPTS, build_family


@pytest.mark.slow
def test_it_differs_from_fp32_by_that_rounding_alone(tmp_path):
    model = build_family(tmp_path, "qwen3")
    with serve(model, "--dtype", "float32", *ENGINE, "--kv-cache-dtype", "fp8") as server:
        completions = complete(server, PROMPTS, 5)
    served = torch.cat([values for _, values in completions])
    attend = modeling_qwen3.eager_attention_forward

    def rounding(module, q, k, v, *arguments, **options):
        k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
        return attend(module, q, k, v, *arguments, **options)

    exact = transformers_log_probabilities(model, completions, torch.float32)
    with mock.patch.object(modeling_qwen3, "eager_attention_forward", rounding):
        rounded = transformers_log_probabilities(model, completions, torch.float32)
    # A value at a tie may fall the other way, so single tokens can differ by more.
    assert (served - rounded).abs().mean() < (exact - rounded).abs().mean() / 50
