"""Chunked prefill, prefix hits and preemption change no answer."""

from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve


def test_a_cache_too_small_for_its_requests(tmp_path):
    model = build_model(tmp_path, "qwen3", **TINY)
    shared, *tails = random_prompts([48, 13, 14, 15, 12], TINY["vocab_size"])
    # Each request fits in 7 of the 9 usable blocks; with 3 shared, four of them need 19.
    engine = ["--num-gpu-blocks-override", 10, "--max-model-len", 128, "--max-num-seqs", 4]
    engine += ["--max-num-batched-tokens", 32, "--dtype", "float32", "--skip-tokenizer-init"]
    with serve(model, *engine, "--block-size", 16) as server:
        completions = complete(server, [shared + tail for tail in tails], 40, echo=False)
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("prefix_cache_hits_total") >= 3 * 48
        assert server.call("report")["graphs"]["whole step"] > 40
    assert_equal_in_fp32(model, completions)
