"""A user's script. It takes the steps in IMPORT_ORDER, as it loads, and then starts an engine."""

import importlib
import json
import os
import sys


def launch_an_op():
    import torch

    from vllm_plugin import ops

    x = torch.full((2, 64), 3.0, device="cpu" if ops.interpreter.is_on() else "cuda")
    torch.testing.assert_close(ops.rms_norm(x, x[0], 1e-6), x)


for step in os.environ["IMPORT_ORDER"].split():
    module, _, name = step.partition(":")
    if step == "launch":
        launch_an_op()
    else:
        getattr(importlib.import_module(module), name or "__name__")

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    memory = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 24}
    llm = LLM(sys.argv[1], dtype="float32", skip_tokenizer_init=True, max_num_seqs=4, **memory)
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params)[0].outputs
    steps = zip(output.token_ids, output.logprobs, strict=True)
    launch_an_op()
    with open(sys.argv[2], "w") as file:
        json.dump([[5, 6, 7, *output.token_ids], [at[token].logprob for token, at in steps]], file)
