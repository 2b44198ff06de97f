"""A prompt of 128k tokens is answered rightly, at a cost that grows no faster than its length."""

import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.e2e.catalogue import widths
from tests.e2e.seeded import assert_errors_alike, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.support import DEVICE

pytestmark = pytest.mark.gpu

LENGTH, CHUNK, NEW_TOKENS, VOCABULARY = 128 << 10, 8192, 1000, 50_304
SIZES = widths(2048, 4096, 16, 16, 128, max_position_embeddings=LENGTH + NEW_TOKENS)


def measure(server, length):
    """Seconds for a step of the prompt and for one of decoding, and bytes that they borrow."""
    prompts = random_prompts([length], VOCABULARY, seed=length)
    server.call("resources")
    seconds = []
    for new_tokens in 1, 1, NEW_TOKENS:  # The second and third find the prompt cached.
        start = time.perf_counter()
        completions = complete(server, prompts, new_tokens, echo=False)
        seconds.append(time.perf_counter() - start)
    steps = seconds[0] / (length / CHUNK), (seconds[2] - seconds[1]) / NEW_TOKENS
    return completions[0], (*steps, server.call("resources")["transient"])


@torch.inference_mode()
def transformers_scores(model, tokens, dtype):
    """Eager attention, or logits for every token, would not fit."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE)
    tokens = torch.tensor(tokens, device=DEVICE)
    logits = reference(tokens[None, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, tokens[-NEW_TOKENS:, None])[:, 0].cpu()


def test_a_prompt_of_128k_tokens(tmp_path):
    model = build_model(tmp_path, "qwen3", torch.bfloat16, **SIZES)
    engine = ["--dtype", "bfloat16", "--skip-tokenizer-init", "--max-num-seqs", 4]
    memory = ["--kv-cache-memory-bytes", 5 << 30, "--gpu-memory-utilization", 0.1]
    with serve(model, *engine, "--max-num-batched-tokens", CHUNK, memory=memory) as server:
        _, at_a_quarter = measure(server, LENGTH // 4)
        (tokens, served), at_the_whole = measure(server, LENGTH)
        assert server.call("report")["compiles"] == {}
    print("prompt step, decode step, bytes:", at_a_quarter, at_the_whole)
    for small, large in zip(at_a_quarter, at_the_whole, strict=True):
        assert large <= 4.4 * small  # A tenth is for the clock's noise.
    exact, theirs = (transformers_scores(model, tokens, d) for d in (torch.float32, torch.bfloat16))
    assert_errors_alike(served, theirs, exact)
