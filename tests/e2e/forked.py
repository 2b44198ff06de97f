"""vLLM's `LLM` in a child process. On a CPU it is forked from one that has done the imports."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.support import ON_GPU  # isort: skip

import torch
from vllm import LLM, SamplingParams

_CONTEXT = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
_SLOW_IMPORTS = ["vllm_plugin.worker.interpreter_worker", "vllm_plugin.layers.quantised.configs"]
_USUAL = {
    "dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 4, "max_model_len": 128,
    "max_num_batched_tokens": 128 if ON_GPU else 16, "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 24,
}  # fmt: skip
_engine = []  # the child's


def _start(model, settings, variables, before):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", **variables)
    if before is not None:
        before()
    _engine.append(LLM(model, **_USUAL | settings))


def _stop():
    _engine.pop().llm_engine.engine_core.shutdown()


def _call(function, *arguments):
    return function(*_engine, *arguments)


@contextlib.contextmanager
def engine(model, variables=(), before=None, **settings):
    """Yields `call(function, *arguments)`, which runs `function(llm, *arguments)` in the child.

    The child calls `before` ahead of its start.
    """
    _CONTEXT.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
    with ProcessPoolExecutor(1, _CONTEXT) as child:
        child.submit(_start, str(model), settings, dict(variables), before).result()
        try:
            yield lambda *arguments: child.submit(_call, *arguments).result()
        finally:
            child.submit(_stop)


def runner(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner


def is_fused(llm):
    return runner(llm).has_fused_layers


def complete(llm, prompts, new_tokens=3):
    """Each prompt with its greedy tokens, and the log-probabilities of all but the first token."""
    params = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    completions = []
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params):
        (output,) = result.outputs
        tokens = [*result.prompt_token_ids, *output.token_ids]
        steps = zip(tokens[1:], [*result.prompt_logprobs[1:], *output.logprobs], strict=True)
        completions.append((tokens, torch.tensor([at[token].logprob for token, at in steps])))
    return completions
