"""VLLM_BATCH_INVARIANT=1 through `vllm serve`: one prompt among random batches."""

import random

import pytest
import torch

from tests.e2e.catalogue import FAMILIES
from tests.e2e.quantised import quantise_model
from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve
from tests.e2e.test_quantised import SIZES
from tests.support import ON_GPU

pytestmark = pytest.mark.slow

BATCHES, MOST_OTHERS, LENGTH = (200, 40, 700) if ON_GPU else (5, 4, 70)
# The interpreter's bf16 rounds most differences away, so it would pass without the flag.
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def among_random_batches(folder, model_type, quantised=None, **variables):
    """The model, the prompt's completions, and the kernels that were compiled meanwhile.

    Some completions hit the prefix cache, and most are chunked.
    """
    family = FAMILIES[model_type]
    settings = family.real_widths if ON_GPU else TINY | family.tiny
    if quantised and not ON_GPU:
        settings |= SIZES[model_type]
    model = build_model(folder / "model", model_type, DTYPE, **settings)
    engine = ["--skip-tokenizer-init", "--dtype", str(DTYPE).removeprefix("torch.")]
    engine += ["--max-num-seqs", MOST_OTHERS + 1, "--max-num-batched-tokens", LENGTH * 2 // 3]
    generator, (prompt,), completions = random.Random(0), random_prompts([LENGTH], 320), []
    with serve(
        quantise_model(model, quantised) if quantised else model, *engine, **variables
    ) as server:
        for batch in range(BATCHES):
            others = generator.choices(range(1, LENGTH), k=generator.randint(0, MOST_OTHERS))
            prompts = random_prompts(others, 320, seed=batch + 1)
            prompts.insert(place := generator.randint(0, len(others)), prompt)
            # Asking for a prompt's log-probabilities skips the prefix cache.
            tokens, values = complete(server, prompts, 6, echo=batch % 2 == 0)[place]
            completions.append((tokens, values))
        assert server.metric("prefix_cache_hits_total") > 0
        return model, completions, server.call("report")["compiles"]


def count_answers(completions):
    """Different sets of log-probabilities, of the prompt's tokens and of the new ones."""
    prompts = {tuple(values[:-6].tolist()) for _, values in completions[::2]}
    return len(prompts), len({(*tokens, *values[-6:].tolist()) for tokens, values in completions})


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_a_prompt_has_one_set_of_log_probabilities(tmp_path, model_type):
    model, completions, compiles = among_random_batches(
        tmp_path, model_type, VLLM_BATCH_INVARIANT=1
    )
    assert (count_answers(completions), compiles) == ((1, 1), {})
    (assert_as_close_as_transformers_bf16 if ON_GPU else assert_equal_in_fp32)(
        model, completions[:1]
    )


@pytest.mark.parametrize("name", ["fp8 in blocks", "compressed w8a8"])
def test_so_it_has_with_quantised_weights(tmp_path, name):
    _, completions, compiles = among_random_batches(
        tmp_path, "qwen3_moe", name, VLLM_BATCH_INVARIANT=1
    )
    assert (count_answers(completions), compiles) == ((1, 1), {})


def test_without_the_flag_it_has_several(tmp_path):
    _, completions, compiles = among_random_batches(tmp_path, "qwen3")
    assert count_answers(completions)[1] > 1
    assert compiles == {}
