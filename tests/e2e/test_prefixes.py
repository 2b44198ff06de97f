"""Requests that share a long prompt, through `vllm serve`."""

import pytest

from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.support import ON_GPU
from vllm_plugin.compat.releases import is_older_than

pytestmark = pytest.mark.slow

# Sharing has to pay, and a GPU reads a short prefix in no time.
PREFIX, MEMBERS, ANSWER = (4200, 16, 200) if ON_GPU else (300, 3, 12)


def test_groups_read_their_prefixes_once_and_others_do_not_look(tmp_path):
    settings = TINY | {"max_position_embeddings": 2 * PREFIX}
    model = build_model(tmp_path, "qwen3", **settings)
    engine = ["--dtype", "float32", "--skip-tokenizer-init", "--max-num-seqs", 2 * MEMBERS + 2]
    if ON_GPU and is_older_than("0.35.0"):  # Their graphs would end below the size of a chunk.
        engine += ["--max-cudagraph-capture-size", 2048]
    prefixes = random_prompts([PREFIX, PREFIX - 30], 320)
    tails = random_prompts(range(1, 14 * MEMBERS, 7), 320, seed=1)
    prompts = [prefixes[n % 2] + tail for n, tail in enumerate(tails)]
    with serve(model, *engine, "--max-num-batched-tokens", PREFIX // 3) as server:
        server.call("watch_sharing")
        completions = complete(server, prefixes, 4, echo=False)
        assert server.call("sharing_steps") == {}
        # The last one's chunks come while the others decode, on vLLM's path.
        prompts += random_prompts([PREFIX], 320, 2)
        completions += complete(server, prompts, ANSWER, echo=False, together=True)
        in_graphs = ["mixed graph"] if ON_GPU else []
        assert server.call("sharing_steps").keys() == {"whole step", "mixed", *in_graphs}
        assert server.call("report")["compiles"] == {}
    assert_equal_in_fp32(model, completions)
