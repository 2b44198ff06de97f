"""Requests that share a long prompt, through `vllm serve`."""

import pytest

from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.support import ON_GPU

pytestmark = pytest.mark.slow

# Sharing has to pay, and a GPU reads a short prefix in no time.
PREFIX, MEMBERS = (4200, 16) if ON_GPU else (300, 3)


def test_groups_read_their_prefixes_once_and_others_do_not_look(tmp_path):
    settings = TINY | {"max_position_embeddings": 2 * PREFIX}
    model = build_model(tmp_path, "qwen3", **settings)
    engine = ["--dtype", "float32", "--skip-tokenizer-init", "--max-num-seqs", 2 * MEMBERS + 2]
    prefixes = random_prompts([PREFIX, PREFIX - 30], 320)
    tails = random_prompts(range(1, 14 * MEMBERS, 7), 320, seed=1)
    prompts = [prefixes[n % 2] + tail for n, tail in enumerate(tails)]
    with serve(model, *engine, "--max-num-batched-tokens", PREFIX // 3) as server:
        server.call("watch_sharing")
        completions = complete(server, prefixes, 4, echo=False)
        assert server.call("sharing_steps") == {}
        # The last one's chunks come while the others decode, on vLLM's path.
        completions += complete(server, [*prompts, *random_prompts([PREFIX], 320, 2)], 12, False)
        in_graphs = ["mixed graph"] if ON_GPU else []
        assert server.call("sharing_steps").keys() == {"whole step", "mixed", *in_graphs}
        assert server.call("report")["compiles"] == {}
    assert_equal_in_fp32(model, completions)
